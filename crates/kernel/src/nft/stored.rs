//! One of our tables as the kernel holds it, with all that decides a packet's fate.

use std::collections::BTreeMap;

use super::{Chain, ChainKind, Family, Hook, HookPoint, Rule, StoredRule, Table, expression, wire};
use crate::error::{Attempt, Result};
use crate::netfilter::{HEADER_BYTES, Netfilter};
use crate::netlink::{Message, Payload};

/// A table's flags, chains and rules.
#[derive(Debug, Default)]
pub struct StoredTable {
    /// Whether it is cut off from all packets.
    pub is_dormant: bool,
    /// Whether it was made to be owned. Its owner may have gone.
    pub persists: bool,
    /// Its chains, by name.
    pub chains: BTreeMap<String, StoredChain>,
}

/// A chain in the kernel.
#[derive(Debug, Default)]
pub struct StoredChain {
    pub(super) hook: Option<Hook>,
    /// It has a policy, type or hook that no [`Chain`] can describe.
    pub(super) is_foreign: bool,
    /// Its rules, in order.
    pub rules: Vec<StoredRule>,
}

impl StoredTable {
    /// Whether any packet meets a rule of it.
    pub fn is_active(&self) -> bool {
        !self.is_dormant && self.chains.values().any(|chain| chain.hook.is_some() && !chain.rules.is_empty())
    }
}

impl StoredChain {
    /// Whether packets enter and leave it as they would the wanted one. Only a new chain can mend that.
    pub fn is_placed_as(&self, wanted: &Chain) -> bool {
        self.hook == wanted.hook && !self.is_foreign
    }

    /// Whether its rules were made from the wanted ones. That survives a save and a restore by `nft`.
    pub fn has_comments_of(&self, wanted: &Chain) -> bool {
        self.rules.iter().map(|rule| rule.comment.clone()).eq(wanted.rules.iter().map(|rule| Some(rule.comment())))
    }

    /// Whether, besides, nobody has edited them since.
    pub(super) fn has_rules_of(&self, wanted: &Chain, family: Family) -> bool {
        self.has_comments_of(wanted) && self.rules.iter().zip(&wanted.rules).all(|(it, rule)| it.does(rule, family))
    }

    /// The name of its table, its own name, and the chain.
    pub(crate) fn parse(message: Payload<'_>) -> Option<(String, String, Self)> {
        let attributes = message.after(HEADER_BYTES);
        let mut chain = Self::default();
        if let Some(place) = attributes.get(wire::CHAIN_HOOK) {
            let policy = attributes.get(wire::CHAIN_POLICY)?.be32()?.cast_signed();
            chain.hook = parse_hook(&attributes.get(wire::CHAIN_TYPE)?.text(), place);
            chain.is_foreign = chain.hook.is_none() || policy != libc::NF_ACCEPT;
        }
        Some((attributes.get(1)?.text(), attributes.get(wire::CHAIN_NAME)?.text(), chain))
    }
}

fn parse_hook(kind: &str, place: Payload<'_>) -> Option<Hook> {
    Some(Hook {
        kind: [ChainKind::Filter, ChainKind::Nat].into_iter().find(|it| it.name() == kind)?,
        point: *HookPoint::ALL.get(place.get(wire::HOOK_NUMBER)?.be32()? as usize)?,
        priority: place.get(wire::HOOK_PRIORITY)?.be32()?.cast_signed(),
    })
}

impl StoredRule {
    /// The kernel lists each expression with the attributes that it was given, and with defaults for the others.
    fn does(&self, rule: &Rule, family: Family) -> bool {
        let mut compiled = Message::new(0, 0, &[]);
        expression::compile(rule, family, &mut compiled);
        let [stored, wanted] = [Payload(&self.expressions), compiled.payload()].map(Payload::attributes);
        let (stored, wanted): (Vec<_>, Vec<_>) = (stored.collect(), wanted.collect());
        stored.len() == wanted.len() && stored.iter().zip(wanted).all(|((_, it), (_, wanted))| it.includes(wanted))
    }
}

impl Netfilter {
    /// A number that tells a table from any earlier one of its name. `None` if there is no such table.
    pub fn table_handle(&self, table: Table) -> Result<Option<u64>> {
        let handle = |message: Payload<'_>| message.after(HEADER_BYTES).get(wire::TABLE_HANDLE)?.array_at(0);
        let found = self.0.get(table.request(wire::GET_TABLE, 0), handle).or_missing();
        Ok(found.doing(|| format!("read nftables table {table}"))?.map(u64::from_be_bytes))
    }

    /// `None` if there is no such table.
    pub fn table(&self, table: Table) -> Result<Option<StoredTable>> {
        let action = || format!("read nftables table {table}");
        let flags = |message: Payload<'_>| message.after(HEADER_BYTES).get(wire::TABLE_FLAGS)?.be32();
        let Some(flags) = self.0.get(table.request(wire::GET_TABLE, 0), flags).or_missing().doing(action)? else {
            return Ok(None);
        };
        let [is_dormant, persists] = [wire::TABLE_IS_DORMANT, wire::TABLE_PERSISTS].map(|flag| flags & flag != 0);
        let mut stored = StoredTable { is_dormant, persists, chains: BTreeMap::new() };
        // The kernel lists the chains of all the family's tables.
        for (owner, name, chain) in self.0.dump(table.request(wire::GET_CHAIN, 0), StoredChain::parse).doing(action)? {
            if owner == table.name {
                stored.chains.insert(name, chain);
            }
        }
        for rule in self.rules(table, None)? {
            stored.chains.entry(rule.chain.clone()).or_default().rules.push(rule);
        }
        Ok(Some(stored))
    }
}
