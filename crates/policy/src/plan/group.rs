//! What a set stands for.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;

use super::{Digest, Family, Member, SetId, Shape};
use crate::peer::PodGroup;
use crate::port::PortName;
use crate::tenant::Tenant;
use crate::world::Identity;

#[derive(Debug, Hash)]
pub enum Meaning {
    Pods(PodGroup),
    /// Those of the pods that have a port of this name, each with its number.
    Servers(PodGroup, PortName),
    /// The pods that a tenant admits.
    Friends(Tenant),
    Subnets(Vec<IpNet>),
}

/// One set in each family.
#[derive(Debug)]
pub struct Group {
    digest: Digest,
    meaning: Meaning,
}

impl Group {
    pub fn new(meaning: Meaning) -> Arc<Self> {
        Arc::new(Self { digest: Digest::of(&meaning), meaning })
    }

    pub fn set(&self, family: Family) -> SetId {
        let shape = match self.meaning {
            Meaning::Pods(_) | Meaning::Friends(_) => Shape::Address,
            Meaning::Servers(..) => Shape::Socket,
            Meaning::Subnets(_) => Shape::Subnet,
        };
        SetId { digest: self.digest, family, shape }
    }

    /// What an address is in the group while this pod has it.
    pub fn member(&self, address: IpAddr, holder: &Identity) -> Option<Member> {
        match &self.meaning {
            Meaning::Pods(pods) => pods.contains(holder).then_some(Member::Address(address)),
            Meaning::Servers(pods, name) if pods.contains(holder) => {
                Some(Member::Socket(address, holder.pod.port(name)?))
            }
            Meaning::Friends(tenant) => {
                tenant.admits(&Tenant::of(&holder.namespace)).then_some(Member::Address(address))
            }
            Meaning::Servers(..) | Meaning::Subnets(_) => None,
        }
    }

    pub fn members(&self, family: Family, holders: &HashMap<IpAddr, Identity>) -> Vec<Member> {
        if let Meaning::Subnets(nets) = &self.meaning {
            return nets
                .iter()
                .filter(|net| Family::of(net.addr()) == family)
                .map(|net| Member::Subnet(*net))
                .collect();
        }
        let holders = holders.iter().filter(|(address, _)| Family::of(**address) == family);
        holders.filter_map(|(address, holder)| self.member(*address, holder)).collect()
    }
}
