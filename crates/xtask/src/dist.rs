//! The release build: two static, position-independent binaries, and the image that holds them.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};

use crate::{cargo, image, shell};

/// The most that `podwire-cni` may weigh. It is paged in for every call of every plugin.
pub const PLUGIN_SIZE_LIMIT: u64 = 2_000_000;

/// Builds both binaries and the image, and returns the folder that holds them.
pub fn build() -> Result<PathBuf> {
    let dir = shell::repository("target/dist");
    fs::create_dir_all(&dir)?;
    // Cargo unifies features within one build. A build of its own spares the plugin those that only the
    // dependencies of the big binary turn on.
    let layout = format!("link-arg=-T{}", shell::repository("crates/xtask/cold.ld").display());
    let size = build_binary("podwire-cni", &["--no-default-features", "--", "-C", &layout], &dir)?;
    ensure!(size <= PLUGIN_SIZE_LIMIT, "podwire-cni has {size} bytes, and may have {PLUGIN_SIZE_LIMIT}");
    build_binary("podwire", &[], &dir)?;
    image::build(&dir)?;
    Ok(dir)
}

/// Puts one binary in `dir`, and returns its size.
fn build_binary(name: &str, args: &[&str], dir: &Path) -> Result<u64> {
    // Without an explicit target, `crt-static` would also apply to procedural macros, which cannot be static.
    let target = shell::read(Command::new("rustc").args(["--print", "host-tuple"]))?;
    let flags = format!("{} -C target-feature=+crt-static", env::var("RUSTFLAGS").unwrap_or_default());
    let mut command = cargo::building("rustc");
    command.args(["--release", "--package", "podwire", "--bin", name, "--target", &target]).args(args);
    let built = cargo::build(command.env("RUSTFLAGS", flags))?.pop().context("Cargo built no program")?.executable;
    ensure!(is_static_pie(&fs::read(&built)?), "{} is not a static position-independent executable", built.display());

    // A running copy cannot be overwritten, but it can be replaced.
    let (staged, path) = (dir.join(format!(".{name}.new")), dir.join(name));
    let size = fs::copy(&built, &staged)?;
    fs::rename(&staged, &path)?;
    eprintln!("{}: static, {size} bytes", path.display());
    Ok(size)
}

/// Whether this is a 64-bit little-endian ELF file that can load anywhere and asks for no loader.
fn is_static_pie(elf: &[u8]) -> bool {
    const ET_DYN: usize = 3;
    const PT_INTERP: usize = 3;
    let field = |at: usize, length: usize| {
        Some(elf.get(at..)?.get(..length)?.iter().rfold(0, |value, &byte| value << 8 | usize::from(byte)))
    };
    let (Some(headers), Some(header_size), Some(count)) = (field(0x20, 8), field(0x36, 2), field(0x38, 2)) else {
        return false;
    };
    elf.starts_with(b"\x7fELF\x02\x01")
        && field(0x10, 2) == Some(ET_DYN)
        && (0..count).all(|index| field(headers + index * header_size, 4).is_some_and(|kind| kind != PT_INTERP))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn elf(kind: u8, segments: &[u8]) -> Vec<u8> {
        let mut file = b"\x7fELF\x02\x01".to_vec();
        file.resize(64 + 56 * segments.len(), 0);
        (file[0x10], file[0x20], file[0x36], file[0x38]) = (kind, 64, 56, segments.len() as u8);
        for (index, &segment) in segments.iter().enumerate() {
            file[64 + 56 * index] = segment;
        }
        file
    }

    #[test]
    fn only_a_relocatable_program_without_a_loader_is_a_static_pie() {
        assert!(is_static_pie(&elf(3, &[6, 1, 2])));
        assert!(!is_static_pie(&elf(3, &[6, 3, 1])), "it names a loader");
        assert!(!is_static_pie(&elf(2, &[1])), "its address is fixed");
        assert!(!is_static_pie(&elf(3, &[6, 1])[..100]), "it is cut short");
        assert!(!is_static_pie(b"#!/bin/sh\n"));
    }
}
