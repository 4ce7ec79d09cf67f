//! BPF programs for links: writing them, their maps, and loading and attaching them.
//!
//! Programs are put together at run time by an [`Assembler`], so the build needs no compiler for BPF and no ELF loader.

mod assembler;
mod map;
mod ring;
pub mod tcx;

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};

use rustix::io::Errno;

use crate::error::{Attempt, OsError, Result, last_errno};
pub use assembler::{Assembler, Condition, Helper, Label, Operand, Operation, Place, Register};
pub use map::{Map, MapKind};
pub use ring::Ring;

const PROGRAM_TYPE_TC: u32 = 3;
const NAME_BYTES: usize = 16;
/// The verifier explains every instruction, and the reason comes last.
const LOG_BYTES: usize = 1 << 20;

#[derive(Clone, Copy)]
enum Command {
    CreateMap = 0,
    LookUp = 1,
    Update = 2,
    LoadProgram = 5,
    Attach = 8,
    Detach = 9,
    OpenProgram = 13,
    Describe = 15,
    Query = 16,
}

/// Which of a link's packets a program sees.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// Those that it receives.
    Ingress,
    /// Those that it sends.
    Egress,
}

impl Direction {
    /// Each of them.
    pub const BOTH: [Self; 2] = [Self::Ingress, Self::Egress];
}

/// A program that the kernel has accepted. It lives for as long as this does, or it is attached.
#[derive(Debug)]
pub struct Program {
    fd: OwnedFd,
    /// Its number in the kernel, which no other program gets soon after.
    pub id: u32,
}

impl Program {
    /// Loads a program for links. Its name, of 15 bytes at most, is what `bpftool` shows.
    pub fn load(name: &str, assembler: Assembler) -> Result<Self> {
        let code = assembler.finish();
        let load = |log: &mut [u8]| {
            let mut attributes = Attributes::default();
            attributes.u32(0, PROGRAM_TYPE_TC).u32(4, code.len() as u32).pointer(8, code.as_ptr());
            attributes.pointer(16, c"Apache-2.0".as_ptr()).name(48, name);
            if !log.is_empty() {
                attributes.u32(24, 1).u32(28, log.len() as u32).pointer(32, log.as_mut_ptr());
            }
            // SAFETY: the code and the log have the lengths that are given, and outlive the call.
            unsafe { attributes.open(Command::LoadProgram) }
        };
        let explain = |errno| {
            let mut log = vec![0; LOG_BYTES];
            let _ = load(&mut log);
            let log = String::from_utf8_lossy(&log);
            let is_reason = |line: &&str| !line.starts_with("processed ");
            OsError { errno, explanation: log.trim_end_matches('\0').lines().rfind(is_reason).map(String::from) }
        };
        let action = || format!("load BPF program {name}");
        let fd = load(&mut []).map_err(explain).doing(action)?;
        Ok(Self { id: describe(&fd).doing(action)?.0, fd })
    }

    /// The name of any program. `None` if it has gone, or without `CAP_SYS_ADMIN`.
    pub fn name_of(id: u32) -> Option<String> {
        // SAFETY: there are no pointers.
        let fd = unsafe { Attributes::default().u32(0, id).open(Command::OpenProgram) }.ok()?;
        describe(&fd).ok().map(|(_, name)| name)
    }

    pub(crate) fn descriptor(&self) -> u32 {
        self.fd.as_raw_fd().cast_unsigned()
    }
}

/// A program's id and name, from the start of `struct bpf_prog_info`.
fn describe(program: &OwnedFd) -> Result<(u32, String), Errno> {
    let (mut info, mut attributes) = (Attributes::default(), Attributes::default());
    attributes.u32(0, program.as_raw_fd().cast_unsigned()).u32(4, 80).pointer(8, info.0.as_mut_ptr());
    // SAFETY: the buffer is longer than is said, and the pointers in it are null.
    unsafe { attributes.call(Command::Describe) }?;
    Ok((info.u32_at(4), String::from_utf8_lossy(&info.0[64..80]).trim_end_matches('\0').into()))
}

/// A `union bpf_attr`, filled in by the offsets of `linux/bpf.h`. An older kernel takes it if the rest is zero.
#[repr(C, align(8))]
struct Attributes([u8; 96]);

impl Default for Attributes {
    fn default() -> Self {
        Self([0; 96])
    }
}

impl Attributes {
    fn bytes(&mut self, offset: usize, value: &[u8]) -> &mut Self {
        self.0[offset..][..value.len()].copy_from_slice(value);
        self
    }

    fn u32(&mut self, offset: usize, value: u32) -> &mut Self {
        self.bytes(offset, &value.to_ne_bytes())
    }

    fn pointer<T>(&mut self, offset: usize, value: *const T) -> &mut Self {
        self.bytes(offset, &(value.expose_provenance() as u64).to_ne_bytes())
    }

    fn name(&mut self, offset: usize, name: &str) -> &mut Self {
        self.bytes(offset, &name.as_bytes()[..name.len().min(NAME_BYTES - 1)])
    }

    fn u32_at(&self, offset: usize) -> u32 {
        u32::from_ne_bytes(std::array::from_fn(|position| self.0[offset + position]))
    }

    /// # Safety
    ///
    /// Each pointer must be good for all that the command reads or writes through it.
    unsafe fn call(&mut self, command: Command) -> Result<RawFd, Errno> {
        // SAFETY: the attributes have this size, and the caller answers for what they point at.
        let status = unsafe { libc::syscall(libc::SYS_bpf, command as u32, self.0.as_mut_ptr(), self.0.len()) };
        if status < 0 { Err(last_errno()) } else { Ok(status as RawFd) }
    }

    /// # Safety
    ///
    /// The same, and the command must be one that returns a new descriptor.
    unsafe fn open(&mut self, command: Command) -> Result<OwnedFd, Errno> {
        // SAFETY: the caller answers for both.
        unsafe { self.call(command).map(|fd| OwnedFd::from_raw_fd(fd)) }
    }
}
