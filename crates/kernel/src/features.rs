//! What this kernel can do, found out by asking it. Nothing is changed, though modules may be loaded.

use crate::nft::Statement::{self, If, IfDestinationTranslated, Masquerade, Untrack};
use crate::nft::{Chain, ChainKind, Family, Hook, HookPoint, Rule, Table, Test, Transaction};
use crate::{Netfilter, Result, Rtnl};

const TRIAL: Table = Table { family: Family::Inet, name: "podwire-trial" };
const NFTABLES: &str = "nftables (CONFIG_NF_TABLES, CONFIG_NF_TABLES_INET)";

/// A driver of links, with the kernel's option for it.
pub fn describe_driver(driver: &str) -> String {
    let option = match driver {
        "vlan" => "VLAN_8021Q".into(),
        "vrf" => "NET_VRF".into(),
        driver => driver.to_uppercase(),
    };
    format!("{driver} links (CONFIG_{option})")
}

/// Describes each of the drivers that the kernel lacks.
pub fn missing_drivers<'a>(drivers: impl IntoIterator<Item = &'a str>) -> Result<Vec<String>> {
    let rtnl = Rtnl::open()?;
    let lack = |driver| rtnl.has_driver(driver).map(|has| (!has).then(|| describe_driver(driver))).transpose();
    drivers.into_iter().filter_map(lack).collect()
}

/// Describes what podwire's rules need, and the kernel lacks.
pub fn missing_from_nftables() -> Result<Vec<String>> {
    let netfilter = match Netfilter::open() {
        Err(error) if error.is_unsupported() => return Ok(vec![NFTABLES.into()]),
        opened => opened?,
    };
    let chain = |kind, point, statements: &[Statement]| Chain {
        name: "trial".into(),
        hook: Some(Hook { kind, point, priority: 0 }),
        rules: vec![Rule::new("trial", statements.iter().cloned())],
    };
    let filter = |statements| chain(ChainKind::Filter, HookPoint::Prerouting, statements);
    let features = [
        ("masquerade (CONFIG_NFT_MASQ, CONFIG_NFT_NAT)", chain(ChainKind::Nat, HookPoint::Postrouting, &[Masquerade])),
        ("route look-ups in rules (CONFIG_NFT_FIB_INET)", filter(&[If(Test::ForeignSource)])),
        ("connection tracking (CONFIG_NFT_CT)", filter(&[IfDestinationTranslated, Untrack])),
    ];
    let works = |chains: &[Chain]| {
        let mut transaction = Transaction::default();
        transaction.declare(TRIAL, [], chains);
        match netfilter.rehearse(&transaction) {
            Err(error) if error.is_unsupported() || error.is_not_found() => Ok(false),
            outcome => outcome.map(|()| true),
        }
    };
    if !works(&[])? {
        return Ok(vec![NFTABLES.into()]);
    }
    let lack = |(name, chain): (&str, _)| works(&[chain]).map(|works| (!works).then(|| name.into())).transpose();
    features.into_iter().filter_map(lack).collect()
}
