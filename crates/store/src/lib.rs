//! What a podwire node remembers of its pods.
