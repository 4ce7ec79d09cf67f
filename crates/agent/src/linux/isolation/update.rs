//! Changes to the policy table, in an order that the kernel accepts.

use std::collections::{BTreeMap, HashSet};

use kernel::Netfilter;
use kernel::nft::{Chain, Element, Set, Transaction};

use super::ruleset::TABLE;

/// Elements, by the name of their set.
pub type Elements = BTreeMap<String, Vec<Element>>;

#[derive(Debug, Default)]
pub struct Update {
    /// Whether it starts by deleting the table.
    pub clears: bool,
    pub new_sets: Vec<Set>,
    /// New ones, and those whose rules are to be replaced.
    pub chains: Vec<Chain>,
    pub removed: Elements,
    pub added: Elements,
    pub old_chains: Vec<String>,
    pub old_sets: Vec<String>,
}

impl Update {
    /// Has a set go from one list of elements to another.
    pub fn change(&mut self, set: &str, present: &[Element], wanted: &[Element]) {
        for (these, others, outcome) in [(present, wanted, &mut self.removed), (wanted, present, &mut self.added)] {
            let mut seen: HashSet<_> = others.iter().map(|it| (&it.key, &it.mapped)).collect();
            let missing = these.iter().filter(|it| seen.insert((&it.key, &it.mapped)));
            outcome.entry(set.into()).or_default().extend(missing.cloned());
        }
    }

    /// Applies it as one transaction, and returns whether there was anything in it.
    pub fn commit(&self, netfilter: &Netfilter) -> kernel::Result<bool> {
        let mut transaction = Transaction::default();
        if self.clears {
            transaction.delete_table(TABLE);
        }
        if !self.new_sets.is_empty() || !self.chains.is_empty() {
            transaction.declare(TABLE, &self.new_sets, &self.chains);
        }
        self.removed.iter().for_each(|(set, elements)| transaction.delete_elements(TABLE, set, elements));
        self.added.iter().for_each(|(set, elements)| transaction.create_elements(TABLE, set, elements));
        self.old_chains.iter().for_each(|chain| transaction.delete_chain(TABLE, chain));
        self.old_sets.iter().for_each(|set| transaction.delete_set(TABLE, set));
        netfilter.commit(&transaction).map(|()| !transaction.is_empty())
    }
}
