//! A look into the tables of legacy iptables, which netlink cannot see.

use std::os::fd::{AsRawFd, OwnedFd};

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};

use crate::IpFamily;
use crate::error::{Attempt, Result, last_errno};
use crate::netlink::Payload;

const SO_GET_INFO: libc::c_int = 64;
const SO_GET_ENTRIES: libc::c_int = 65;
/// Both requests start with the table's name in a field of this size.
const NAME_BYTES: usize = 32;
/// The size of `struct ipt_getinfo`, whose last field is the size of the table.
const INFO_BYTES: usize = 84;
/// The size of `struct ipt_get_entries` without its entries.
const ENTRIES_HEADER_BYTES: usize = (NAME_BYTES + 4).next_multiple_of(align_of::<u64>());

/// Whether `text` occurs in the legacy `nat` table, as part of a chain's name or a comment.
///
/// Unlike `iptables`, this takes no lock, starts no program and loads no module.
pub fn nat_table_mentions(family: IpFamily, text: &str) -> Result<bool> {
    let list = family.pick("/proc/thread-self/net/ip_tables_names", "/proc/thread-self/net/ip6_tables_names");
    // Asking for a table is enough to create it.
    if !std::fs::read_to_string(list).is_ok_and(|tables| tables.lines().any(|table| table == "nat")) {
        return Ok(false);
    }
    let table = read_nat_table(family).doing(|| format!("read the legacy {family} nat table"))?;
    Ok(table.windows(text.len().max(1)).any(|window| window == text.as_bytes()))
}

fn read_nat_table(family: IpFamily) -> Result<Vec<u8>, Errno> {
    let (domain, level) = family.pick((AddressFamily::INET, libc::SOL_IP), (AddressFamily::INET6, libc::SOL_IPV6));
    let socket = net::socket_with(domain, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
    for _ in 0..50 {
        let info = query(&socket, level, SO_GET_INFO, request(INFO_BYTES))?;
        let size = Payload(&info).u32_at(INFO_BYTES - 4).ok_or(Errno::BADMSG)?;
        let mut entries = request(ENTRIES_HEADER_BYTES + size as usize);
        entries[NAME_BYTES..][..4].copy_from_slice(&size.to_ne_bytes());
        match query(&socket, level, SO_GET_ENTRIES, entries) {
            // The table was replaced between the two requests.
            Err(Errno::AGAIN) => {}
            other => return other,
        }
    }
    Err(Errno::AGAIN)
}

fn request(size: usize) -> Vec<u8> {
    let mut request = vec![0; size];
    request[..3].copy_from_slice(b"nat");
    request
}

fn query(socket: &OwnedFd, level: libc::c_int, option: libc::c_int, mut buffer: Vec<u8>) -> Result<Vec<u8>, Errno> {
    let mut size = libc::socklen_t::try_from(buffer.len()).map_err(|_| Errno::OVERFLOW)?;
    // SAFETY: the kernel reads and writes at most `size` bytes, which is the length of `buffer`.
    match unsafe { libc::getsockopt(socket.as_raw_fd(), level, option, buffer.as_mut_ptr().cast(), &raw mut size) } {
        0 => Ok(buffer),
        _ => Err(last_errno()),
    }
}
