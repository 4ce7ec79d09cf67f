//! Restarting the node's services.

use std::process::{Command, Stdio};
use std::str::FromStr;

/// How a unit is restarted.
#[derive(Clone, Debug, Default)]
pub enum Restarter {
    /// By `systemctl`, which leaves alone a unit that has been stopped on purpose.
    #[default]
    Systemd,
    /// By these words and then the unit's name. No shell sees them.
    Command(Vec<String>),
}

impl FromStr for Restarter {
    type Err = &'static str;

    fn from_str(line: &str) -> Result<Self, Self::Err> {
        shlex::split(line)
            .filter(|words| !words.is_empty())
            .map(Self::Command)
            .ok_or("write a program and its arguments")
    }
}

impl Restarter {
    pub(crate) fn command(&self, unit: &str) -> Command {
        match self {
            Self::Systemd => systemctl(["try-restart", "--", unit]),
            Self::Command(words) => quiet(words.iter().map(String::as_str).chain([unit])),
        }
    }
}

pub fn systemctl<'a>(words: impl IntoIterator<Item = &'a str>) -> Command {
    quiet(["systemctl"].into_iter().chain(words))
}

fn quiet<'a>(mut words: impl Iterator<Item = &'a str>) -> Command {
    let mut command = Command::new(words.next().unwrap_or_default());
    // Standard output is our report's alone.
    command.args(words).stdin(Stdio::null()).stdout(std::io::stderr());
    command
}
