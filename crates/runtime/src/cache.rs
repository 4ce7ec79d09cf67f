//! The folder of attachments, and its locks.
//!
//! ```text
//! results/NETWORK-CONTAINER-IFNAME    a finished ADD, where libcni keeps it
//! in-flight/DIGEST                    the attachment's lock, and its record until it moves to results/
//! ```
//!
//! One file is lock, record and result in turn, because creating a file is most of what the library adds to an ADD.
//! A record stays in `in-flight` if its ADD never finished, or if its name in `results` is too long or is another's.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use cni::{AddResult, AttachmentId, Code, Error, NetworkName, Result, json};
use sha2::{Digest, Sha256};

use crate::{Attachment, Container, Network, sys};

const LONGEST_PAUSE: Duration = Duration::from_millis(20);

#[derive(Clone, Debug)]
pub struct Cache {
    results: PathBuf,
    in_flight: PathBuf,
}

impl Cache {
    pub fn at(root: &Path) -> Self {
        Self { results: root.join("results"), in_flight: root.join("in-flight") }
    }

    /// Keeps GC away, but no other call.
    pub fn share(&self, deadline: Instant) -> Result<File> {
        self.lock_folder(File::try_lock_shared, deadline)
    }

    /// Keeps every other call away.
    pub fn monopolise(&self, deadline: Instant) -> Result<File> {
        self.lock_folder(File::try_lock, deadline)
    }

    fn lock_folder(&self, try_lock: fn(&File) -> Result<(), TryLockError>, deadline: Instant) -> Result<File> {
        let mut builder = sys::private_folder()?;
        let folder = sys::folder_lock(&self.in_flight).or_else(|_| {
            builder.recursive(true).create(&self.in_flight).and_then(|()| sys::folder_lock(&self.in_flight))
        });
        let folder = folder.map_err(failure("create", &self.in_flight))?;
        let attempt = || match try_lock(&folder) {
            Err(TryLockError::WouldBlock) => Ok(None),
            locked => Ok(Some(locked?)),
        };
        wait_for_lock(attempt, &self.in_flight, deadline).map(|()| folder)
    }

    /// Takes an attachment. The caller must share or monopolise the cache.
    pub fn take(&self, network: &NetworkName, id: &AttachmentId, deadline: Instant) -> Result<Entry> {
        let mut entry = self.entry(network, id);
        let path = entry.in_flight.clone();
        let file = wait_for_lock(|| sys::try_take(&path), &path, deadline)?;
        let mut bytes = Vec::new();
        (&file).read_to_end(&mut bytes).map_err(failure("read", &path))?;
        (entry.has_record, entry.file) = (!bytes.is_empty(), Some(file));
        // A result that was cut short leaves the record before it, less its closing brace.
        let before_result = || bytes.split(|byte| *byte == b'\n').next().map(|line| [line, b"}"].concat());
        entry.unpublished = Attachment::parse(&bytes).or_else(|| Attachment::parse(&before_result()?));
        Ok(entry)
    }

    /// An attachment without its lock, for when no file can be made. No ADD can be under way then.
    pub fn entry(&self, network: &NetworkName, id: &AttachmentId) -> Entry {
        let AttachmentId { container_id, ifname } = id;
        let digest = Sha256::digest(format!("{network}/{container_id}/{ifname}"));
        Entry {
            in_flight: self.in_flight.join(hex(&digest[..16])),
            result: self.results.join(format!("{network}-{container_id}-{ifname}")),
            identity: (network.clone(), id.clone()),
            file: None,
            unpublished: None,
            has_record: false,
        }
    }

    /// The attachments whose container id may start with `prefix`, finished or not.
    pub fn list(&self, prefix: &str) -> Result<Vec<Attachment>> {
        let mut attachments = Vec::new();
        // In this order, a record that moves meanwhile is seen at least once.
        for (folder, is_named) in [(&self.in_flight, false), (&self.results, true)] {
            let files = if_exists(fs::read_dir(folder).and_then(Iterator::collect::<io::Result<Vec<_>>>));
            let mut files = files.map_err(failure("list", folder))?.unwrap_or_default();
            files.retain(|file| !is_named || file.file_name().to_string_lossy().contains(&format!("-{prefix}")));
            files.sort_by_key(fs::DirEntry::file_name);
            for path in files.iter().map(fs::DirEntry::path).filter(|path| path.is_file()) {
                let bytes = if_exists(fs::read(&path)).map_err(failure("read", &path))?;
                attachments.extend(bytes.and_then(|bytes| Attachment::parse(&bytes)));
            }
        }
        attachments.retain(|it| it.container.id.container_id.starts_with(prefix));
        Ok(attachments)
    }
}

/// An attachment's place in the cache. Its lock is held until this is dropped.
#[derive(Debug)]
pub struct Entry {
    identity: (NetworkName, AttachmentId),
    in_flight: PathBuf,
    result: PathBuf,
    file: Option<File>,
    unpublished: Option<Attachment>,
    /// Whether the file in `in-flight` must outlive us.
    has_record: bool,
}

