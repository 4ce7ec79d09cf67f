//! Address leases, in the files and under the lock of the reference `host-local`.
//!
//! Old and new programs share the folder during an upgrade, so it holds nothing that the reference would not write.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use cni::{AttachmentId, NetworkName};

use crate::system::{Index, to_file_name};
use crate::{Error, Record, Result, Store, lock, records};
use files::if_exists;

/// A lease is written here and then renamed, so that it appears whole or not at all.
const DRAFT: &str = ".podwire-draft";
/// The reference's stand-in for the colons of an IPv6 address, on a system whose file names cannot have them.
const COLON: &str = "_";
/// No lease that anyone wrote comes near this size.
const LEASE_BYTES: u64 = 4096;

/// Whom a lease names.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Holder {
    /// The container.
    pub container_id: String,
    /// Its interface; `None` in the files of old versions.
    pub ifname: Option<String>,
}

impl Holder {
    /// Whether the lease may be this attachment's.
    pub fn may_be(&self, id: &AttachmentId) -> bool {
        self.container_id == *id.container_id && self.ifname.as_ref().is_none_or(|ifname| *ifname == *id.ifname)
    }

    /// Whether the lease could be read. One that could not may be anybody's.
    pub fn is_known(&self) -> bool {
        !self.container_id.is_empty()
    }

    /// The attachment, if the lease names one in full.
    pub fn id(&self) -> Option<AttachmentId> {
        Some(AttachmentId {
            container_id: self.container_id.parse().ok()?,
            ifname: self.ifname.as_ref()?.parse().ok()?,
        })
    }

    /// Reads a lease. `None` for a file that a crash or a full disk left empty or zeroed.
    pub fn parse(text: &str) -> Option<Self> {
        let mut words = text.split(|c: char| c.is_whitespace() || c == '\0').filter(|word| !word.is_empty());
        Some(Self { container_id: words.next()?.to_owned(), ifname: words.next().map(String::from) })
    }
}

/// One network's leases, locked against every other program until this is dropped.
#[derive(Debug)]
pub struct Leases {
    folder: PathBuf,
    /// Declared before the lock, so that it is stored before the lock is released.
    index: Index,
    _lock: File,
}

impl Leases {
    /// The folder that has one for each network's leases, unless a config names another.
    pub const DATA_DIR: &str = if cfg!(windows) { r"\var\lib\cni\networks" } else { "/var/lib/cni/networks" };

    /// Locks the leases of `network` in `folder`, making the folder if need be.
    pub fn open(store: &Store, network: &NetworkName, folder: &Path) -> Result<Self> {
        if let Some(leases) = Self::open_existing(store, network, folder)? {
            return Ok(leases);
        }
        files::make_folder(folder, 0o755).map_err(Error::file("create", folder))?;
        let leases = Self::open_existing(store, network, folder)?;
        leases.ok_or_else(|| Error::file("open", folder)(io::ErrorKind::NotFound.into()))
    }

    /// Locks the leases of `network` in `folder`, if there is such a folder.
    pub fn open_existing(store: &Store, network: &NetworkName, folder: &Path) -> Result<Option<Self>> {
        let (path, boot_id) = (folder.join("lock"), store.boot_id()?);
        let opened = files::options(0o640).write(true).create(true).truncate(false).open(&path);
        let Some(lock) = if_exists(opened).map_err(Error::file("open", &path))? else { return Ok(None) };
        lock::lock(&lock, &path)?;
        let index = Index::load(&store.lease_index(network), folder, boot_id);
        let mut leases = Self { folder: folder.to_owned(), index, _lock: lock };
        if !leases.index.is_current() {
            leases.rescan()?;
        }
        Ok(Some(leases))
    }

    /// The folder.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// Reads every lease afresh, and removes those that name nobody.
    pub fn rescan(&mut self) -> Result<Vec<(IpAddr, Holder)>> {
        let mut leases = Vec::new();
        for name in records::list(&self.folder)? {
            let address = name.replace(COLON, ":").parse().ok().filter(|address| file_name(*address) == name);
            match address.map(|address| (address, self.holder(address))) {
                Some((address, Ok(Some(holder)))) => leases.push((address, holder)),
                // What cannot be read may be live, and must not stop the other addresses from being served.
                Some((address, Err(error))) => {
                    crate::warn(error);
                    leases.push((address, Holder { container_id: String::new(), ifname: None }));
                }
                Some((_, Ok(None))) => self.remove_file(&name)?,
                None if name == DRAFT => self.remove_file(&name)?,
                None => {}
            }
        }
        self.index.rebuild(leases.iter().map(|(address, holder)| (*address, holder.container_id.as_str())));
        Ok(leases)
    }

    /// Whether this is the first time since boot that anyone asks.
    pub fn first_use_since_boot(&mut self) -> bool {
        self.index.note_use()
    }

