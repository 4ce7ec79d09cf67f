//! Linux networking through netlink and system calls.
