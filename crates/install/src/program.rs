//! The program that is being installed.

use std::fs::File;
use std::io::{self, Seek};
use std::path::Path;

use crate::entry::Entry;

/// It is streamed, since the agent would otherwise need more memory for this than for anything else.
pub(crate) struct Program {
    file: File,
    pub entry: Entry,
}

impl Program {
    pub fn open(path: &Path) -> io::Result<Self> {
        let file = File::open(path)?;
        Ok(Self { entry: Entry::of_file(&file)?, file })
    }

    /// The copy is closed on return: the kernel will not run a file that is open for writing.
    pub fn copy_to(&self, path: &Path) -> io::Result<()> {
        let (mut source, mut copy) = (&self.file, File::create_new(path)?);
        source.rewind()?;
        io::copy(&mut source, &mut copy)?;
        // The ledger has the digest already, and would take anything else for another party's file.
        if Entry::of_file(&copy)? != self.entry {
            return Err(io::Error::other("its source changed meanwhile; try again"));
        }
        files::set_mode(&copy, 0o755)?;
        copy.sync_all()
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_source_that_is_overwritten_is_not_copied() {
        let folder = tempfile::tempdir().unwrap();
        let [source, first, second] = ["source", "first", "second"].map(|name| folder.path().join(name));
        fs::write(&source, "one").unwrap();
        let program = Program::open(&source).unwrap();
        program.copy_to(&first).unwrap();
        assert_eq!(fs::read(first).unwrap(), b"one");

        fs::write(&source, "two").unwrap();
        assert!(program.copy_to(&second).unwrap_err().to_string().contains("changed"));
    }
}
