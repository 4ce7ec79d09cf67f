//! ADD, from the record to the last wait.

use cni::{AddResult, Attachment, Route};
use kernel::{IpFamily, LinkChange, LinkKind, Mac, NewLink, VethPeer};
use store::{Entry, Feature, Presence, Record, Result};

use super::Wiring;
use super::config::{Settings, Topology};
use crate::call::{Call, conflict, invalid};
use crate::host_local;
use crate::ipam::{self, Ipam};
use crate::system::pod::{Pod, Veth};
use crate::system::{bandwidth, loopback, portmap, ptp, settle};

/// The smallest MTU on which the kernel runs IPv6.
const IPV6_MIN_MTU: u32 = 1280;

pub fn add(call: &Call<'_>, attachment: &Attachment, settings: &Settings) -> Result<AddResult> {
    let ipam = Ipam::find(call)?;
    let pod = Pod::open(call, attachment)?;
    let mut record = call.new_record(attachment)?;
    let mut entry = call.node.store.lock(&record.key())?;
    make_room(call, attachment, &ipam, &pod, &mut entry)?;

    let mac = settings.mac.map_or_else(kernel::random_mac, Ok)?;
    record.host_link = Some(record.key().host_link());
    record.masquerade = settings.masquerade;
    record.non_masquerade.clone_from(&settings.non_masquerade);
    record.checked_mac = settings.checks_mac().then_some(mac);
    let mut job = Job { call, attachment, settings, ipam, pod, mac, entry, record };
    job.run().inspect_err(|_| job.undo().unwrap_or_else(store::warn))
}

/// Clears away an earlier attachment of this very id if it is gone, and refuses to harm one that is not.
fn make_room(call: &Call<'_>, attachment: &Attachment, ipam: &Ipam, pod: &Pod, entry: &mut Entry) -> Result<()> {
    let (node, id) = (&call.node, &attachment.id);
    let duplicate = || {
        let problem = format!("container {} already has {} on network {}", id.container_id, id.ifname, call.network());
        conflict(format!("{problem}, duplicate allocation is not allowed; send DEL for it first"))
    };
    if let Some(earlier) = entry.record() {
        if node.await_any_gone(std::slice::from_ref(earlier))? {
            node.discard(earlier)?;
            if earlier.lease_folder.is_none() && matches!(ipam, Ipam::Program(_)) {
                ipam.release(call, id, "")?;
            }
        } else if earlier.host_link.is_some() || node.presence(earlier)? == Presence::Live {
            return Err(duplicate());
        } else {
            // Another party's plugin wired it, so nothing proves its lease stale. IPAM will have the last word.
            node.dismantle(earlier)?;
        }
        entry.forget();
    }
    if node.rtnl()?.link(&call.key(attachment).host_link())?.is_some() {
        return Err(duplicate());
    }
    if pod.rtnl.link(&id.ifname)?.is_some() {
        let (ifname, netns) = (&id.ifname, &attachment.netns);
        return Err(conflict(format!("interface {ifname} already exists in {netns:?}; choose another CNI_IFNAME")));
    }
    Ok(())
}

/// An ADD in progress. Each step saves to the record what it is about to make, so one undo serves them all.
struct Job<'a> {
    call: &'a Call<'a>,
    attachment: &'a Attachment,
    settings: &'a Settings,
    ipam: Ipam,
    pod: Pod,
    mac: Mac,
    entry: Entry,
    record: Record,
}

