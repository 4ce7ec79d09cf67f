//! Where records live, and their locks.
//!
//! A record's file is a journal: each line is the whole record, and the last complete line counts. Appending keeps
//! the inode, so the file can be its own lock, and a write that is cut short leaves the earlier state.

use std::cell::OnceCell;
use std::env;
use std::fs::{self, File, OpenOptions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use cni::{AttachmentId, NetworkName};

use crate::error::if_exists;
use crate::{Error, Key, Record, Result, lock};

/// Beside the reference's state, because rootless runtimes make only `/var/lib/cni` writable.
const DEFAULT_ROOT: &str = "/var/lib/cni/podwire";
const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";

/// A node's state folder. Nothing is created in it until there is something to remember.
#[derive(Debug)]
pub struct Store {
    root: PathBuf,
    boot_id: OnceCell<String>,
}

impl Store {
    /// The store in the folder `root`.
    pub fn at(root: impl Into<PathBuf>) -> Self {
        Self { root: root.into(), boot_id: OnceCell::new() }
    }

    /// The store in `$PODWIRE_STATE_DIR`, or else in its usual place.
    pub fn from_env() -> Self {
        Self::at(env::var_os("PODWIRE_STATE_DIR").filter(|root| !root.is_empty()).unwrap_or(DEFAULT_ROOT.into()))
    }

    /// The folder.
    pub fn root(&self) -> &Path {
        &self.root
    }

    /// The identity of the present boot.
    pub fn boot_id(&self) -> Result<&str> {
        if let Some(id) = self.boot_id.get() {
            return Ok(id);
        }
        let text = fs::read_to_string(BOOT_ID).map_err(Error::file("read", BOOT_ID.as_ref()))?;
        Ok(self.boot_id.get_or_init(|| text.trim().to_owned()))
    }

    /// A record of this boot with nothing in it yet.
    pub fn new_record(&self, network: &NetworkName, id: &AttachmentId) -> Result<Record> {
        Ok(Record::new(self.boot_id()?.to_owned(), network.clone(), id.clone()))
    }

    /// Takes an attachment for an ADD, waiting for whoever has it.
    pub fn lock(&self, key: &Key) -> Result<Entry> {
        loop {
            let (file, path) = self.open_or_create(key)?;
            lock::lock(&file, &path)?;
            if let Some(entry) = Entry::load(file, path)? {
                return Ok(entry);
            }
        }
    }

    /// Takes an attachment for an ADD, unless someone has it.
    pub fn try_lock(&self, key: &Key) -> Result<Option<Entry>> {
        let (file, path) = self.open_or_create(key)?;
        if lock::try_lock(&file, &path)? { Entry::load(file, path) } else { Ok(None) }
    }

    /// Takes an attachment that has a file, waiting for whoever has it. It needs no room on the disk.
    pub fn lock_existing(&self, key: &Key) -> Result<Option<Entry>> {
        let Some((file, path)) = self.open(key)? else { return Ok(None) };
        lock::lock(&file, &path)?;
        Entry::load(file, path)
    }

    /// Takes an attachment that has a file, unless someone has it.
    pub fn try_lock_existing(&self, key: &Key) -> Result<Option<Entry>> {
        let Some((file, path)) = self.open(key)? else { return Ok(None) };
        if lock::try_lock(&file, &path)? { Entry::load(file, path) } else { Ok(None) }
    }

    /// Whether a call about the attachment is in flight.
    pub fn is_busy(&self, key: &Key) -> Result<bool> {
        self.open(key)?.map_or(Ok(false), |(file, path)| Ok(!lock::try_lock(&file, &path)?))
    }

    /// An attachment's record as it is this instant, without its lock.
    pub fn peek(&self, key: &Key) -> Result<Option<Record>> {
        let path = self.path(key);
        let journal = if_exists(fs::read(&path)).map_err(Error::file("read", &path))?;
        Ok(journal.and_then(|journal| latest(&journal)))
    }

    /// The keys of a network's attachments.
    pub fn keys(&self, network: &NetworkName) -> Result<Vec<Key>> {
        self.keys_in(&Key::folder(network))
    }

    /// The records of every network, as they are this instant.
    pub fn records(&self) -> Result<Vec<Record>> {
        let mut records = Vec::new();
        for folder in list(&self.attachments())? {
            for key in self.keys_in(&folder)? {
                records.extend(self.peek(&key)?);
            }
        }
        Ok(records)
    }

    /// Fails as ADD would if no record can be written.
    pub fn check_writable(&self) -> Result<()> {
        let path = self.root.join(format!("probe.{}", std::process::id()));
        let written = create_private(&path).and_then(|mut file| file.write_all(b"\n"));
        let _ = fs::remove_file(&path);
        written.map_err(Error::file("write in", &self.root))
    }

    /// Keeps others from changing who owns what in nftables, until the returned file is closed.
    /// The lock is on the folder itself, so that DEL can take it on a full disk.
    pub(crate) fn lock_rules(&self) -> Result<Option<File>> {
        let folder = if_exists(File::open(&self.root)).map_err(Error::file("open", &self.root))?;
        folder.map(|folder| lock::lock(&folder, &self.root).map(|()| folder)).transpose()
    }

    pub(crate) fn lease_index(&self, network: &NetworkName) -> PathBuf {
        self.root.join("lease-index").join(Key::folder(network))
    }

    fn attachments(&self) -> PathBuf {
        self.root.join("attachments")
    }

    fn path(&self, key: &Key) -> PathBuf {
        self.attachments().join(key.as_str())
    }

    fn keys_in(&self, folder: &str) -> Result<Vec<Key>> {
        let names = list(&self.attachments().join(folder))?;
        Ok(names.iter().filter_map(|name| Key::parse(&format!("{folder}/{name}"))).collect())
    }

    fn open(&self, key: &Key) -> Result<Option<(File, PathBuf)>> {
        let path = self.path(key);
        let file = if_exists(OpenOptions::new().read(true).write(true).open(&path));
        Ok(file.map_err(Error::file("open", &path))?.map(|file| (file, path)))
    }

    fn open_or_create(&self, key: &Key) -> Result<(File, PathBuf)> {
        let path = self.path(key);
        Ok((create_private(&path).map_err(Error::file("create", &path))?, path))
    }
}

/// Opens a file that only its owner can read, making it and its folders if need be.
pub(crate) fn create_private(path: &Path) -> io::Result<File> {
    let open = || OpenOptions::new().read(true).write(true).create(true).truncate(false).mode(0o600).open(path);
    match (open(), path.parent()) {
        (Err(cause), Some(folder)) if cause.kind() == io::ErrorKind::NotFound => {
            fs::DirBuilder::new().recursive(true).mode(0o700).create(folder).and_then(|()| open())
        }
        (opened, _) => opened,
    }
}

/// The names in a folder, sorted; none if it is missing.
pub(crate) fn list(folder: &Path) -> Result<Vec<String>> {
    let read = || if_exists(fs::read_dir(folder))?.into_iter().flatten().collect::<io::Result<Vec<_>>>();
    let files = read().map_err(Error::file("list", folder))?;
    let mut names: Vec<_> = files.iter().filter_map(|file| file.file_name().into_string().ok()).collect();
    names.sort_unstable();
    Ok(names)
}

fn latest(journal: &[u8]) -> Option<Record> {
    let mut lines = journal.rsplit(|&byte| byte == b'\n');
    lines
        .find_map(|line| serde_json::from_slice::<Record>(line).ok())
        .filter(|record| record.version == Record::VERSION)
}

fn is_newer(journal: &[u8]) -> bool {
    let version = |line| serde_json::from_slice::<serde_json::Value>(line).ok()?["version"].as_u64();
    journal.split(|&byte| byte == b'\n').filter_map(version).any(|version| version > Record::VERSION.into())
}

/// An attachment that we have to ourselves, until this is dropped. A file that holds no record goes with it.
#[derive(Debug)]
pub struct Entry {
    file: File,
    path: PathBuf,
    record: Option<Record>,
    /// The file is in a later format. We cannot use it, and leave it to its writer unless told to forget it.
    is_newer: bool,
}

impl Entry {
    /// `None` if the file was removed while we waited for its lock.
    fn load(mut file: File, path: PathBuf) -> Result<Option<Self>> {
        let unreadable = |cause| Error::file("read", &path)(cause);
        let metadata = file.metadata().map_err(unreadable)?;
        if metadata.nlink() == 0 {
            return Ok(None);
        }
        let mut journal = Vec::new();
        if metadata.len() > 0 {
            file.read_to_end(&mut journal).map_err(unreadable)?;
        }
        let record = latest(&journal);
        Ok(Some(Self { file, path, is_newer: record.is_none() && is_newer(&journal), record }))
    }

    /// The record, if one has been saved and can be read.
    pub fn record(&self) -> Option<&Record> {
        self.record.as_ref()
    }

    /// Replaces the record. On failure the earlier one stands.
    pub fn save(&mut self, record: &Record) -> Result<()> {
        // A line starts with its separator, so that a torn one before it cannot spoil it.
        let mut line = vec![b'\n'];
        let written = serde_json::to_writer(&mut line, record).map_err(io::Error::from);
        written.and_then(|()| self.file.write_all(&line)).map_err(Error::file("write", &self.path))?;
        self.record = Some(record.clone());
        Ok(())
    }

    /// Takes something out of the record once it has been undone. The record goes when nothing is left in it.
    pub fn release(mut self, take_out: impl FnOnce(&mut Record)) {
        let Some(mut record) = self.record.clone() else { return };
        take_out(&mut record);
        if record.is_vacant() {
            self.remove();
        } else if self.record() != Some(&record) {
            // A full disk must not keep a pod from being deleted, and to undo something twice is harmless.
            self.save(&record).unwrap_or_else(crate::warn);
        }
    }

    /// Forgets the attachment.
    pub fn remove(mut self) {
        self.forget();
    }

    /// Forgets the attachment and keeps the lock, for an ADD that starts afresh.
    pub fn forget(&mut self) {
        (self.record, self.is_newer) = (None, false);
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        if self.record.is_none()
            && !self.is_newer
            && let Err(cause) = if_exists(fs::remove_file(&self.path))
        {
            crate::warn(Error::file("remove", &self.path)(cause));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sample() -> (tempfile::TempDir, Store, Record) {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::at(folder.path().join("state"));
        (folder, store, serde_json::from_str(include_str!("../fixtures/record-v1.json")).unwrap())
    }

    #[test]
    fn a_write_cut_short_anywhere_leaves_the_earlier_record_and_spoils_no_later_one() {
        let (_folder, store, first) = sample();
        let (key, second) = (first.key(), Record { limits: None, ..first.clone() });
        store.lock(&key).unwrap().save(&first).unwrap();
        let first_length = fs::read(store.path(&key)).unwrap().len();
        store.lock(&key).unwrap().save(&second).unwrap();
        let journal = fs::read(store.path(&key)).unwrap();
        for length in first_length..journal.len() {
            fs::write(store.path(&key), &journal[..length]).unwrap();
            assert_eq!(store.peek(&key).unwrap().as_ref(), Some(&first));
            store.lock(&key).unwrap().save(&second).unwrap();
            assert_eq!(store.records().unwrap(), std::slice::from_ref(&second));
        }
    }

    #[test]
    fn an_attachment_has_one_holder_and_an_unsaved_one_leaves_no_file() {
        let (_folder, store, record) = sample();
        let entry = store.lock(&record.key()).unwrap();
        assert!(store.is_busy(&record.key()).unwrap());
        assert!(store.try_lock(&record.key()).unwrap().is_none());
        drop(entry);
        assert_eq!(store.keys(&record.network).unwrap(), []);
    }

    #[test]
    fn a_record_in_a_later_format_is_neither_used_nor_lost() {
        let (_folder, store, record) = sample();
        store.lock(&record.key()).unwrap().save(&Record { version: 2, ..record.clone() }).unwrap();
        assert_eq!(store.lock(&record.key()).unwrap().record(), None);
        assert_eq!(store.keys(&record.network).unwrap(), [record.key()]);
    }

    #[test]
    fn a_waiter_does_not_inherit_a_removed_record() {
        let (_folder, store, record) = sample();
        let mut entry = store.lock(&record.key()).unwrap();
        entry.save(&record).unwrap();
        let (file, path) = store.open(&record.key()).unwrap().unwrap();
        entry.remove();
        assert!(Entry::load(file, path).unwrap().is_none());
    }
}
