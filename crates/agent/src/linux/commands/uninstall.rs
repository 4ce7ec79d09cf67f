//! Taking podwire off a node.

use std::fs;

use host::state::{HOST_LINK_PREFIX, Record, Store};
use kernel::nft::{Table, Transaction};

use crate::linux::cni_config::NETWORK;
use crate::linux::foreign_cni::leases;
use crate::linux::network::{Encapsulation, local_routes, routing_rules, rules, wireguard};
use crate::linux::saved::Saved;
use crate::linux::{encryption, fast_path, firewall, flannel, pods, policy};
use crate::lock::AgentLock;
use crate::uninstalled::refuse_for;
use crate::{Folders, Result, Uninstalled, cni_config};

/// Removes all that podwire has made on this node. It can be repeated.
///
/// While the agent's network has pods it changes nothing, unless it `is_forced`.
pub fn uninstall(store: Store, folders: &Folders, is_forced: bool) -> Result<Uninstalled> {
    let lock = AgentLock::take_to_uninstall(&store)?;
    let own = Saved::read(&store)?.and_then(|saved| saved.own().map(|own| (own.name.clone(), own.uid.clone())));
    let (host, mut done) = (host::Host::new(store), Uninstalled { node: own, ..Uninstalled::default() });
    if !is_forced {
        refuse_for(&running_pods(&host)?)?;
    }

    // The config goes first, so that no new pod arrives.
    let config = cni_config::path(folders);
    done.removed.extend(cni_config::remove(folders)?.then(|| format!("config {}", config.display())));
    let others = remove_pods(&host, &mut done)?;
    remove_network(&host, &mut done)?;
    done.removed.extend(flannel::uninstall(host.rtnl()?, &folders.conf)?);
    done.remove_folder(&leases::own_folder())?;
    lock.forget(&host.store)?;
    if let Some(record) = others.first() {
        let users = format!("{record} and {} more use them on other networks", others.len() - 1);
        done.kept
            .push(format!("the plugins, their rules and their records: {users}; delete those, and run this again"));
        return Ok(done);
    }
    for table in host::rules::TABLES {
        remove_table(&host, table, &mut done)?;
    }
    done.roll_back_plugins(&folders.bin)?;
    // Taking the lock has made the folder, even on a node that had none.
    if fs::remove_dir(host.store.root()).is_err() {
        done.remove_folder(host.store.root())?;
    }
    Ok(done)
}

/// Those on the agent's network, and those that may be, since their records are lost.
fn running_pods(host: &host::Host) -> Result<Vec<String>> {
    let (records, mut names) = (host.store.records()?, Vec::new());
    for record in records.iter().filter(|record| record.network.as_str() == NETWORK) {
        names.extend((!host.is_gone(record)?).then(|| record.to_string()));
    }
    let links =
        host.rtnl()?.links()?.into_iter().map(|link| link.id.name).filter(|it| it.starts_with(HOST_LINK_PREFIX));
    let unrecorded = links.filter(|name| !records.iter().any(|record| record.host_link.as_ref() == Some(name)));
    names.extend(unrecorded.map(|name| format!("the pod with link {name}")));
    Ok(names)
}

/// Returns the live attachments that our plugins made for other networks.
fn remove_pods(host: &host::Host, done: &mut Uninstalled) -> Result<Vec<Record>> {
    let mut others = Vec::new();
    for key in host.store.records()?.iter().map(Record::key) {
        let Some(entry) = host.store.lock_existing(&key)? else { continue };
        let Some(record) = entry.record().cloned() else { continue };
        if record.network.as_str() == NETWORK || host.is_gone(&record)? {
            pods::reclaim(host, entry, &record)?;
            done.removed.push(format!("the network of {record}"));
        } else {
            others.push(record);
        }
    }
    Ok(others)
}

pub fn remove_network(host: &host::Host, done: &mut Uninstalled) -> Result<()> {
    let rtnl = host.rtnl()?;
    done.removed.extend(fast_path::remove(&host.store, host.netfilter()?, rtnl)?.then(|| "the fast path".into()));
    let routes = rtnl.our_routes()?;
    routes.iter().try_for_each(|route| rtnl.delete_main_route(route))?;
    done.removed.extend((!routes.is_empty()).then(|| format!("{} routes", routes.len())));
    let routing_rules = routing_rules::remove(rtnl)?
        + local_routes::converge(rtnl, &[])?
        + wireguard::converge_marked(rtnl, None, &[])?;
    encryption::restore_rp_filter(&host.store, rtnl)?;
    done.removed.extend((routing_rules > 0).then(|| format!("{routing_rules} routing rules")));
    done.removed.extend(Encapsulation::remove_links(rtnl)?.iter().map(|link| format!("link {}", link.name)));
    done.removed.extend(firewall::close(host.netfilter()?)?.then(|| "rules in iptables' FORWARD chain".into()));
    remove_table(host, crate::SERVICES_TABLE, done)?;
    remove_table(host, policy::TABLE, done)?;
    remove_table(host, rules::TABLE, done)
}

fn remove_table(host: &host::Host, table: Table, done: &mut Uninstalled) -> Result<()> {
    if host.netfilter()?.has_table(table)? {
        let mut transaction = Transaction::default();
        transaction.delete_table(table);
        host.netfilter()?.commit(&transaction)?;
        done.removed.push(format!("nftables table {table}"));
    }
    Ok(())
}
