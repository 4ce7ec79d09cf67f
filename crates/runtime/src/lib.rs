//! Calling CNI plugins.
