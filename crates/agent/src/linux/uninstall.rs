//! Taking podwire off a node.

use std::fs;

use kernel::nft::{Table, Transaction};
use store::{Record, Store};

use crate::charge::Charge;
use crate::system::host::{self, cni_config, forward_chain, old_leases, pods};
use crate::system::network::{ruleset, tunnel};
use crate::system::saved::Saved;
use crate::{Folders, Result, Uninstalled, runtime_files};

/// Removes all that podwire has made on this node. Pods of the agent's network lose theirs. It can be repeated.
pub fn uninstall(store: Store, folders: &Folders) -> Result<Uninstalled> {
    let charge = Charge::take_to_uninstall(&store)?;
    let own = Saved::read(&store)?.and_then(|saved| saved.own().map(|own| (own.name.clone(), own.uid.clone())));
    let (node, mut done) = (store::Node::new(store), Uninstalled { node: own, ..Uninstalled::default() });

    // The config goes first, so that no new pod arrives.
    let config = runtime_files::path(folders);
    done.removed.extend(host::remove(&config)?.then(|| format!("config {}", config.display())));
    let others = remove_pods(&node, &mut done)?;
    remove_network(&node, &mut done)?;
    done.remove_folder(&old_leases::own_folder())?;
    charge.forget(&node.store)?;
    if let Some(record) = others.first() {
        let users = format!("{record} and {} more use them on other networks", others.len() - 1);
        done.kept
            .push(format!("the plugins, their rules and their records: {users}; delete those, and run this again"));
        return Ok(done);
    }
    for table in store::TABLES {
        remove_table(&node, table, &mut done)?;
    }
    done.roll_back_plugins(&folders.bin)?;
    // Taking charge has made the folder, even on a node that had none.
    if fs::remove_dir(node.store.root()).is_err() {
        done.remove_folder(node.store.root())?;
    }
    Ok(done)
}

/// Returns the live attachments that our plugins made for other networks.
fn remove_pods(node: &store::Node, done: &mut Uninstalled) -> Result<Vec<Record>> {
    let mut others = Vec::new();
    for key in node.store.records()?.iter().map(Record::key) {
        let Some(entry) = node.store.lock_existing(&key)? else { continue };
        let Some(record) = entry.record().cloned() else { continue };
        if record.network.as_str() == cni_config::NETWORK || node.is_gone(&record)? {
            pods::reclaim(node, entry, &record)?;
            done.removed.push(format!("the network of {record}"));
        } else {
            others.push(record);
        }
    }
    Ok(others)
}

fn remove_network(node: &store::Node, done: &mut Uninstalled) -> Result<()> {
    let rtnl = node.rtnl()?;
    let routes = rtnl.our_routes()?;
    routes.iter().try_for_each(|route| rtnl.delete_our_route(route))?;
    done.removed.extend((!routes.is_empty()).then(|| format!("{} routes", routes.len())));
    if let Some(link) = rtnl.link(tunnel::TUNNEL)?.filter(|link| link.kind == "vxlan") {
        rtnl.delete_links(&[link.id])?;
        done.removed.push(format!("link {}", tunnel::TUNNEL));
    }
    done.removed.extend(forward_chain::close(node.netfilter()?)?.then(|| "rules in iptables' FORWARD chain".into()));
    remove_table(node, crate::system::isolation::ruleset::TABLE, done)?;
    remove_table(node, ruleset::TABLE, done)
}

fn remove_table(node: &store::Node, table: Table, done: &mut Uninstalled) -> Result<()> {
    if node.netfilter()?.has_table(table)? {
        let mut transaction = Transaction::default();
        transaction.delete_table(table);
        node.netfilter()?.commit(&transaction)?;
        done.removed.push(format!("nftables table {table}"));
    }
    Ok(())
}
