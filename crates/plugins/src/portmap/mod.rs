//! `portmap`: leads ports of the node to ports of a pod. The rules themselves are the store's.

mod conditions;
mod config;

use cni::{AddResult, Attachment};
use kernel::sysctl::Sysctl;
use kernel::{IpFamily, NextHop};
use store::{Entry, Feature, HostPorts, PortTarget, Record, Result};

use crate::call::{Call, Verbs, expect};
use crate::gc::Collector;
use crate::reference::{self, Whose};
pub use config::{Backend, has_mappings, parse};

const FEATURE: &[Feature] = &[Feature::HostPorts];

pub struct Portmap;

impl Verbs for Portmap {
    fn add(&self, call: &Call<'_>, attachment: &Attachment) -> Result<AddResult> {
        let (ports, result) = (parse(call)?, call.prev_result()?);
        let Some(ports) = ports else { return Ok(result) };
        let ports = aim(call, ports, &result, attachment)?;
        let (mut entry, mut record) = call.continue_record(attachment)?;

        // A chain may list portmap twice, with other conditions. With the same ones, this ADD replaces the last.
        let is_replaced = |other: &HostPorts| {
            other.conditions_v4 == ports.conditions_v4 && other.conditions_v6 == ports.conditions_v6
        };
        if record.ports.iter().any(|other| is_replaced(other) && *other != ports) {
            call.node.remove_rules(&record, FEATURE)?;
        }
        record.ports.retain(|other| !is_replaced(other));
        record.ports.push(ports);
        entry.save(&record)?;

        let published =
            call.node.add_rules(&record, FEATURE).and_then(|()| record.ports.iter().try_for_each(open_localnet));
        published.map(|()| result).inspect_err(|_| withdraw(call, entry, &record).unwrap_or_else(store::warn))
    }

    fn del(&self, call: &Call<'_>, attachment: &Attachment) -> Result<()> {
        let key = call.key(attachment);
        if let Some(entry) = call.node.store.lock_existing(&key)?
            && let Some(record) = entry.record().filter(|record| !record.ports.is_empty()).cloned()
        {
            return withdraw(call, entry, &record);
        }
        if has_mappings(call) {
            call.node.sweep_rules(FEATURE, |owner| Ok(*owner == key))?;
            reference::remove_rules(call, FEATURE, Whose::Only(&attachment.id))?;
        }
        Ok(())
    }

    fn check(&self, call: &Call<'_>, attachment: &Attachment) -> Result<()> {
        let (ports, result) = (parse(call)?, call.prev_result()?);
        ports.map_or(Ok(()), |ports| verify(call, attachment, ports, &result))
    }

    fn gc(&self, call: &Call<'_>) -> Result<()> {
        let mut collector = Collector::new(call)?;
        collector.records(|entry, record| withdraw(call, entry, record));
        collector.rules(FEATURE);
        collector.finish()
    }

    fn status(&self, call: &Call<'_>) -> Result<()> {
        parse(call)?;
        call.node.check_nftables()?;
        call.node.store.check_writable()
    }
}

fn withdraw(call: &Call<'_>, entry: Entry, record: &Record) -> Result<()> {
    call.node.remove_rules(record, FEATURE)?;
    entry.release(|record| record.ports.clear());
    Ok(())
}

/// Points the ports at the pod's first address of each family.
pub fn aim(call: &Call<'_>, mut ports: HostPorts, result: &AddResult, attachment: &Attachment) -> Result<HostPorts> {
    let host = call.node.rtnl()?;
    for family in IpFamily::ALL {
        let mut addresses = result.ips_on(&attachment.id.ifname).map(|ip| ip.address.addr());
        let Some(address) = addresses.find(|address| IpFamily::of(*address) == family) else { continue };
        let link = match host.next_hop(address)? {
            NextHop::Link(index) => host.link_at(index)?.map(|link| link.id.name),
            NextHop::Local | NextHop::Unreachable => None,
        };
        ports.targets.push(PortTarget { address, link });
    }
    Ok(ports)
}

/// Lets packets from 127.0.0.1 reach the pod, if a mapping needs that. Its guard must be in place already.
pub fn open_localnet(ports: &HostPorts) -> Result<()> {
    // Writing the setting flushes the kernel's route cache, even if nothing changes.
    match route_localnet(ports) {
        Some(setting) if setting.get()? == 0 => Ok(setting.set(1)?),
        _ => Ok(()),
    }
}

/// For CHECK.
pub fn verify(call: &Call<'_>, attachment: &Attachment, ports: HostPorts, result: &AddResult) -> Result<()> {
    let mut expected = call.new_record(attachment)?;
    let ports = aim(call, ports, result, attachment)?;
    let localnet = route_localnet(&ports);
    expected.ports.push(ports);
    reference::verify_rules(call, &expected, Feature::HostPorts)?;
    localnet.map_or(Ok(()), |setting| expect(setting.get()? != 0, || format!("{setting} is off")))
}

fn route_localnet(ports: &HostPorts) -> Option<Sysctl> {
    ports.localnet_link().map(|link| Sysctl::of_link(IpFamily::V4, link, "route_localnet"))
}
