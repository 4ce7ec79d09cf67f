//! Linux.

mod kubenet;
mod links;
mod process;

use std::fs::{DirBuilder, File, OpenOptions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use cni::{Code, Error, Result};
pub use kubenet::*;
pub use links::*;
pub use process::*;

fn refused(cause: kernel::Error) -> Error {
    Error::new(Code::KERNEL, cause.to_string())
}

/// Configs can hold credentials.
pub fn private_file() -> Result<OpenOptions> {
    Ok(OpenOptions::new().mode(0o600).clone())
}

pub fn private_folder() -> Result<DirBuilder> {
    let mut builder = DirBuilder::new();
    builder.mode(0o700);
    Ok(builder)
}

/// Whether an open file still has this name.
pub fn is_at(file: &File, path: &Path) -> io::Result<bool> {
    match path.metadata() {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(false),
        named => Ok(named?.ino() == file.metadata()?.ino()),
    }
}

pub fn connect_locally(path: &Path, patience: Duration) -> io::Result<UnixStream> {
    let stream = UnixStream::connect(path)?;
    stream.set_read_timeout(Some(patience))?;
    stream.set_write_timeout(Some(patience))?;
    Ok(stream)
}
