//! One pass of repair, for a host with no agent.

use std::path::Path;

use store::Store;

use crate::charge::Charge;
use crate::system::host::{foreign, forward_chain, pods};
use crate::system::saved::Saved;
use crate::{Network, Result};

/// Restores what pods have lost, reclaims those that have vanished, and fills the gaps in what an agent last set up.
/// With the folder of configs, it also clears what another network has left.
///
/// Each thing done goes to `report`. A failure does not stop the rest, and all are returned.
pub fn repair(store: Store, clear_leftovers: Option<&Path>, mut report: impl FnMut(String)) -> Vec<crate::Error> {
    let node = store::Node::new(store);
    let mut failures = Vec::new();
    let mut saved = Saved::read(&node.store).unwrap_or_else(|error| {
        failures.push(error);
        None
    });
    if let Some(conf) = clear_leftovers {
        let ranges = saved.as_ref().and_then(Saved::own).map(|own| own.ranges.clone()).unwrap_or_default();
        let clear = || foreign::clear(node.rtnl()?, node.netfilter()?, conf, &ranges);
        failures.extend(clear().map(|done| done.into_iter().for_each(&mut report)).err());
    }
    // The guards come before the host ports.
    if let Some(saved) = saved.take_if(|saved| saved.advert.is_some()) {
        failures.extend(restore_network(&node.store, saved, &mut report).unwrap_or_else(|error| vec![error]));
    }
    match pods::tend(&node) {
        Ok(tended) => {
            tended.restored.iter().for_each(|record| report(format!("restored the rules or routes of {record}")));
            tended.reclaimed.iter().for_each(|record| report(format!("reclaimed what {record} had left")));
            failures.extend(tended.failures.into_iter().map(Into::into));
        }
        Err(error) => failures.push(error),
    }
    failures
}

fn restore_network(store: &Store, saved: Saved, report: &mut impl FnMut(String)) -> Result<Vec<crate::Error>> {
    // A running agent knows better.
    let Some(_charge) = Charge::take(store)? else { return Ok(Vec::new()) };
    let only_audits = saved.settings.policy_audit;
    let mut network = Network::open(saved.settings)?;
    network.recall(saved.nodes);
    let outcome = network.converge()?;
    if outcome.changes > outcome.refusals.len() {
        report(format!("restored {} of the node's links, routes and rules", outcome.changes - outcome.refusals.len()));
    }
    if !only_audits && saved.isolated.shut_if_open(network.netfilter())? {
        report("the policy rules were lost; isolated pods get no new connections until an agent runs".into());
    }
    if network.site().map_or(Ok(false), |site| forward_chain::open(network.netfilter(), site))? {
        report("let pod traffic through iptables' FORWARD chain".into());
    }
    Ok(outcome.refusals.into_iter().map(Into::into).collect())
}
