//! Printing, for people and for programs. Unlike `println!`, it never panics.

use std::fmt::Display;
use std::io::{self, ErrorKind, Write};

use anyhow::{Context, Result};
use clap::ValueEnum;

/// The values of `--output`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum)]
pub enum Format {
    #[default]
    Text,
    Json,
}

/// Prints a line of a report. A reader that has left, as `head` does, is no reason to stop working.
pub fn line(text: impl Display) -> Result<()> {
    match writeln!(anstream::stdout(), "{text}") {
        Err(cause) if cause.kind() == ErrorKind::BrokenPipe => Ok(()),
        outcome => outcome.context("cannot write to standard output"),
    }
}

/// Prints an error or a warning.
pub fn complain(text: &dyn Display) {
    let _ = writeln!(io::stderr(), "podwire: {text:#}");
}
