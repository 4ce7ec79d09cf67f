//! Masquerade: a pod's address selects the chain of its subnet, which spares that subnet and multicast.

use ipnet::IpNet;
use kernel::IpFamily;
use kernel::nft::Statement::{Masquerade, Unless, VerdictByMap};
use kernel::nft::{Chain, ChainKind, Field, HookPoint, Mapped, Rule, Set, SetKind, Test, Type, Value, Verdict};

use super::{INET, Part, SOURCE_NAT, element, hooked};
use crate::{Key, Record};

pub(super) fn plan(record: &Record, owner: &Key) -> Option<Part> {
    if !record.masquerade || record.addresses.is_empty() {
        return None;
    }
    let mut part = Part { table: INET, chains: Vec::new(), sets: Vec::new() };
    let mut dispatch = Vec::new();
    for family in IpFamily::ALL {
        let name = family.pick("masq4", "masq6");
        let mut pods = Vec::new();
        for net in record.addresses.iter().filter(|net| IpFamily::of(net.addr()) == family) {
            let chain = subnet_chain(net.trunc());
            pods.push(element(owner, [Value::Address(net.addr())], Mapped::Verdict(Verdict::Jump(chain.name.clone()))));
            part.chains.push(chain);
        }
        part.sets.push((Set { name: name.into(), key: vec![Type::Address(family)], kind: SetKind::VerdictMap }, pods));
        dispatch.push(Rule::new("pods with ipMasq", [VerdictByMap(vec![Field::Source(family)], name.into())]));
    }
    part.chains.push(hooked("masq_pods", ChainKind::Nat, HookPoint::Postrouting, SOURCE_NAT, dispatch));
    Some(part)
}

fn subnet_chain(subnet: IpNet) -> Chain {
    let multicast = IpFamily::of(subnet.addr()).multicast();
    let statements = [Unless(Test::DestinationIn(subnet)), Unless(Test::DestinationIn(multicast)), Masquerade];
    Chain {
        // `nft` could not read a saved ruleset back if a name had a colon.
        name: format!("masq_{}_{}", subnet.addr(), subnet.prefix_len()).replace(':', "-"),
        hook: None,
        rules: vec![Rule::new("leaving the subnet", statements)],
    }
}
