//! A ring buffer, through which programs send records to their loader.

use std::ffi::c_void;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering, fence};
use std::{ptr, slice};

use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};

use super::{Map, MapKind};
use crate::error::{Attempt, Result};

/// A whole number of pages, whatever their size.
const DATA_BYTES: usize = 64 << 10;
const HEADER_BYTES: usize = 8;
const IS_BEING_WRITTEN: u32 = 1 << 31;
const IS_DISCARDED: u32 = 1 << 30;

/// The reader's end. Its descriptor is readable while there are records. Those that do not fit are lost.
#[derive(Debug)]
pub struct Ring {
    /// What programs write to.
    pub map: Map,
    /// A page that starts with how far we have read.
    consumer: Mapping,
    /// One that starts with how far programs have written, and then the data twice, so that no record is cut in two.
    producer: Mapping,
}

impl Ring {
    /// Makes an empty one.
    pub fn create(name: &str) -> Result<Self> {
        let (map, page) = (Map::create(name, MapKind::Ring, 0, 0, DATA_BYTES as u32)?, rustix::param::page_size());
        let consumer = Mapping::new(&map, 0, page, ProtFlags::READ | ProtFlags::WRITE)?;
        let producer = Mapping::new(&map, page, page + 2 * DATA_BYTES, ProtFlags::READ)?;
        Ok(Self { map, consumer, producer })
    }

    /// Takes the oldest record, if there is one.
    pub fn take(&mut self) -> Option<Vec<u8>> {
        // SAFETY: both mappings start with a word that the kernel accesses atomically.
        let [read, written] = [&self.consumer, &self.producer].map(|it| unsafe { &*it.start.cast::<AtomicUsize>() });
        loop {
            let position = read.load(Ordering::Relaxed);
            if position == acquire(written.load(Ordering::Relaxed)) {
                return None;
            }
            let record = self.producer.start.wrapping_byte_add(self.consumer.length + position % DATA_BYTES);
            // SAFETY: a record starts here, with its length and flags.
            let header = acquire(unsafe { &*record.cast::<AtomicU32>() }.load(Ordering::Relaxed));
            if header & IS_BEING_WRITTEN != 0 {
                return None;
            }
            let length = (header & !IS_DISCARDED) as usize;
            // SAFETY: the kernel leaves a finished record alone until we have moved past it.
            let content = unsafe { slice::from_raw_parts(record.cast::<u8>().add(HEADER_BYTES), length) }.to_vec();
            // The kernel wakes us for a new record only if it sees that we have come that far.
            read.store(position + HEADER_BYTES + length.next_multiple_of(8), Ordering::SeqCst);
            if header & IS_DISCARDED == 0 {
                return Some(content);
            }
        }
    }
}

/// Rust allows only relaxed loads from memory that is read-only, so the fence comes apart.
fn acquire<T>(loaded: T) -> T {
    fence(Ordering::Acquire);
    loaded
}

impl AsFd for Ring {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.map.as_fd()
    }
}

#[derive(Debug)]
struct Mapping {
    start: *mut c_void,
    length: usize,
}

impl Mapping {
    fn new(map: &Map, offset: usize, length: usize, access: ProtFlags) -> Result<Self> {
        // SAFETY: the kernel chooses an address that is not in use.
        let start = unsafe { mmap(ptr::null_mut(), length, access, MapFlags::SHARED, map, offset as u64) };
        Ok(Self { start: start.doing(|| "map a BPF ring buffer".into())?, length })
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: it is our mapping, and nothing borrows from it.
        let _ = unsafe { munmap(self.start, self.length) };
    }
}
