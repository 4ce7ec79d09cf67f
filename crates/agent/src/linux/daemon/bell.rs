//! Waiting for a socket of the `kernel` crate, which knows nothing of async.

use std::os::fd::{AsFd, OwnedFd};

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

/// A socket, and a way to wait for it.
pub struct Bell<T> {
    pub source: T,
    duplicate: AsyncFd<OwnedFd>,
}

impl<T: AsFd> Bell<T> {
    #[expect(deprecated, reason = "it is unsound only for a descriptor that can be closed, and this one is owned")]
    pub fn new(source: T) -> kernel::Result<Self> {
        let duplicate =
            source.as_fd().try_clone_to_owned().and_then(|fd| AsyncFd::with_interest(fd, Interest::READABLE));
        Ok(Self { source, duplicate: duplicate.map_err(|cause| kernel::Error::new("wait for a socket", cause))? })
    }
}

/// Completes when there may be something to read, all of which the caller must then read.
pub async fn rings<T>(bell: Option<&Bell<T>>) {
    match bell {
        Some(bell) => bell.duplicate.readable().await.into_iter().for_each(|mut ready| ready.clear_ready()),
        None => std::future::pending().await,
    }
}
