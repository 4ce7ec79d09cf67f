//! Policies and tenants, in the kernel.
//!
//! The `policy` crate decides what the filter must hold, `rules` says that in nftables, and an [`Enforcer`] keeps the
//! kernel so. The `reconciler` feeds it with the cluster, the node's `attachments`, and the addresses that pods look
//! up, from `dns`. `admission` lets a new pod start once its rules are in the kernel.

mod admission;
mod attachments;
mod departures;
mod dns;
pub mod drops;
mod enforcer;
mod frame;
mod metrics;
mod reconciler;
mod rules;
mod steps;

pub use enforcer::Enforcer;
pub(crate) use enforcer::Isolated;
pub(crate) use reconciler::PolicyReconciler;
pub(crate) use rules::TABLE;