impl Job<'_> {
    fn run(&mut self) -> Result<AddResult> {
        let Self { call, attachment, settings, .. } = *self;
        let host = call.node.rtnl()?;

        // Our own IPAM goes first, so that a full range costs no link. Another may need the link, as `dhcp` does.
        let (leased, sibling_gateways) = self.lease()?.unzip();
        if settings.raises_loopback {
            loopback::bring_up(&self.pod)?;
        }
        let bridge = match &settings.topology {
            Topology::Bridge(bridge) => Some((bridge, bridge.ensure(host, settings.mtu)?)),
            Topology::Routed => None,
        };
        let veth = self.create_veth(bridge.as_ref().map(|(_, link)| link.id.index))?;
        if let Some((bridge, _)) = &bridge {
            bridge.configure_port(host, &veth.host)?;
        }
        let mut result = leased.map_or_else(|| self.assign(), Ok)?;
        self.complete(&mut result, &veth)?;
        // The pod's end is still down, and no route leads to it.
        if settings.needs_admission {
            call.node.store.await_admission(&self.record)?;
        }

        let wiring = Wiring { host, pod: &self.pod, veth: &veth, detects_duplicates: settings.detects_duplicates };
        let mut interfaces = vec![call.interface(&veth.host, None), call.interface(&veth.pod, Some(&attachment.netns))];
        match &bridge {
            Some((bridge, link)) => {
                let connected = bridge.connect(&wiring, link, &result, &sibling_gateways.unwrap_or_default())?;
                interfaces.insert(0, call.interface(&connected.bridge, None));
                interfaces.extend(connected.vlan_gateway.map(|link| call.interface(&link, None)));
            }
            None => ptp::connect(&wiring, &result)?,
        }
        let pod_end = interfaces.iter().position(|interface| interface.sandbox.is_some());
        result.ips.iter_mut().for_each(|ip| ip.interface = pod_end);
        result.interfaces = interfaces;

        self.add_services(&mut result, &veth)?;
        if settings.raises_interface() {
            settle::ipv6(&self.pod.rtnl, &veth.pod.id, result.ips.iter().map(|ip| ip.address.addr()))?;
        }
        Ok(result)
    }

    /// Saves the record, with addresses if our own IPAM gives them. Also returns the gateways of all its ranges.
    fn lease(&mut self) -> Result<Option<(AddResult, Vec<ipnet::IpNet>)>> {
        if !matches!(self.ipam, Ipam::BuiltIn) {
            return self.entry.save(&self.record).map(|()| None);
        }
        let settings = host_local::Settings::parse(self.call, &self.attachment.args()?)?;
        let result = host_local::allocate(self.call, &settings, &self.attachment.id, |addresses| {
            self.record.addresses = addresses;
            self.record.lease_folder = Some(settings.folder.clone());
            self.entry.save(&self.record)
        })?;
        let ranges = settings.pools.iter().flat_map(|pool| pool.ranges.ranges());
        Ok(Some((result, ranges.map(|range| range.net(range.gateway)).collect())))
    }

    /// Gets addresses from another program, if the config names one.
    fn assign(&mut self) -> Result<AddResult> {
        let Ipam::Program(program) = &self.ipam else { return Ok(AddResult::default()) };
        let result = ipam::assign(self.call, program, self.attachment)?;
        self.record.addresses = result.ips.iter().map(|ip| ip.address).collect();
        self.entry.save(&self.record).map(|()| result)
    }

    fn create_veth(&self, master: Option<u32>) -> Result<Veth> {
        let (name, namespace) = (self.attachment.id.ifname.as_str(), Some(&self.pod.namespace));
        let host = self.call.node.rtnl()?.create_link(&NewLink {
            name: &self.record.key().host_link(),
            kind: LinkKind::Veth(VethPeer { name, mac: self.mac, namespace }),
            settings: LinkChange { mac: Some(kernel::random_mac()?), mtu: self.settings.mtu, master, ..LinkChange::UP },
        })?;
        Ok(Veth { host, pod: self.pod.rtnl.existing_link(name)? })
    }

    /// Adds what the config asks for to what IPAM gave, and refuses what could not work.
    fn complete(&self, result: &mut AddResult, veth: &Veth) -> Result<()> {
        let needs_gateway = match &self.settings.topology {
            Topology::Bridge(bridge) => bridge.is_gateway,
            Topology::Routed => true,
        };
        for ip in &mut result.ips {
            let (address, family) = (ip.address, IpFamily::of(ip.address.addr()));
            if needs_gateway {
                ip.gateway.get_or_insert(::address::step(address.network(), 1));
            }
            if let Some(gateway) =
                ip.gateway.filter(|it| IpFamily::of(*it) != family || needs_gateway && *it == address.addr())
            {
                return Err(invalid(format!(
                    "ipam: {gateway} cannot be the gateway of {address}; set another gateway"
                )));
            }
            if family == IpFamily::V6 && veth.pod.mtu < IPV6_MIN_MTU {
                return Err(invalid(format!(
                    "mtu: {} is too small for {address}; IPv6 needs {IPV6_MIN_MTU}",
                    veth.pod.mtu
                )));
            }
            let has_default = result.routes.iter().any(|route| route.dst == family.everything() && route.gw.is_some());
            if self.settings.adds_default_routes && !has_default {
                result.routes.push(Route::new(family.everything(), ip.gateway));
            }
        }
        if !self.settings.dns.is_empty() {
            result.dns = self.settings.dns.clone();
        }
        Ok(())
    }

    /// Everything beyond a working interface: limits, and all the pod's rules in one transaction.
    fn add_services(&mut self, result: &mut AddResult, veth: &Veth) -> Result<()> {
        let Self { call, attachment, settings, .. } = *self;
        let ports = settings.ports.clone().map(|ports| portmap::aim(call, ports, result, attachment)).transpose()?;
        self.record.ports.extend(ports);
        self.record.limits = settings.rates.map(|rates| rates.on(&veth.host));
        if self.entry.record() != Some(&self.record) {
            self.entry.save(&self.record)?;
        }
        call.node.add_rules(&self.record, Feature::ALL)?;
        self.record.ports.iter().try_for_each(|ports| portmap::open_localnet(call, ports))?;
        if let Some(rates) = settings.rates {
            result.interfaces.extend(bandwidth::limit(call, attachment, rates, &veth.host)?);
        }
        Ok(())
    }

    /// If this fails the record stays, and the runtime's DEL finishes the work.
    fn undo(&mut self) -> Result<()> {
        self.call.node.discard(&self.record)?;
        if matches!(self.ipam, Ipam::Program(_)) && !self.record.addresses.is_empty() {
            self.ipam.release(self.call, &self.attachment.id, &self.attachment.netns)?;
        }
        self.entry.forget();
        Ok(())
    }
}
