//! Letting pod traffic through a FORWARD chain whose policy is DROP, as Docker and ufw leave it.
//!
//! An accept in our own table does not override a drop in another, so the rules must go in that very chain. They come
//! last, and so overrule only the policy.

use kernel::nft::Statement::{self, If, IfIptablesSeesDnat};
use kernel::nft::{Family, Field, Rule, StoredRule, Table, Test, Transaction, Value, Verdict};
use kernel::xtables::LegacyTable;
use kernel::{IpFamily, Netfilter};
use store::HOST_LINK_PREFIX;

use crate::system::network::Site;
use crate::{Result, TUNNEL};

pub const TABLE_NAME: &str = "filter";
const CHAIN: &str = "FORWARD";
/// How the comments of our rules start.
const MARK: &str = "podwire:";

/// One kind of traffic, in both spellings.
struct Opening {
    rule: Rule,
    flags: String,
}

fn openings(site: &Site) -> Vec<Opening> {
    let opening = |purpose, flags, tests: &[Statement]| {
        let statements = tests.iter().cloned().chain([Statement::Verdict(Verdict::Accept)]);
        Opening { rule: Rule::new(purpose, statements), flags }
    };
    let link = |field, name: &str| If(Test::Equals(field, Value::LinkName(name.into())));
    let (pods, uplink) = (HOST_LINK_PREFIX, site.uplink.name.as_str());
    let mut openings = vec![
        opening("podwire: from pods", format!("-i {pods}+"), &[If(Test::InputLinkPrefix(pods.into()))]),
        opening("podwire: to pods", format!("-o {pods}+"), &[If(Test::OutputLinkPrefix(pods.into()))]),
        opening(
            "podwire: Services on other nodes",
            format!("-i {0} -o {0} -m conntrack --ctstate DNAT", shell_word(uplink)),
            &[link(Field::InputLink, uplink), link(Field::OutputLink, uplink), IfIptablesSeesDnat],
        ),
    ];
    if site.advert.backend.has_tunnel() {
        openings.push(opening("podwire: from the tunnel", format!("-i {TUNNEL}"), &[link(Field::InputLink, TUNNEL)]));
        openings.push(opening("podwire: to the tunnel", format!("-o {TUNNEL}"), &[link(Field::OutputLink, TUNNEL)]));
    }
    openings
}

/// Opens the chains of `iptables-nft` that need it, and returns whether any did.
pub fn open(netfilter: &Netfilter, site: &Site) -> Result<bool> {
    let (openings, mut is_changed) = (openings(site), false);
    for table in families(site).map(table) {
        if !netfilter.drops_by_default(table, CHAIN)? {
            continue;
        }
        let present = ours(netfilter, table)?;
        if present.iter().map(|it| it.comment.clone()).eq(openings.iter().map(|it| Some(it.rule.comment()))) {
            continue;
        }
        let mut transaction = Transaction::default();
        present.iter().for_each(|rule| transaction.delete_rule(table, CHAIN, rule.handle));
        openings.iter().for_each(|opening| transaction.append_rule(table, CHAIN, &opening.rule));
        netfilter.commit(&transaction)?;
        is_changed = true;
    }
    Ok(is_changed)
}

/// Removes our rules, and returns whether there were any.
pub fn close(netfilter: &Netfilter) -> Result<bool> {
    let mut transaction = Transaction::default();
    for table in IpFamily::ALL.map(table) {
        ours(netfilter, table)?.iter().for_each(|rule| transaction.delete_rule(table, CHAIN, rule.handle));
    }
    netfilter.commit(&transaction)?;
    Ok(!transaction.is_empty())
}

/// Says what to type, if legacy iptables drops pod traffic. Its tables can only be replaced whole, under its lock.
pub fn legacy_obstacle(site: &Site) -> Result<Option<String>> {
    let mut commands = Vec::new();
    for family in families(site) {
        if LegacyTable::read(family, TABLE_NAME)?
            .is_some_and(|it| it.drops_forwarded() && !it.mentions(HOST_LINK_PREFIX))
        {
            let program = family.pick("iptables-legacy", "ip6tables-legacy");
            commands.extend(openings(site).iter().map(|it| format!("{program} -A {CHAIN} {} -j ACCEPT", it.flags)));
        }
    }
    let problem = "the FORWARD policy of legacy iptables is DROP, which stops pod traffic";
    Ok((!commands.is_empty()).then(|| format!("{problem}; run on the node: {}", commands.join("; "))))
}

fn ours(netfilter: &Netfilter, table: Table) -> Result<Vec<StoredRule>> {
    let mut rules = netfilter.rules(table, Some(CHAIN))?;
    rules.retain(|rule| rule.comment.as_ref().is_some_and(|comment| comment.starts_with(MARK)));
    Ok(rules)
}

fn families(site: &Site) -> impl Iterator<Item = IpFamily> {
    site.ranges.iter().map(|range| IpFamily::of(range.addr()))
}

fn table(family: IpFamily) -> Table {
    Table { family: Family::Ip(family), name: TABLE_NAME }
}

fn shell_word(text: &str) -> String {
    let is_plain = text.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c));
    if is_plain { text.to_owned() } else { format!("'{}'", text.replace('\'', r"'\''")) }
}
