//! The specification, read as plainly as can be. It shares no code with podwire.

use std::net::IpAddr;

use serde_json::Value;
use testkit::{items, text};

pub struct Connection<'a> {
    pub from: IpAddr,
    pub to: IpAddr,
    pub protocol: &'a str,
    pub port: u16,
}

pub struct Objects<'a>(pub &'a [Value]);

impl Objects<'_> {
    pub fn allow(&self, connection: &Connection, has_tenants: bool) -> bool {
        let (client, server) = (self.pod(connection.from), self.pod(connection.to));
        if let (true, Some(client), Some(server)) = (has_tenants, client, server) {
            let tenants = [client, server].map(|pod| self.tenant(pod));
            if tenants[0] != tenants[1] && !tenants.contains(&"global".into()) {
                return false;
            }
        }
        client.is_none_or(|pod| self.let_pass(pod, ["Egress", "egress", "to"], connection.to, connection))
            && server.is_none_or(|pod| self.let_pass(pod, ["Ingress", "ingress", "from"], connection.from, connection))
    }

    fn pod(&self, address: IpAddr) -> Option<&Value> {
        self.0.iter().find(|it| items(&it["status"]["podIPs"]).iter().any(|it| it["ip"] == address.to_string()))
    }

    fn namespace(&self, pod: &Value) -> &Value {
        self.0
            .iter()
            .find(|it| it["kind"] == "Namespace" && it["metadata"]["name"] == pod["metadata"]["namespace"])
            .unwrap()
    }

    fn tenant(&self, pod: &Value) -> String {
        let metadata = &self.namespace(pod)["metadata"];
        match metadata["labels"]["podwire/tenant"].as_str() {
            Some(label) => label.into(),
            None if metadata["name"] == "default" => "global".into(),
            None => format!("only {}", metadata["name"]),
        }
    }

    fn let_pass(&self, pod: &Value, [kind, rules, peers]: [&str; 3], other: IpAddr, connection: &Connection) -> bool {
        let isolates = |policy: &&Value| {
            let is_listed = match items(&policy["spec"]["policyTypes"]) {
                [] => kind == "Ingress" || !items(&policy["spec"]["egress"]).is_empty(),
                types => types.contains(&kind.into()),
            };
            let is_beside =
                policy["kind"] == "NetworkPolicy" && policy["metadata"]["namespace"] == pod["metadata"]["namespace"];
            is_beside && is_listed && selects(&policy["spec"]["podSelector"], pod)
        };
        let policies: Vec<_> = self.0.iter().filter(isolates).collect();
        let any =
            |list: &Value, holds: &dyn Fn(&Value) -> bool| items(list).is_empty() || items(list).iter().any(holds);
        policies.is_empty()
            || policies.iter().flat_map(|policy| items(&policy["spec"][rules])).any(|rule| {
                any(&rule[peers], &|peer| self.is_peer(peer, pod, other))
                    && any(&rule["ports"], &|port| self.is_port(port, connection))
            })
    }

    fn is_peer(&self, peer: &Value, own: &Value, address: IpAddr) -> bool {
        if let Some(block) = peer.get("ipBlock") {
            return is_in(address, &block["cidr"]) && !items(&block["except"]).iter().any(|it| is_in(address, it));
        }
        self.pod(address).is_some_and(|other| {
            let is_beside = other["metadata"]["namespace"] == own["metadata"]["namespace"];
            peer.get("namespaceSelector").map_or(is_beside, |it| selects(it, self.namespace(other)))
                && selects(&peer["podSelector"], other)
        })
    }

    fn is_port(&self, port: &Value, Connection { to, protocol, port: number, .. }: &Connection) -> bool {
        let has_protocol = |it: &Value| it["protocol"].as_str().unwrap_or("TCP") == *protocol;
        let is_named = |it: &Value| it["name"] == port["port"] && it["containerPort"] == *number && has_protocol(it);
        has_protocol(port)
            && match &port["port"] {
                Value::Null => true,
                Value::String(_) => {
                    self.pod(*to).is_some_and(|pod| items(&pod["spec"]["containers"][0]["ports"]).iter().any(is_named))
                }
                first => {
                    (first.as_u64()..=port["endPort"].as_u64().or(first.as_u64())).contains(&Some((*number).into()))
                }
            }
    }
}

fn selects(selector: &Value, object: &Value) -> bool {
    let labels = &object["metadata"]["labels"];
    selector["matchLabels"].as_object().into_iter().flatten().all(|(key, value)| labels[key] == *value)
        && items(&selector["matchExpressions"]).iter().all(|expression| {
            let value = &labels[text(&expression["key"])];
            match text(&expression["operator"]) {
                "In" => items(&expression["values"]).contains(value),
                "NotIn" => !items(&expression["values"]).contains(value),
                "Exists" => !value.is_null(),
                _ => value.is_null(),
            }
        })
}

fn is_in(address: IpAddr, cidr: &Value) -> bool {
    let bits = |address| match address {
        IpAddr::V4(address) => format!("4{:032b}", address.to_bits()),
        IpAddr::V6(address) => format!("6{:0128b}", address.to_bits()),
    };
    let (first, length) = text(cidr).split_once('/').unwrap();
    bits(address).starts_with(&bits(first.parse().unwrap())[..=length.parse().unwrap()])
}
