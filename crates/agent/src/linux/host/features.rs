//! What the kernel must be able to do, found out by asking it.

use kernel::nft::Statement::{self, If, IfDestinationTranslated, Masquerade, Untrack};
use kernel::nft::{Chain, ChainKind, Family, Hook, HookPoint, Rule, Table, Test, Transaction};
use kernel::{Netfilter, Rtnl};
use tracing::warn;

use crate::{Backend, Error, Result};

/// It is made and deleted in one transaction, so nobody ever sees it.
const TRIAL: Table = Table { family: Family::Inet, name: "podwire-trial" };

/// Fails with the name of everything that is missing.
pub fn check(backend: Backend) -> Result<()> {
    let (rtnl, mut missing) = (Rtnl::open()?, Vec::new());
    for (driver, option) in [("veth", "CONFIG_VETH"), ("vxlan", "CONFIG_VXLAN")] {
        if (driver != "vxlan" || backend.has_tunnel()) && !rtnl.has_driver(driver)? {
            missing.push(format!("{driver} links ({option})"));
        }
    }
    if !rtnl.has_driver("ifb")? {
        warn!("this kernel has no ifb links (CONFIG_IFB), so pods with an egress limit will not start");
    }
    missing.extend(missing_from_nftables()?.into_iter().map(String::from));
    if missing.is_empty() {
        return Ok(());
    }
    let message = format!("this kernel lacks {}; load the modules, or use a stock kernel", missing.join(", "));
    Err(Error::unfit("MissingKernelFeature", message))
}

fn missing_from_nftables() -> Result<Vec<&'static str>> {
    const NFTABLES: &str = "nftables (CONFIG_NF_TABLES, CONFIG_NF_TABLES_INET)";
    let netfilter = match Netfilter::open() {
        Err(error) if error.is_unsupported() => return Ok(vec![NFTABLES]),
        opened => opened?,
    };
    let chain = |name: &str, kind, point, statements: &[Statement]| Chain {
        name: name.into(),
        hook: Some(Hook { kind, point, priority: 0 }),
        rules: vec![Rule::new("trial", statements.iter().cloned())],
    };
    let features = [
        (
            "masquerade (CONFIG_NFT_MASQ, CONFIG_NFT_NAT)",
            chain("a", ChainKind::Nat, HookPoint::Postrouting, &[Masquerade]),
        ),
        (
            "route look-ups in rules (CONFIG_NFT_FIB_INET)",
            chain("b", ChainKind::Filter, HookPoint::Prerouting, &[If(Test::ForeignSource)]),
        ),
        (
            "connection tracking (CONFIG_NFT_CT)",
            chain("c", ChainKind::Filter, HookPoint::Prerouting, &[IfDestinationTranslated, Untrack]),
        ),
    ];
    let works = |chains: &[Chain]| {
        let mut transaction = Transaction::default();
        transaction.declare(TRIAL, [], chains);
        transaction.delete_table(TRIAL);
        match netfilter.commit(&transaction) {
            Err(error) if error.is_unsupported() || error.is_not_found() => Ok(false),
            outcome => outcome.map(|()| true),
        }
    };
    if !works(&[])? {
        return Ok(vec![NFTABLES]);
    }
    let mut missing = Vec::new();
    for (name, chain) in features {
        missing.extend((!works(&[chain])?).then_some(name));
    }
    Ok(missing)
}
