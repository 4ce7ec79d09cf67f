//! A program's entry point without Rust's start-up code.

use std::process::ExitCode;

/// Defines the entry point of a `#![no_main]` program as a call of `$main`, a `fn() -> ExitCode`.
///
/// Rust's own start-up reads `/proc/self/maps` and maps a signal stack, only to word its message about a stack
/// overflow. That is a twentieth of a plugin's life.
#[macro_export]
macro_rules! lean_main {
    ($main:path) => {
        #[allow(unsafe_code, reason = "the C library calls this symbol, which a `no_main` program has no other of")]
        #[unsafe(export_name = "main")]
        extern "C" fn lean_main() -> ::std::ffi::c_int {
            $crate::entry::start($main)
        }
    };
}

/// Does the part of Rust's start-up that programs rely on, and runs `main`, which must flush its own output.
pub fn start(main: fn() -> ExitCode) -> libc::c_int {
    // SAFETY: there is no other thread yet, and neither call is given a pointer but to a constant string.
    unsafe {
        libc::signal(libc::SIGPIPE, libc::SIG_IGN);
        // A lease must not be opened in the place of a closed standard stream, and then be logged into.
        for stream in 0..3 {
            if libc::fcntl(stream, libc::F_GETFD) == -1 {
                libc::open(c"/dev/null".as_ptr(), libc::O_RDWR);
            }
        }
    }
    let status = main();
    (0..=u8::MAX).find(|code| ExitCode::from(*code) == status).map_or(libc::EXIT_FAILURE, Into::into)
}
