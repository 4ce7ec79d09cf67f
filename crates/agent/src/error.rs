//! Why work on a node failed.

/// The outcome of work on a node.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure, in words that name the cure where there is one.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The kernel refused.
    #[error(transparent)]
    Kernel(#[from] crate::system::SystemError),
    /// A file, or something that belongs to a pod.
    #[error(transparent)]
    Store(#[from] store::Error),
    /// The folder of plugins.
    #[error(transparent)]
    Install(#[from] install::Error),
    /// Something that is expected in a moment, and worth no Event.
    #[error("{0}")]
    Waiting(String),
    /// The node, as it is or as the flags describe it, cannot have a pod network.
    #[error("{message}")]
    Unfit {
        /// The reason of the Event.
        reason: &'static str,
        /// The cause and the cure.
        message: String,
    },
}

impl Error {
    pub(crate) fn unfit(reason: &'static str, message: impl Into<String>) -> Self {
        Self::Unfit { reason, message: message.into() }
    }

    pub(crate) fn reason(&self) -> &'static str {
        if let Self::Unfit { reason, .. } = self { reason } else { "NetworkSetupFailed" }
    }
}
