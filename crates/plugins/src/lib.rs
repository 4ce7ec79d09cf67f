//! podwire's CNI plugins.
