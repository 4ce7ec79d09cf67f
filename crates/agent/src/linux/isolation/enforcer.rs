//! Bringing the kernel in line with the plan, in one step as far as any packet can tell.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;

use kernel::Netfilter;
use kernel::nft::{Chain, Set, StoredRule};
use policy::plan::{Changes, Compiler, Member, SetId};
use policy::{Direction, Isolation};
use serde::{Deserialize, Serialize};

use super::ruleset::{self, HAIRPINS, TABLE};
use super::update::{Elements, Update};

/// A new set has no effect until a rule uses it, so large ones are filled ahead, this many elements at a time.
const ELEMENTS_AT_ONCE: usize = 8192;

/// A node's policy, from the objects to the kernel. A node with no isolated pod has no table, and pays nothing.
#[derive(Debug)]
pub struct Enforcer {
    /// Tell it of objects and attachments, and then call [`Enforcer::converge`].
    pub compiler: Compiler,
    only_audits: bool,
    /// `None` while the kernel must be read, and not trusted.
    applied: Option<Contents>,
}

/// A table, less the members of the plan's sets.
#[derive(Debug, Default)]
struct Contents {
    chains: BTreeSet<String>,
    sets: BTreeSet<String>,
    bindings: Elements,
}

/// The links that have a profile. It is part of the saved state.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Isolated {
    pub egress: Vec<String>,
    pub ingress: Vec<String>,
}

impl Enforcer {
    /// With `only_audits`, what would be dropped is counted and noted, and passes.
    pub fn new(isolation: Isolation, only_audits: bool) -> Self {
        Self { compiler: Compiler::new(isolation), only_audits, applied: None }
    }

    /// Has the next pass read the kernel.
    pub fn doubt(&mut self) {
        self.applied = None;
    }

    /// Returns whether it changed anything. After a failure the kernel enforces what it did before.
    pub fn converge(&mut self, netfilter: &Netfilter) -> kernel::Result<bool> {
        if self.applied.is_some() && !self.compiler.is_stale() {
            return Ok(false);
        }
        let (changes, wanted) = (self.compiler.compile(), self.wanted());
        let outcome = match self.applied.take() {
            _ if wanted.bindings.is_empty() => {
                Update { clears: netfilter.has_table(TABLE)?, ..Update::default() }.commit(netfilter)
            }
            Some(applied) => self.apply(netfilter, &applied, &wanted, of_members(changes)),
            // If someone has bent the table beyond repair, replacing it whole still works, and is as atomic.
            None => self.repair(netfilter, &wanted).or_else(|_| {
                self.apply(netfilter, &Contents::default(), &wanted, Update { clears: true, ..Update::default() })
            }),
        };
        self.applied = outcome.is_ok().then_some(wanted);
        outcome
    }

    pub(crate) fn isolated(&self) -> Isolated {
        let [egress, ingress] = Direction::BOTH.map(|direction| {
            let profiles = self.compiler.profiles().filter(|(_, profile)| profile.direction == direction);
            profiles.map(|(link, _)| link.to_owned()).collect()
        });
        Isolated { egress, ingress }
    }

    fn wanted(&self) -> Contents {
        let mut wanted = Contents::default();
        for (link, profile) in self.compiler.profiles() {
            let chain = ruleset::chain_name(profile);
            wanted.bind(link, profile.direction, &chain);
            wanted.chains.insert(chain);
        }
        if !wanted.chains.is_empty() {
            wanted.chains.extend(ruleset::fixed_chains(self.only_audits).into_iter().map(|chain| chain.name));
            wanted.sets.extend(ruleset::fixed_sets().into_iter().map(|set| set.name));
            wanted.sets.extend(self.compiler.sets().map(ruleset::set_name));
        }
        wanted
    }

    /// The wanted chains whose names `picks` accepts.
    fn chains(&self, mut picks: impl FnMut(&str) -> bool) -> Vec<Chain> {
        let profiles: BTreeMap<_, _> = self.compiler.profiles().map(|(_, it)| (ruleset::chain_name(it), it)).collect();
        let mut chains = ruleset::fixed_chains(self.only_audits);
        chains.retain(|chain| picks(&chain.name));
        chains.extend(profiles.into_iter().filter(|(name, _)| picks(name)).map(|(_, profile)| ruleset::chain(profile)));
        chains
    }

