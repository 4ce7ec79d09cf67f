//! Sets of subnets. The kernel keeps each as two elements: its first address, and the one after its last.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;

use super::{Element, Value, set, wire};
use crate::netlink::{Message, Payload};

/// Adds the closing element to a list, if the key is a subnet that has one.
pub(super) fn put_end(list: &mut Message, key: &[Value]) {
    let [Value::Subnet(net)] = key else { return };
    let Some(end) = end_of(*net) else { return };
    list.nest(wire::LIST_ITEM, |item| {
        set::put_tuple(item, wire::ELEMENT_KEY, &[Value::Address(end)]);
        item.be32(wire::ELEMENT_FLAGS, wire::ELEMENT_ENDS_INTERVAL);
    });
}

/// An element's address, and whether it opens an interval. These sort in the order of the intervals.
pub(super) fn parse_bound(item: Payload<'_>) -> Option<(IpAddr, bool)> {
    let flags = item.get(wire::ELEMENT_FLAGS).and_then(Payload::be32).unwrap_or(0);
    Some((item.descend(&[wire::ELEMENT_KEY, wire::DATA_VALUE])?.address()?, flags & wire::ELEMENT_ENDS_INTERVAL == 0))
}

/// Pairs the bounds up. An interval that is no subnet, and so was not made by us, reads as its first address.
pub(super) fn from_bounds(mut bounds: Vec<(IpAddr, bool)>) -> Vec<Element> {
    bounds.sort_unstable();
    let starts = bounds.iter().enumerate().filter(|(_, (_, opens))| *opens);
    let element = |(position, &(start, _)): (usize, &(IpAddr, bool))| {
        let end = bounds.get(position + 1).map(|(end, _)| *end);
        let mut nets =
            std::iter::successors(Some(IpNet::from(start)), IpNet::supernet).take_while(|it| it.addr() == start);
        Element::plain(nets.find(|net| end_of(*net) == end).map_or(Value::Address(start), Value::Subnet))
    };
    starts.map(element).collect()
}

fn end_of(net: IpNet) -> Option<IpAddr> {
    match net.broadcast() {
        IpAddr::V4(last) => last.to_bits().checked_add(1).map(|end| Ipv4Addr::from_bits(end).into()),
        IpAddr::V6(last) => last.to_bits().checked_add(1).map(|end| Ipv6Addr::from_bits(end).into()),
    }
}
