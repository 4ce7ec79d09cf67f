//! Everything that depends on the operating system. Each file here has the same functions.

use std::process::ExitStatus;

#[cfg_attr(all(target_os = "linux", feature = "host"), path = "linux/mod.rs")]
#[cfg_attr(all(windows, feature = "host"), path = "windows/mod.rs")]
#[cfg_attr(not(all(any(target_os = "linux", windows), feature = "host")), path = "unsupported.rs")]
mod host;
#[cfg(not(all(target_os = "linux", feature = "host")))]
mod linux_only;

pub use host::*;
#[cfg(not(all(target_os = "linux", feature = "host")))]
pub use linux_only::*;

/// The most that a program may print as its answer.
pub const MAX_OUTPUT_BYTES: usize = 16 << 20;

#[cfg(all(any(target_os = "linux", windows), feature = "host"))]
const KEPT_LOG_BYTES: usize = 64 << 10;

/// What became of a program.
#[derive(Debug)]
pub struct Ended {
    pub how: Ending,
    pub stdout: Vec<u8>,
    /// Only its end, if it was long.
    pub stderr: Vec<u8>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(
    not(all(any(target_os = "linux", windows), feature = "host")),
    expect(dead_code, reason = "no program is ever started")
)]
pub enum Ending {
    Exited(ExitStatus),
    /// It was killed, with its process group, as were those of the next kind.
    TimedOut,
    TooTalkative,
}

impl Ended {
    /// The last words of its log, for a message.
    pub fn last_words(&self) -> String {
        let log = String::from_utf8_lossy(&self.stderr);
        let log = log.trim();
        match &log[log.ceil_char_boundary(log.len().saturating_sub(500))..] {
            "" => String::new(),
            words => format!("; its stderr says {words:?}"),
        }
    }
}

impl std::fmt::Display for Ending {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Exited(status) => write!(f, "failed ({status})"),
            Self::TimedOut => f.write_str("timed out, and was killed"),
            Self::TooTalkative => write!(f, "printed more than {} MiB, and was killed", MAX_OUTPUT_BYTES >> 20),
        }
    }
}
