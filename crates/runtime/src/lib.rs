//! The runtime's side of the [Container Network Interface](https://www.cni.dev/docs/spec/), in two layers.
//!
//! The lower one does what Go's libcni does. A [`Network`] is a list of plugins, a [`Container`] is what to attach to
//! it, and a [`Runtime`] makes the calls and remembers them. The upper one, [`pod`], is the kubelet's network plugins.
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
//! runtime.del(network, &container)?;
//! # Ok::<(), cni::Error>(())
//! ```
//!
//! Everything blocks, and can be called from many threads and processes at once. The crate builds on any system. On
//! one that it has no implementation for, whatever would touch the host fails with [`cni::Code::UNSUPPORTED_SYSTEM`].

#![forbid(unsafe_code)]

mod attachment;
mod cache;
mod chain;
mod container;
mod files;
mod network;
pub mod pod;
mod runtime;
mod sys;
pub mod validate;

pub use attachment::Attachment;
pub use cni;
pub use container::Container;
pub use files::{Folder, read_as_utf8};
pub use network::{Network, PluginConfig};
pub use runtime::Runtime;
