//! Taking podwire off a Windows node.

use cni::NetworkName;
use hcn::{Api, ip};
use store::Store;

use super::source_vip;
use crate::charge::Charge;
use crate::{Folders, Result, Uninstalled, runtime_files};

/// Removes all that the agent has made on this node. Pods of its network lose theirs. It can be repeated.
pub fn uninstall(store: &Store, folders: &Folders, network: &NetworkName) -> Result<Uninstalled> {
    let (charge, mut done) = (Charge::take_to_uninstall(store)?, Uninstalled::default());
    // The config goes first, so that no new pod arrives.
    done.removed
        .extend(runtime_files::remove(folders)?.then(|| format!("config {}", runtime_files::path(folders).display())));
    let routes = ip::our_routes()?;
    routes.iter().try_for_each(ip::delete_route)?;
    done.removed.extend((!routes.is_empty()).then(|| format!("{} routes", routes.len())));
    if let Some(found) = Api::V2.network(network)? {
        hcn::delete_network(&found)?;
        done.removed.push(format!("HNS network {network}"));
    }
    done.remove_folder(&source_vip::lease_folder(network))?;
    // Windows may refuse to remove a folder that has an open file.
    drop(charge);
    if let Some(record) = store.records()?.iter().find(|record| record.network != *network) {
        done.kept.push(format!("the plugins and their records: {record} uses them on network {}", record.network));
        return Ok(done);
    }
    done.roll_back_plugins(&folders.bin)?;
    std::fs::remove_dir_all(store.root()).map_err(store::Error::file("remove", store.root()))?;
    Ok(done)
}
