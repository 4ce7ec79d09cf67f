//! The program that `cargo xtask fuzz` builds with libFuzzer. `$PODWIRE_FUZZ_TARGET` names its target.

#![cfg_attr(fuzzing, no_main)]

#[cfg(fuzzing)]
libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    static NAME: std::sync::LazyLock<String> =
        std::sync::LazyLock::new(|| std::env::var("PODWIRE_FUZZ_TARGET").unwrap());
    podwire_fuzz::run(&NAME, bytes, ".".as_ref());
});

#[cfg(not(fuzzing))]
fn main() -> std::process::ExitCode {
    eprintln!("this was built without a fuzzer; run `cargo xtask fuzz`");
    std::process::ExitCode::FAILURE
}
