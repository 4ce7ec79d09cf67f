//! The runtime's side of the [Container Network Interface](https://www.cni.dev/docs/spec/): finding a network's
//! configuration and calling its plugins.
//!
//! A [`Network`] is a list of plugins, a [`Container`] is what to attach to it, and a [`Runtime`] makes the calls.
//!
//! ```no_run
//! use podwire_runtime::{Container, Folder, Runtime, cni};
//!
//! let folder = Folder::read("/etc/cni/net.d".as_ref())?;
//! let network = folder.networks.first().expect("the node has a network");
//!
//! let id = cni::AttachmentId { container_id: "4f1b9c".parse()?, ifname: "eth0".parse()? };
//! let ports = serde_json::json!([{"hostPort": 8080, "containerPort": 80, "protocol": "tcp"}]);
//! let container = Container::new(id, "/run/netns/web").with_capability("portMappings", ports);
//!
//! let runtime = Runtime::new(["/opt/cni/bin"]);
//! let result = runtime.add(network, &container)?;
//! println!("{:?}", result.ips);
//! runtime.del(network, &container, Some(&result))?;
//! # Ok::<(), cni::Error>(())
//! ```

#![forbid(unsafe_code)]

mod chain;
mod container;
mod files;
mod network;

pub use chain::Runtime;
pub use cni;
pub use container::Container;
pub use files::Folder;
pub use network::{Network, PluginConfig};
