//! The network settings of the calling thread's namespace.

use std::fmt;

use rustix::fs::{self, Mode, OFlags};
use rustix::io::{self, Errno};

use crate::IpFamily;
use crate::error::{Attempt, Result};

/// A setting under `/proc/sys/net`, or under `$PODWIRE_SYSCTL_DIR` in a container where that is read-only.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Sysctl(String);

impl Sysctl {
    /// Whether the namespace routes packets of this family between its links.
    pub fn forwarding(family: IpFamily) -> Self {
        Self(family.pick("ipv4/ip_forward", "ipv6/conf/all/forwarding").into())
    }

    /// Whether frames that cross a bridge pass this family's hooks. It exists once `br_netfilter` is loaded.
    pub fn bridge_filtering(family: IpFamily) -> Self {
        Self(family.pick("bridge/bridge-nf-call-iptables", "bridge/bridge-nf-call-ip6tables").into())
    }

    /// A setting of one link. `link` must be a name that the kernel has accepted, which rules out `/` and `..`.
    pub fn of_link(family: IpFamily, link: &str, setting: &'static str) -> Self {
        Self(format!("{}/conf/{link}/{setting}", family.pick("ipv4", "ipv6")))
    }

    /// The setting at `path`, such as `net/core/somaxconn`. `None` if that could lead out of `net`.
    pub fn at(path: &str) -> Option<Self> {
        let is_plain = |part: &str| !matches!(part, "" | "." | "..") && !part.contains('\0');
        path.strip_prefix("net/").filter(|rest| rest.split('/').all(is_plain)).map(|rest| Self(rest.into()))
    }

    /// Reads the setting as text.
    pub fn text(&self) -> Result<String> {
        std::fs::read_to_string(self.to_string()).map(|text| text.trim_end().into()).doing(|| format!("read {self}"))
    }

    /// Writes the setting as text.
    pub fn set_text(&self, value: &str) -> Result<()> {
        self.write(value).doing(|| format!("set {self} to {value:.80?}"))
    }

    /// A setting of connection tracking, such as `max`.
    pub fn conntrack(name: &str) -> Self {
        Self(format!("netfilter/nf_conntrack_{name}"))
    }

    /// The number of tracked flows, and the most that there may be.
    pub fn tracked_flows() -> [Self; 2] {
        ["count", "max"].map(Self::conntrack)
    }

    /// Reads the setting. `None` if the kernel lacks it.
    pub fn get(&self) -> Option<i64> {
        std::fs::read_to_string(self.to_string()).ok()?.trim().parse().ok()
    }

    /// Its name as `sysctl` takes it.
    pub fn name(&self) -> String {
        let swap = |c| {
            if c == '/' {
                '.'
            } else if c == '.' {
                '/'
            } else {
                c
            }
        };
        format!("net.{}", String::from_iter(self.0.chars().map(swap)))
    }

    /// Writes the setting.
    pub fn set(&self, value: i64) -> Result<()> {
        self.write(value).doing(|| format!("set {self} to {value}"))
    }

    /// Writes a setting that we can do without: the kernel may lack IPv6, or `/proc/sys` be read-only.
    pub fn set_if_possible(&self, value: i64) -> Result<()> {
        match self.write(value) {
            Err(Errno::NOENT | Errno::ROFS) => Ok(()),
            other => other.doing(|| format!("set {self} to {value}")),
        }
    }

    fn write(&self, value: impl ToString) -> Result<(), Errno> {
        let file = fs::open(self.to_string(), OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?;
        io::write(file, value.to_string().as_bytes()).map(drop)
    }
}

impl fmt::Display for Sysctl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let root = std::env::var("PODWIRE_SYSCTL_DIR").ok().filter(|root| !root.is_empty());
        write!(f, "{}/{}", root.as_deref().unwrap_or("/proc/sys/net"), self.0)
    }
}
