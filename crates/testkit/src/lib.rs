//! Throwaway hosts and clusters for podwire's tests.

pub mod harness;
