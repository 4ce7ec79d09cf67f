//! Why a pod network could not be had.

use std::io;

/// The outcome of work in the lab.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure of ours or of a plugin, as opposed to one of the command that was run.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The options contradict each other or the network's configuration.
    #[error("{0}")]
    Usage(String),
    /// Something about this machine is in the way.
    #[error("{0}")]
    Obstacle(String),
    /// The trial did not see what it should have.
    #[error("{0}")]
    Check(String),
    /// A configuration is faulty, or a plugin failed.
    #[error(transparent)]
    Network(#[from] cni::Error),
    /// A node's network could not be set up.
    #[error(transparent)]
    Agent(#[from] agent::Error),
    /// The kernel refused a request of our own.
    #[error(transparent)]
    Kernel(#[from] kernel::Error),
}

impl Error {
    /// For `map_err`. `action` completes "cannot ...".
    pub(crate) fn cannot(action: impl Into<String>) -> impl FnOnce(io::Error) -> Self {
        |cause| kernel::Error::new(action, cause).into()
    }
}
