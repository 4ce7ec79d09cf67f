//! Maps: the memory that programs share with each other and with their loader.

use std::fs;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use rustix::io::Errno;

use super::{Attributes, Command};
use crate::error::{Attempt, Result};

const BPF_F_NO_PREALLOC: u32 = 1;
const BPF_ANY: u32 = 0;
const BPF_EXIST: u32 = 2;

/// How a map keeps its values. Each has the kernel's number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MapKind {
    /// By an index of 4 bytes.
    Array = 2,
    /// The same, with a value of its own for each CPU.
    PerCpuArray = 6,
    /// By any key. When it is full, a key that has not been used lately makes room.
    LeastRecentlyUsed = 9,
    /// By the longest prefix of an address. A key is a length of 4 bytes, and then the address.
    Prefixes = 11,
    /// See [`Ring`](super::Ring).
    Ring = 27,
}

/// A map. It lives for as long as this does, or a program that uses it.
#[derive(Debug)]
pub struct Map {
    fd: OwnedFd,
    kind: MapKind,
    key_bytes: usize,
    value_bytes: usize,
}

impl Map {
    /// Makes a map. Unless it is of prefixes, the kernel takes all its memory at once.
    pub fn create(name: &str, kind: MapKind, key_bytes: usize, value_bytes: usize, capacity: u32) -> Result<Self> {
        let mut attributes = Attributes::default();
        attributes.u32(0, kind as u32).u32(4, key_bytes as u32).u32(8, value_bytes as u32);
        attributes.u32(16, if kind == MapKind::Prefixes { BPF_F_NO_PREALLOC } else { 0 });
        // SAFETY: there are no pointers.
        let fd = unsafe { attributes.u32(12, capacity).name(28, name).open(Command::CreateMap) };
        Ok(Self { fd: fd.doing(|| format!("create BPF map {name}"))?, kind, key_bytes, value_bytes })
    }

    /// Gives a key a value.
    pub fn insert(&self, key: &[u8], value: &[u8]) -> Result<()> {
        self.update(key, value, BPF_ANY).doing(|| "write to a BPF map".into())
    }

    /// Does so only if the key is there.
    pub fn replace(&self, key: &[u8], value: &[u8]) -> Result<()> {
        self.update(key, value, BPF_EXIST).or_missing().map(drop).doing(|| "write to a BPF map".into())
    }

    fn update(&self, key: &[u8], value: &[u8], flags: u32) -> Result<(), Errno> {
        assert!(self.kind != MapKind::PerCpuArray && value.len() == self.value_bytes);
        // SAFETY: the kernel reads one value.
        unsafe { self.at(Command::Update, key, value.as_ptr(), flags) }
    }

    /// Adds up the counters with which the first values of a [`MapKind::PerCpuArray`] start.
    pub fn sum_first(&self) -> Result<u64> {
        assert!(self.kind == MapKind::PerCpuArray);
        let (words, action) = (self.value_bytes.div_ceil(8), || "read a BPF map".into());
        let mut values = vec![0_u64; words * cpu_limit().doing(action)?];
        // SAFETY: the kernel writes a value for each possible CPU, padded to whole words.
        unsafe { self.at(Command::LookUp, &[0; 4], values.as_mut_ptr(), 0) }.doing(action)?;
        Ok(values.iter().step_by(words).sum())
    }

    /// # Safety
    ///
    /// `value` must be good for what the command does with it.
    unsafe fn at<T>(&self, command: Command, key: &[u8], value: *const T, flags: u32) -> Result<(), Errno> {
        assert_eq!(key.len(), self.key_bytes);
        let mut attributes = Attributes::default();
        attributes.u32(0, self.fd.as_raw_fd().cast_unsigned()).pointer(8, key.as_ptr()).pointer(16, value);
        // SAFETY: the key has the map's length.
        unsafe { attributes.u32(24, flags).call(command) }.map(drop)
    }
}

impl AsFd for Map {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

/// One more than the highest number that a CPU can have.
fn cpu_limit() -> std::io::Result<usize> {
    let ranges = fs::read_to_string("/sys/devices/system/cpu/possible")?;
    let last = ranges.trim().rsplit(['-', ',']).next().unwrap_or_default();
    last.parse::<usize>().map(|last| last + 1).map_err(std::io::Error::other)
}
