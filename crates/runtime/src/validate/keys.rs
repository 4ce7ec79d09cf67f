//! The keys that configs can have. Third parties' plugins have keys that we cannot know.

use serde_json::Value;

pub const LIST: &str = "cniVersion cniVersions name plugins disableCheck disableGC loadOnlyInlinedPlugins";
const EVERY_PLUGIN: &str = "cniVersion cniVersions name type capabilities ipam dns args runtimeConfig";
const VETH: &str = "mtu ipMasq ipMasqBackend nonMasqueradeCIDRs admission";
const BRIDGE: &str = "bridge isGateway isDefaultGateway forceAddress hairpinMode promiscMode vlan vlanTrunk \
    preserveDefaultVlan macspoofchk enabledad disableContainerInterface portIsolation";
const PORTMAP: &str = "snat masqAll markMasqBit externalSetMarkChain conditionsV4 conditionsV6 backend";
const BANDWIDTH: &str = "ingressRate ingressBurst egressRate egressBurst";
const PARENT: &str = "master mtu linkInContainer";
const RANGE: &str = "subnet rangeStart rangeEnd gateway";
pub const CAPABILITIES: &str = "portMappings bandwidth ipRanges ips mac dns infinibandGUID deviceID aliases cgroupPath \
    io.kubernetes.cri.pod-annotations";

/// Lists of keys, each separated by spaces.
pub type Keys = &'static [&'static str];

pub fn of_plugin(kind: &str) -> Option<Keys> {
    Some(match kind {
        "loopback" => &[EVERY_PLUGIN],
        "bridge" => &[EVERY_PLUGIN, VETH, BRIDGE],
        "ptp" => &[EVERY_PLUGIN, VETH],
        "portmap" => &[EVERY_PLUGIN, PORTMAP],
        "bandwidth" => &[EVERY_PLUGIN, BANDWIDTH],
        "podwire" => &[EVERY_PLUGIN, VETH, BRIDGE, PORTMAP, BANDWIDTH],
        "firewall" => &[EVERY_PLUGIN, "backend iptablesAdminChainName firewalldZone ingressPolicy"],
        "tuning" => &[EVERY_PLUGIN, "sysctl mac mtu txQLen promisc allmulti dataDir"],
        "dummy" => &[EVERY_PLUGIN],
        "flannel" => &[EVERY_PLUGIN, "subnetFile dataDir delegate"],
        "host-device" => &[EVERY_PLUGIN, "device hwaddr kernelpath pciBusID"],
        "ipvlan" => &[EVERY_PLUGIN, PARENT, "mode"],
        "macvlan" => &[EVERY_PLUGIN, PARENT, "mode mac bcqueuelen"],
        "sbr" => &[EVERY_PLUGIN, "table gateways addSourceHints"],
        "tap" => &[EVERY_PLUGIN, "multiQueue mtu mac owner group selinuxContext bridge"],
        "vlan" => &[EVERY_PLUGIN, PARENT, "vlanId"],
        "vrf" => &[EVERY_PLUGIN, "vrfname table"],
        _ => return None,
    })
}

/// The keys of the objects under `key`, in lists or not. `parent` is the object that has it.
pub fn under(key: &str, parent: &Value) -> Option<Keys> {
    let ipam = || cni::json::member(cni::json::member(parent, "ipam")?, "type")?.as_str();
    Some(match key {
        "ipam" if matches!(ipam(), Some("host-local" | "podwire")) => {
            &["type name ranges routes resolvConf dataDir", RANGE]
        }
        "ipam" if ipam() == Some("static") => &["type addresses routes dns"],
        "ipam" if ipam() == Some("dhcp") => &["type daemonSocketPath provide request priority"],
        "addresses" => &["address gateway"],
        "provide" => &["option value fromArg"],
        "request" => &["option skipDefault"],
        "ranges" => &[RANGE],
        "routes" => &["dst gw priority table scope mtu advmss"],
        "dns" => &["nameservers domain search options"],
        "vlanTrunk" => &["id minID maxID"],
        "capabilities" => &[CAPABILITIES],
        _ => return None,
    })
}
