//! What pods leave on a host.

use std::net::IpAddr;

use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketType, netlink, recv, send, socket};

use crate::{Host, items};

impl Host {
    /// The parent of the lease folders, unless a configuration says otherwise.
    pub const LEASE_DIR: &str = "/var/lib/cni/networks";
    /// The parent of the folders of attachment records.
    pub const RECORD_DIR: &str = "/var/lib/cni/podwire/attachments";

    /// The addresses leased in a network, sorted as text.
    pub fn leases(&self, network: &str) -> Vec<String> {
        let mut names = self.list(&format!("{}/{network}", Self::LEASE_DIR));
        names.retain(|name| name.parse::<IpAddr>().is_ok());
        names
    }

    /// One line for each link, lease, record, file and nftables element that is there for some pod's sake.
    ///
    /// Bridges, tables, chains, locks and cursors are shared and outlive the pods, so they are not listed.
    pub fn traces(&self) -> Vec<String> {
        let is_shared = |link: &String| {
            self.own_links.contains(link) || self.path(format!("/sys/class/net/{link}/bridge")).exists()
        };
        let links = self.link_names().into_iter().filter(|link| !is_shared(link));
        let mut traces: Vec<_> = links.map(|link| format!("link {link}")).collect();

        for (kind, parent) in [("lease", Self::LEASE_DIR), ("record", Self::RECORD_DIR)] {
            for network in self.list(parent) {
                let mut names = self.list(&format!("{parent}/{network}"));
                names.retain(|name| name != "lock" && !name.starts_with("last_reserved_ip."));
                traces.extend(names.iter().map(|name| format!("{kind} {network}/{name}")));
            }
        }

        for folder in ["/var/lib/cni/flannel", "/run/cni/tuning", "/var/lib/cni/podwire/dhcp"] {
            traces.extend(self.list(folder).iter().map(|name| format!("file {folder}/{name}")));
        }

        let ruleset = self.json("nft -j list ruleset");
        for set in items(&ruleset["nftables"]).iter().filter_map(|object| object.get("set").or(object.get("map"))) {
            traces.extend(items(&set["elem"]).iter().map(|element| format!("element of {} {element}", set["name"])));
        }
        traces.sort();
        traces
    }

    /// Panics if the host has any [`traces`](Self::traces).
    #[track_caller]
    pub fn assert_clean(&self) {
        let traces = self.traces();
        assert!(traces.is_empty(), "left behind: {traces:#?}");
    }

    /// The nftables generation, which each committed transaction advances by one. `nft` has no way to print it.
    pub fn nftables_generation(&self) -> u32 {
        const NFTABLES_GETGEN: u16 = 10 << 8 | 16;
        const REQUEST: u16 = 1;

        let request = [&20u32.to_ne_bytes()[..], &NFTABLES_GETGEN.to_ne_bytes(), &REQUEST.to_ne_bytes(), &[0; 12]];
        let mut reply = [0; 256];
        self.enter(|| {
            let socket = socket(AddressFamily::NETLINK, SocketType::RAW, Some(netlink::NETFILTER))?;
            send(&socket, &request.concat(), SendFlags::empty())?;
            recv(&socket, &mut reply, RecvFlags::empty())
        })
        .expect("the kernel has nftables");
        // The id is the first attribute, after 20 bytes of message headers and 4 of its own.
        u32::from_be_bytes([reply[24], reply[25], reply[26], reply[27]])
    }
}
