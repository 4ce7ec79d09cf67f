//! podwire's CNI plugins, as one multi-call program.
//!
//! This code runs in a fresh process for every pod. It has no async runtime, no logger and no flags, and starts no
//! program but another plugin and, where netlink cannot reach its rules, legacy `iptables`.

mod call;
mod gc;
mod host_local;
mod ipam;
#[cfg_attr(unix, path = "linux/mod.rs")]
#[cfg_attr(windows, path = "windows/mod.rs")]
mod system;

use std::path::Path;
use std::process::ExitCode;

use call::Served;
pub use system::NAMES;
#[cfg(all(unix, feature = "fuzz"))]
pub use system::fuzz;

/// Serves one call as the plugin `name`. `None` if there is no such plugin.
pub fn serve(name: &str) -> Option<ExitCode> {
    if let Some(status) = system::run_command(name) {
        return Some(status);
    }
    let plugin = if name == "host-local" { &host_local::HostLocal } else { system::plugin(name)? };
    Some(cni::serve(&Served(plugin), &format!("CNI {name} plugin, podwire {}", env!("CARGO_PKG_VERSION"))))
}

/// The name under which this process was started.
pub fn invoked_as() -> String {
    let program = std::env::args_os().next().unwrap_or_default();
    Path::new(&program).file_stem().unwrap_or_default().to_string_lossy().into_owned()
}