/// What has our name in `results`.
enum Published {
    Nothing,
    Ours(Box<Attachment>),
    /// Old libcni kept only this.
    BareResult(AddResult),
    /// Hyphens make the names ambiguous.
    Another,
}

impl Entry {
    /// What is recorded, if anything that can be read is.
    pub fn attachment(&self) -> Result<Option<Attachment>> {
        if let Some(attachment) = &self.unpublished {
            return Ok(Some(attachment.clone()));
        }
        let (network_name, id) = self.identity.clone();
        Ok(match self.published()? {
            Published::Ours(attachment) => Some(*attachment),
            Published::BareResult(result) => Some(Attachment {
                network_name,
                network: None,
                container: Container::new(id, ""),
                result: Some(result),
            }),
            Published::Nothing | Published::Another => None,
        })
    }

    /// Whether an ADD was begun, and neither finished nor undone.
    pub fn was_interrupted(&self) -> bool {
        self.unpublished.as_ref().is_some_and(|attachment| attachment.result.is_none())
    }

    /// Records an ADD before its first plugin runs.
    pub fn begin(&mut self, network: &Network, container: &Container) -> Result<()> {
        let (record, is_used) = (Attachment::encode(network, container), self.has_record);
        self.write(|mut file| {
            if is_used {
                file.set_len(0).and_then(|()| file.rewind())?;
            }
            file.write_all(record.as_bytes())
        })?;
        self.has_record = true;
        Ok(())
    }

    /// Adds the result, and puts the record where libcni finds it.
    pub fn finish(&mut self, result: &serde_json::Value) -> Result<()> {
        let ending = format!("\n,\"result\":{result}}}");
        self.write(|mut file| file.seek(SeekFrom::End(-1)).and_then(|_| file.write_all(ending.as_bytes())))?;
        if matches!(self.published()?, Published::Another) {
            return Ok(());
        }
        let mut builder = sys::private_folder()?;
        let publish = || fs::rename(&self.in_flight, &self.result);
        let parent = self.result.parent().unwrap_or(&self.result);
        match publish().or_else(|_| builder.recursive(true).create(parent).and_then(|()| publish())) {
            Err(cause) if cause.kind() == ErrorKind::InvalidFilename => Ok(()),
            // The name in `in-flight` is free again, and may be the next caller's at once.
            outcome => outcome.map(|()| self.file = None).map_err(failure("write", &self.result)),
        }
    }

    /// Forgets the attachment, and keeps the lock.
    pub fn forget(&mut self) -> Result<()> {
        if !matches!(self.published()?, Published::Another) {
            if_exists(fs::remove_file(&self.result)).map_err(failure("remove", &self.result))?;
        }
        if std::mem::take(&mut self.has_record) {
            self.write(|mut file| file.set_len(0).and_then(|()| file.rewind()))?;
        }
        self.unpublished = None;
        Ok(())
    }

    fn write(&self, work: impl FnOnce(&File) -> io::Result<()>) -> Result<()> {
        self.file.as_ref().map_or(Ok(()), work).map_err(failure("write", &self.in_flight))
    }

    fn published(&self) -> Result<Published> {
        let Some(bytes) = if_exists(fs::read(&self.result)).map_err(failure("read", &self.result))? else {
            return Ok(Published::Nothing);
        };
        Ok(match Attachment::parse(&bytes) {
            Some(attachment) if attachment.is(&self.identity.0, &self.identity.1) => Published::Ours(attachment.into()),
            Some(_) => Published::Another,
            None => {
                let bare = json::parse(&bytes).ok().filter(|document| document.get("kind").is_none());
                bare.and_then(|it| AddResult::from_json(&it).ok()).map_or(Published::Nothing, Published::BareResult)
            }
        })
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        if self.file.is_some() && !self.has_record {
            let _ = fs::remove_file(&self.in_flight);
        }
    }
}

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

fn wait_for_lock<T>(try_lock: impl Fn() -> io::Result<Option<T>>, path: &Path, deadline: Instant) -> Result<T> {
    let mut pause = Duration::from_micros(200);
    loop {
        match try_lock().map_err(failure("lock", path))? {
            Some(locked) => return Ok(locked),
            None if Instant::now() < deadline => thread::sleep(pause),
            None => {
                let message =
                    format!("timed out waiting for the lock on {}; `lslocks` shows who has it", path.display());
                return Err(Error::new(Code::TRY_AGAIN_LATER, message));
            }
        }
        pause = LONGEST_PAUSE.min(pause * 2);
    }
}

fn failure(action: &'static str, path: &Path) -> impl Fn(io::Error) -> Error {
    move |cause| Error::new(Code::IO, format!("cannot {action} {}: {cause}", path.display()))
}

fn if_exists<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(cause) if matches!(cause.kind(), ErrorKind::NotFound | ErrorKind::InvalidFilename) => Ok(None),
        other => other.map(Some),
    }
}