    fn repair(&self, netfilter: &Netfilter, wanted: &Contents) -> kernel::Result<bool> {
        let mut rules = BTreeMap::<String, Vec<StoredRule>>::new();
        netfilter
            .rules(TABLE, None)?
            .into_iter()
            .for_each(|rule| rules.entry(rule.chain.clone()).or_default().push(rule));
        let sets: BTreeMap<String, Set> =
            netfilter.sets(TABLE)?.into_iter().map(|set| (set.name.clone(), set)).collect();
        let mut present = Contents {
            chains: rules.keys().cloned().collect(),
            sets: sets.keys().cloned().collect(),
            ..Contents::default()
        };
        for chain in self.chains(|name| rules.contains_key(name)) {
            if !chain.is_intact(&rules[&chain.name]) {
                present.chains.remove(&chain.name);
            }
        }
        for set in binding_sets().filter_map(|name| sets.get(&name)) {
            present.bindings.insert(set.name.clone(), netfilter.elements(TABLE, set)?);
        }
        let mut update = Update::default();
        for (id, set) in self.compiler.sets().filter_map(|id| Some((id, sets.get(&ruleset::set_name(id))?))) {
            update.change(&set.name, &netfilter.elements(TABLE, set)?, &elements(self.compiler.members(id)));
        }
        self.apply(netfilter, &present, wanted, update)
    }

    fn apply(
        &self,
        netfilter: &Netfilter,
        present: &Contents,
        wanted: &Contents,
        mut update: Update,
    ) -> kernel::Result<bool> {
        let mut ahead = Update::default();
        for id in self.compiler.sets().filter(|id| !present.sets.contains(&ruleset::set_name(*id))) {
            ahead.new_sets.push(ruleset::set(id));
            ahead.added.insert(ruleset::set_name(id), elements(self.compiler.members(id)));
            if !update.clears && ahead.added.values().map(Vec::len).sum::<usize>() > ELEMENTS_AT_ONCE {
                mem::take(&mut ahead).commit(netfilter)?;
            }
        }
        update.added.append(&mut ahead.added);
        update.new_sets = ruleset::fixed_sets()
            .into_iter()
            .filter(|set| !present.sets.contains(&set.name))
            .chain(ahead.new_sets)
            .collect();
        if !wanted.chains.is_subset(&present.chains) {
            update.chains = self.chains(|name| !present.chains.contains(name));
        }
        for set in binding_sets() {
            let [present, wanted] = [present, wanted].map(|it| it.bindings.get(&set).map_or(&[][..], Vec::as_slice));
            update.change(&set, present, wanted);
        }
        update.old_chains = present.chains.difference(&wanted.chains).cloned().collect();
        update.old_sets = present.sets.difference(&wanted.sets).cloned().collect();
        update.commit(netfilter)
    }
}

impl Contents {
    fn bind(&mut self, link: &str, direction: Direction, chain: &str) {
        for (set, element) in ruleset::bindings(link, direction, chain.into()) {
            self.bindings.entry(set).or_default().push(element);
        }
    }
}

impl Isolated {
    /// For a table that is lost while no policies can be read: denies these pods every new connection, and returns
    /// whether it did.
    pub fn shut_if_open(&self, netfilter: &Netfilter) -> kernel::Result<bool> {
        if *self == Self::default() || !netfilter.rules(TABLE, Some("forward"))?.is_empty() {
            return Ok(false);
        }
        let mut wanted = Contents::default();
        for (direction, links) in Direction::BOTH.into_iter().zip([&self.egress, &self.ingress]) {
            links.iter().for_each(|link| wanted.bind(link, direction, &ruleset::denied(direction)));
        }
        let mut update = Update {
            clears: true,
            new_sets: ruleset::fixed_sets(),
            chains: ruleset::fixed_chains(false),
            ..Update::default()
        };
        wanted.bindings.iter().for_each(|(set, elements)| update.change(set, &[], elements));
        update.commit(netfilter)
    }
}

fn binding_sets() -> impl Iterator<Item = String> {
    Direction::BOTH.into_iter().map(|direction| ruleset::dispatch(direction).name).chain([HAIRPINS.into()])
}

fn elements(members: Vec<Member>) -> Vec<kernel::nft::Element> {
    members.into_iter().map(ruleset::element).collect()
}

fn of_members(changes: BTreeMap<SetId, Changes>) -> Update {
    let mut update = Update::default();
    for (id, Changes { removed, added }) in changes {
        update.change(&ruleset::set_name(id), &elements(removed), &elements(added));
    }
    update
}
