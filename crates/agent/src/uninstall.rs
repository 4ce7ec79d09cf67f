//! Taking podwire off a node.

use std::fs;

use cluster::{Api, Patch};
use kernel::nft::{Table, Transaction};
use serde::Serialize;
use serde_json::{Value, json};
use store::{Record, Store};

use crate::advert::ANNOTATION;
use crate::daemon::CONDITION_REASON;
use crate::host::{self, cni_config, forward_chain, if_exists, old_leases, pods};
use crate::network::{ruleset, tunnel};
use crate::node::{NETWORK_UNAVAILABLE, NODES};
use crate::saved::{Charge, Saved};
use crate::{Error, Folders, Result};

/// What an uninstallation did.
#[derive(Debug, Default, Serialize)]
pub struct Uninstalled {
    /// Each thing that it removed, in words.
    pub removed: Vec<String>,
    /// What it left, and why.
    pub kept: Vec<String>,
    /// The name and UID of the Node that an agent served here.
    #[serde(skip)]
    pub node: Option<(String, String)>,
}

/// Removes all that podwire has made on this node. Pods of the agent's network lose theirs. It can be repeated.
pub fn uninstall(store: Store, folders: &Folders) -> Result<Uninstalled> {
    let running = || Error::unfit("AgentRunning", "an agent is running here, and would put it all back; stop it first");
    let charge = Charge::take(&store)?.ok_or_else(running)?;
    let own = Saved::read(&store)?.and_then(|saved| saved.own().map(|own| (own.name.clone(), own.uid.clone())));
    let (node, mut done) = (store::Node::new(store), Uninstalled { node: own, ..Uninstalled::default() });

    // The config goes first, so that no new pod arrives.
    let config = cni_config::path(folders);
    done.removed.extend(host::remove(&config)?.then(|| format!("config {}", config.display())));
    let others = remove_pods(&node, &mut done)?;
    remove_network(&node, &mut done)?;
    remove_folder(&old_leases::own_folder(), &mut done)?;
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
    if folders.bin.is_dir() {
        for install::Change { name, action } in install::roll_back(&folders.bin)? {
            let plugin = format!("plugin {}", folders.bin.join(name).display());
            match action {
                install::Action::LeftAlone => done.kept.push(format!("{plugin}: it is no longer ours")),
                install::Action::Restored => done.removed.push(format!("{plugin}, and put back what it had replaced")),
                _ => done.removed.push(plugin),
            }
        }
    }
    // Taking charge has made the folder, even on a node that had none.
    if fs::remove_dir(node.store.root()).is_err() {
        remove_folder(node.store.root(), &mut done)?;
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
    remove_table(node, crate::isolation::ruleset::TABLE, done)?;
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

fn remove_folder(folder: &std::path::Path, done: &mut Uninstalled) -> Result<()> {
    let removed = if_exists(fs::remove_dir_all(folder)).map_err(store::Error::file("remove", folder))?;
    done.removed.extend(removed.map(|()| format!("folder {}", folder.display())));
    Ok(())
}

/// Takes our annotation and our condition off a Node, and returns whether it had either.
///
/// With a `uid`, a Node of the same name in some other cluster is left alone.
pub async fn unpublish(api: &Api, name: &str, uid: Option<&str>) -> cluster::Result<bool> {
    let node: Value = match api.get(&format!("{NODES}/{name}")).await {
        Err(error) if error.is_not_found() => return Ok(false),
        outcome => outcome?,
    };
    let is_ours = |it: &Value| it["type"] == NETWORK_UNAVAILABLE && it["reason"] == CONDITION_REASON;
    let has_condition = node["status"]["conditions"].as_array().is_some_and(|all| all.iter().any(is_ours));
    let has_annotation = node["metadata"]["annotations"].get(ANNOTATION).is_some();
    if uid.is_some_and(|uid| node["metadata"]["uid"] != uid) || !(has_condition || has_annotation) {
        return Ok(false);
    }
    let mut patch = json!({"metadata": {"uid": node["metadata"]["uid"], "annotations": {ANNOTATION: null}}});
    if has_condition {
        patch["status"] = json!({"conditions": [{"type": NETWORK_UNAVAILABLE, "$patch": "delete"}]});
    }
    api.patch(&format!("{NODES}/{name}/status"), &Patch::Strategic(patch)).await.map(|()| true)
}
