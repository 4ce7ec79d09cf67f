//! The runtime's side of the [Container Network Interface](https://www.cni.dev/docs/spec/), in two layers.
//!
//! The lower one does what Go's libcni does. A [`Network`] is a list of plugins, a [`Container`] is what to attach to
//! it, and a [`Runtime`] makes the calls and remembers them. The upper one, [`pod`], is the kubelet's network plugins.
//!
//! ```
//! use podwire_runtime::{Container, Folder, Runtime, cni};
//!
//! # let scratch = tempfile::tempdir()?;
//! # let [conf_dir, bin_dir, cache_dir] = [scratch.path(); 3];
//! # std::fs::write(conf_dir.join("a.conf"), r#"{"cniVersion": "1.1.0", "name": "pods", "type": "fixed"}"#)?;
//! # let answer = r#"{"cniVersion": "1.1.0", "ips": [{"address": "10.1.0.5/24"}]}"#;
//! # std::fs::write(bin_dir.join("fixed"), format!("#!/bin/sh\necho '{answer}'"))?;
//! # std::fs::set_permissions(bin_dir.join("fixed"), std::os::unix::fs::PermissionsExt::from_mode(0o755))?;
//! // On a node the folders are /etc/cni/net.d, /opt/cni/bin and /var/lib/cni.
//! let folder = Folder::read(conf_dir)?;
//! let network = folder.networks.first().expect("the node has a network");
//!
//! let id = cni::AttachmentId { container_id: "4f1b9c".parse()?, ifname: "eth0".parse()? };
//! let ports = serde_json::json!([{"hostPort": 8080, "containerPort": 80, "protocol": "tcp"}]);
//! let container = Container::new(id, "/run/netns/web").with_capability("portMappings", ports);
//!
//! let runtime = Runtime::new([bin_dir]).with_cache_dir(cache_dir);
//! let result = runtime.add(network, &container)?;
//! assert_eq!(result.ips[0].address.to_string(), "10.1.0.5/24");
//! runtime.del(network, &container)?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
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
#[cfg(feature = "fuzz")]
pub mod fuzz;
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
