//! Timeouts that a rule gives to single flows, in place of the namespace's.

use super::{Table, wire};
use crate::error::{Attempt, Result};
use crate::family::Numbered;
use crate::netlink::flag;
use crate::{IpFamily, Netfilter, Protocol};

const CTA_TIMEOUT_TCP_RETRANS: u16 = 10;
const CTA_TIMEOUT_TCP_UNACK: u16 = 11;

impl Netfilter {
    /// Makes timeouts for TCP, and their table, unless the name is taken. They are the namespace's as they are now, but
    /// for `seconds` in place of the two that apply while data is unacknowledged or retransmitted.
    ///
    /// They cannot be changed, and flows lose them when the table is deleted.
    pub fn add_tcp_timeouts(&self, table: Table, name: &str, family: IpFamily, seconds: u32) -> Result<()> {
        let mut object = table.request(wire::NEW_OBJECT, flag::CREATE | flag::EXCLUSIVE | flag::ACK);
        object.text(wire::OBJECT_NAME, name).be32(wire::OBJECT_TYPE, wire::OBJECT_TIMEOUTS);
        object.nest(wire::OBJECT_DATA, |data| {
            data.bytes(1, &u16::from(family.number()).to_be_bytes()).u8(2, Protocol::Tcp.number());
            data.nest(3, |it| _ = it.be32(CTA_TIMEOUT_TCP_RETRANS, seconds).be32(CTA_TIMEOUT_TCP_UNACK, seconds));
        });
        let [begin, end] = [wire::BATCH_BEGIN, wire::BATCH_END].map(wire::batch_marker);
        let outcome = self.0.execute_batch(vec![begin, table.request(wire::NEW_TABLE, flag::CREATE), object, end]);
        let action = || format!("add timeouts to nftables table {table} (CONFIG_NF_CONNTRACK_TIMEOUT)");
        outcome.map_err(|failure| failure.cause).or_existing().doing(action)
    }
}
