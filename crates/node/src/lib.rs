//! Three tools for the person who runs nodes: [`setup`] makes their programs agree, [`monitor`] restarts one that has
//! hung, and [`doctor`] says what is wrong with the pod network.

#![forbid(unsafe_code)]

pub mod doctor;
pub mod monitor;
pub mod setup;
mod units;

pub use units::Restarter;
