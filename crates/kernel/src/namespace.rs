//! Network namespaces.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::path::Path;

use rustix::fs::{self, Mode, OFlags};
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space, unshare_unsafe};
use serde::{Deserialize, Serialize};

use crate::error::{Attempt, Result};

const SIOCGSKNS: libc::Ioctl = 0x894c;

/// A handle that keeps a network namespace alive.
#[derive(Debug)]
pub struct Namespace(OwnedFd);

/// Tells live namespaces apart. The kernel gives a dead namespace's number to the next one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct NamespaceId(u64);

impl Namespace {
    /// Opens the namespace at `path`. `None` if something else is there, as after it has been unmounted.
    pub fn open(path: impl AsRef<Path>) -> Result<Option<Self>> {
        let path = path.as_ref();
        let action = || format!("open network namespace {path:?}");
        // The path may name anything, and opening a FIFO or a terminal must neither block nor adopt it.
        let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK | OFlags::NOCTTY;
        let file = fs::open(path, flags, Mode::empty()).doing(action)?;
        let is_namespace = fs::fstatfs(&file).doing(action)?.f_type == libc::NSFS_MAGIC;
        Ok((is_namespace && namespace_type(file.as_fd()) == libc::CLONE_NEWNET).then_some(Self(file)))
    }

    /// The calling thread's namespace.
    pub fn current() -> Result<Self> {
        let file = fs::open("/proc/thread-self/ns/net", OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty());
        file.map(Self).doing(|| "open this thread's network namespace in /proc".into())
    }

    /// The namespace in which a socket was opened.
    pub(crate) fn of_socket(socket: BorrowedFd<'_>) -> Result<Self> {
        // SAFETY: this request takes no argument, and what it returns is a new descriptor that nobody else owns.
        match unsafe { libc::ioctl(socket.as_raw_fd(), SIOCGSKNS) } {
            -1 => Err(crate::error::last_errno()).doing(|| "open the node's network namespace".into()),
            // SAFETY: as above.
            file => Ok(Self(unsafe { OwnedFd::from_raw_fd(file) })),
        }
    }

    /// Makes a namespace with nothing in it but `lo`, which is down.
    pub fn create() -> Result<Self> {
        let home = Self::current()?;
        // SAFETY: only unsharing the descriptor table can break Rust's assumptions.
        unsafe { unshare_unsafe(UnshareFlags::NEWNET) }.doing(|| "create a network namespace".into())?;
        let _return = ReturnTo(&home);
        Self::current()
    }

    /// The namespace's identity.
    pub fn id(&self) -> Result<NamespaceId> {
        fs::fstat(&self.0).map(|stat| NamespaceId(stat.st_ino)).doing(|| "identify a network namespace".into())
    }

    /// Waits for others that have locked the namespace, and keeps it locked for as long as this handle lives.
    pub fn lock(&self) -> Result<()> {
        fs::flock(&self.0, fs::FlockOperation::LockExclusive).doing(|| "lock a network namespace".into())
    }

    /// Runs `work` with the calling thread in this namespace. Sockets that it opens stay in here.
    pub fn enter<T>(&self, work: impl FnOnce() -> T) -> Result<T> {
        self.enter_from(&Self::current()?, work)
    }

    /// As [`Namespace::enter`], for a caller that already holds the namespace that it is in.
    pub fn enter_from<T>(&self, home: &Self, work: impl FnOnce() -> T) -> Result<T> {
        self.join()?;
        let _return = ReturnTo(home);
        Ok(work())
    }

    /// Moves the calling thread into this namespace for good.
    pub fn join(&self) -> Result<()> {
        move_into_link_name_space(self.0.as_fd(), Some(LinkNameSpaceType::Network))
            .doing(|| "enter a network namespace".into())
    }
}

impl AsFd for Namespace {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

fn namespace_type(namespace: BorrowedFd<'_>) -> libc::c_int {
    // SAFETY: on a namespace file this request takes no argument and writes nothing.
    unsafe { libc::ioctl(namespace.as_raw_fd(), libc::NS_GET_NSTYPE) }
}

struct ReturnTo<'a>(&'a Namespace);

impl Drop for ReturnTo<'_> {
    fn drop(&mut self) {
        // To go on would apply the host's changes to a pod.
        if let Err(error) = self.0.join() {
            eprintln!("stranded in another network namespace: {error}");
            std::process::abort();
        }
    }
}
