//! podwire's CNI plugins, as one multi-call program.
//!
//! This code runs in a fresh process for every pod. It has no async runtime, no logger and no flags, and starts no
//! program but a third party's IPAM plugin and, to clear up after the reference, legacy `iptables`.

mod bandwidth;
mod bridge;
mod call;
mod forwarding;
mod gc;
mod host_local;
mod ipam;
mod loopback;
mod pod;
mod portmap;
mod ptp;
mod reference;
mod settle;
mod veth;

use std::path::Path;
use std::process::ExitCode;

use call::Served;
use veth::Flavor;

/// The names under which the program is a plugin.
pub const NAMES: &[&str] = &["loopback", "host-local", "bridge", "ptp", "portmap", "bandwidth", "podwire"];

/// Serves one call as the plugin `name`. `None` if there is no such plugin.
pub fn serve(name: &str) -> Option<ExitCode> {
    let plugin: &dyn call::Verbs = match name {
        "loopback" => &loopback::Loopback,
        "host-local" => &host_local::HostLocal,
        "bridge" => &Flavor::Bridge,
        "ptp" => &Flavor::Ptp,
        "portmap" => &portmap::Portmap,
        "bandwidth" => &bandwidth::Bandwidth,
        "podwire" => &Flavor::AllInOne,
        _ => return None,
    };
    Some(cni::serve(&Served(plugin), &format!("CNI {name} plugin, podwire {}", env!("CARGO_PKG_VERSION"))))
}

/// The name under which this process was started.
pub fn invoked_as() -> String {
    let program = std::env::args_os().next().unwrap_or_default();
    Path::new(&program).file_stem().unwrap_or_default().to_string_lossy().into_owned()
}