    /// Whether an address is leased.
    pub fn is_taken(&self, address: IpAddr) -> bool {
        self.index.contains(address)
    }

    /// Who holds an address.
    pub fn holder(&self, address: IpAddr) -> Result<Option<Holder>> {
        let path = self.folder.join(file_name(address));
        Ok(read_small(&path).map_err(Error::file("read lease", &path))?.and_then(|text| Holder::parse(&text)))
    }

    /// The addresses of an attachment. Leases that name only its container count if none names it in full.
    pub fn held_by(&self, id: &AttachmentId) -> Result<Vec<IpAddr>> {
        let (mut exact, mut old_style) = (Vec::new(), Vec::new());
        for address in self.index.candidates(&id.container_id) {
            if let Some(holder) = self.holder(address)?.filter(|holder| holder.may_be(id)) {
                if holder.ifname.is_some() { &mut exact } else { &mut old_style }.push(address);
            }
        }
        Ok(if exact.is_empty() { old_style } else { exact })
    }

    /// Leases an address that is not taken.
    pub fn create(&mut self, address: IpAddr, id: &AttachmentId) -> Result<()> {
        let (draft, path) = (self.folder.join(DRAFT), self.folder.join(file_name(address)));
        let write = || {
            let mut file = files::options(0o600).write(true).create_new(true).open(&draft)?;
            file.write_all(format!("{}\r\n{}", id.container_id, id.ifname).as_bytes())?;
            // Unlike a rename, a link never replaces a lease, whatever the index believes.
            fs::hard_link(&draft, &path)
        };
        let written = write();
        if written.is_ok() {
            self.index.insert(address, &id.container_id);
        }
        // A draft that stays would block the next lease, until the folder is read afresh.
        if fs::remove_file(&draft).is_err() || written.is_err() {
            self.index.distrust();
        }
        written.map_err(Error::file("write lease", &path))
    }

    /// Frees an address.
    pub fn remove(&mut self, address: IpAddr) -> Result<()> {
        self.remove_file(&file_name(address))?;
        self.index.remove(address);
        Ok(())
    }

    /// Frees the addresses of an attachment.
    pub fn release(&mut self, id: &AttachmentId) -> Result<()> {
        self.held_by(id)?.into_iter().try_for_each(|address| self.remove(address))
    }

    /// Frees the leases that match a record in both holder and address. Any other is not proved stale by it.
    pub fn release_recorded(&mut self, record: &Record) -> Result<()> {
        let is_recorded = |address: &IpAddr| record.addresses.iter().any(|net| net.addr() == *address);
        self.held_by(&record.id)?.into_iter().filter(is_recorded).try_for_each(|address| self.remove(address))
    }

    /// The address last given from a range set. It only spreads allocations, so a damaged one counts as none.
    pub fn cursor(&self, range_set: usize) -> Option<IpAddr> {
        read_small(&self.cursor_path(range_set)).ok()??.trim().parse().ok()
    }

    /// Notes the address last given from a range set.
    pub fn set_cursor(&mut self, range_set: usize, address: IpAddr) -> Result<()> {
        let (path, text) = (self.cursor_path(range_set), address.to_string());
        let write = || {
            // On ext4, a file that was truncated to nothing is flushed to disk when it is closed.
            let mut file = files::options(0o600).write(true).create(true).truncate(false).open(&path)?;
            file.write_all(text.as_bytes())?;
            if file.metadata()?.len() > text.len() as u64 { file.set_len(text.len() as u64) } else { Ok(()) }
        };
        write().map_err(Error::file("write", &path))
    }

    /// Fails as ADD would if no lease can be written.
    pub fn check_writable(&mut self) -> Result<()> {
        let written = fs::write(self.folder.join(DRAFT), b"\n");
        self.index.note_change();
        self.remove_file(DRAFT).and(written.map_err(Error::file("write in", &self.folder)))
    }

    fn cursor_path(&self, range_set: usize) -> PathBuf {
        self.folder.join(format!("last_reserved_ip.{range_set}"))
    }

    fn remove_file(&self, name: &str) -> Result<()> {
        let path = self.folder.join(name);
        if_exists(fs::remove_file(&path)).map(drop).map_err(Error::file("remove", &path))
    }
}

fn file_name(address: IpAddr) -> String {
    to_file_name(&address.to_string(), COLON).into_owned()
}

fn read_small(path: &Path) -> io::Result<Option<String>> {
    let Some(file) = if_exists(File::open(path))? else { return Ok(None) };
    let mut bytes = Vec::with_capacity(256);
    file.take(LEASE_BYTES).read_to_end(&mut bytes)?;
    Ok(Some(String::from_utf8_lossy(&bytes).into_owned()))
}

#[cfg(test)]
mod tests;
