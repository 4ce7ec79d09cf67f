//! The kubelet's network plugins: one trait between a runtime and whatever gives pods their network.
//!
//! A [`Registry`] holds the built-in plugins and any of your own. Selecting one initialises it, and gives the
//! [`Manager`] through which pods are set up.
//!
//! ```no_run
//! use std::sync::Arc;
//!
//! use podwire_runtime::pod::{DockerHost, Event, Folders, Pod, Registry, Setup};
//!
//! let setup = Setup::new(Arc::new(DockerHost::from_env()?));
//! let manager = Registry::probe(&Folders::default()).select("kubenet", &setup)?;
//! manager.event(&Event::PodCidrs(vec!["10.244.1.0/24".parse()?]));
//! manager.status()?;
//!
//! let pod = Pod::new("default", "web", "4f1b9c".parse()?);
//! manager.set_up_pod(&pod)?;
//! println!("{:?}", manager.pod_status(&pod)?.ip());
//! manager.tear_down_pod(&pod)?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod capabilities;
mod cni;
mod docker;
mod exec;
mod host;
mod kubenet;
mod manager;
mod metrics;
mod no_op;
mod plugin;
mod registry;
mod wrapper;

pub use self::cni::Cni;
pub use docker::DockerHost;
pub use exec::Exec;
pub use host::{FixedHost, Host, PortMapping, Protocol};
pub use kubenet::Kubenet;
pub use manager::Manager;
pub use metrics::{Metrics, Operation, Tally};
pub use no_op::NoOp;
pub use plugin::{Event, HairpinMode, NetworkPlugin, Pod, PodStatus, Setup, addresses_in};
pub use registry::{Folders, Initialised, Registry};
pub use wrapper::{Wrapped, Wrapper};

/// What is guarded here stays sound if a thread panics, and one pod's panic must not stop the others.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
