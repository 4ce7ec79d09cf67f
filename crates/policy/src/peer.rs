//! One entry of a rule's `from` or `to`.

use std::net::IpAddr;

use ipnet::IpNet;
use serde::Deserialize;

use crate::Namespace;
use crate::labels::Selector;
use crate::world::Identity;

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "Document")]
pub enum Peer {
    /// With no selector of namespaces, those in the policy's own.
    Pods {
        namespaces: Option<Selector>,
        pods: Selector,
    },
    Block(Block),
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Document {
    pod_selector: Option<Selector>,
    namespace_selector: Option<Selector>,
    ip_block: Option<Block>,
}

impl TryFrom<Document> for Peer {
    type Error = &'static str;

    fn try_from(Document { pod_selector, namespace_selector, ip_block }: Document) -> Result<Self, Self::Error> {
        match (ip_block, namespace_selector, pod_selector) {
            (Some(block), None, None) => Ok(Self::Block(block)),
            (Some(_), ..) => Err("a peer with an ipBlock can have no selector; make them two peers"),
            (None, None, None) => Err("a peer needs a podSelector, a namespaceSelector or an ipBlock"),
            (None, namespaces, pods) => Ok(Self::Pods { namespaces, pods: pods.unwrap_or_default() }),
        }
    }
}

/// The pods that a peer stands for, whichever policy it is in.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct PodGroup {
    pub scope: Scope,
    pub pods: Selector,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Scope {
    One(Box<str>),
    Selected(Selector),
}

impl PodGroup {
    pub fn new(policy_namespace: &str, namespaces: Option<&Selector>, pods: &Selector) -> Self {
        let scope = namespaces.cloned().map_or_else(|| Scope::One(policy_namespace.into()), Scope::Selected);
        Self { scope, pods: pods.clone() }
    }

    pub fn everyone() -> Self {
        Self { scope: Scope::Selected(Selector::default()), pods: Selector::default() }
    }

    pub fn contains(&self, Identity { pod, namespace }: &Identity) -> bool {
        self.scope.contains(namespace) && self.pods.selects(&pod.meta.labels)
    }
}

impl Scope {
    pub fn contains(&self, namespace: &Namespace) -> bool {
        match self {
            Self::One(name) => *name == namespace.meta.name,
            Self::Selected(selector) => selector.selects(&namespace.meta.labels),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
pub struct Block {
    pub cidr: Cidr,
    except: Option<Vec<Cidr>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct Cidr(pub IpNet);

impl TryFrom<String> for Cidr {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        // The API server has accepted `010.0.0.0/8` and `::ffff:10.0.0.0/104`, on whose meaning programs disagree.
        let address = text.split('/').next().and_then(|address| address.parse::<IpAddr>().ok());
        let net = text.parse::<IpNet>().ok().filter(|_| address.is_some_and(|it| it == it.to_canonical()));
        net.map(|net| Self(net.trunc())).ok_or_else(|| format!("{text:.60?} is not a plain CIDR, like 10.0.0.0/8"))
    }
}

impl Block {
    pub fn exception_for(&self, address: IpAddr) -> Option<IpNet> {
        self.except.iter().flatten().map(|except| except.0).find(|except| except.contains(&address))
    }

    /// Its addresses, as subnets that do not overlap.
    pub fn subnets(&self) -> Vec<IpNet> {
        let mut subnets = Vec::new();
        subtract(self.cidr.0, &Vec::from_iter(self.except.iter().flatten().map(|except| except.0)), &mut subnets);
        subnets
    }
}

fn subtract(net: IpNet, holes: &[IpNet], rest: &mut Vec<IpNet>) {
    if holes.iter().any(|hole| hole.contains(&net)) {
        return;
    }
    match &Vec::from_iter(holes.iter().copied().filter(|hole| net.contains(hole)))[..] {
        [] => rest.push(net),
        inside => net.subnets(net.prefix_len() + 1).into_iter().flatten().for_each(|half| subtract(half, inside, rest)),
    }
}
