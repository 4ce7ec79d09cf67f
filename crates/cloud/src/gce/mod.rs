//! Google Compute Engine, by its REST API `compute/v1`.

mod client;
mod documents;
mod failure;
mod token;
mod transport;

use http::Method;
use serde_json::json;

use crate::{Alias, Cloud, Error, Instance, InstanceId, Locator, Reply, Result, Route, is_label};
use client::Client;
use documents::{InstanceDocument, InstancePage, RoutePage};
use failure::Failure;

/// Where the API is.
pub const ENDPOINT: &str = "https://compute.googleapis.com/compute/v1/";
/// Where an instance gets its tokens.
pub const METADATA_HOST: &str = "169.254.169.254";

/// As Kubernetes' own route controller has them, so that each adopts the other's routes.
const ROUTE_DESCRIPTION: &str = "k8s-node-route";
const ROUTE_PRIORITY: u32 = 1000;
/// The rest is nine tenths of an instance.
const INSTANCE_FIELDS: &str = "nextPageToken,items/*/instances(name,zone,canIpForward,networkInterfaces)";
const FINGERPRINT_ATTEMPTS: usize = 3;

/// The API, with the identity of the instance that this runs on.
pub struct Gce(Client);

impl Gce {
    /// `endpoint` ends in `/compute/v1/`. Nothing is contacted yet.
    pub fn new(endpoint: &str, metadata_host: &str) -> Result<Self> {
        Client::new(endpoint, metadata_host).map(Self)
    }

    async fn read(&self, id: &InstanceId) -> Result<Option<InstanceDocument>> {
        match self.0.get(&instance_path(id), &[]).await {
            Err(failure) if failure.is_not_found() => Ok(None),
            outcome => Ok(Some(outcome?)),
        }
    }

    async fn update_interface(&self, id: &InstanceId, seen: &Instance, alias: &Alias) -> Result<()> {
        for _ in 0..FINGERPRINT_ATTEMPTS {
            let document = self.read(id).await?.ok_or(Error::Changed)?;
            let interface = document
                .interface()
                .filter(|_| document.to_instance().aliases == seen.aliases)
                .ok_or(Error::Changed)?;
            // The list replaces the whole of the old one. Any other field would be taken as a change, and refused.
            let mut aliases = interface.alias_ip_ranges.clone();
            aliases.push(alias.into());
            let body = json!({"fingerprint": interface.fingerprint, "aliasIpRanges": aliases});
            let (path, query) =
                (format!("{}/updateNetworkInterface", instance_path(id)), [("networkInterface", &*interface.name)]);
            match self.0.change(Method::PATCH, &zone_path(id), &path, &query, Some(body)).await {
                Err(failure) if failure.is_outdated() => {}
                outcome => return Ok(outcome?),
            }
        }
        Err(Error::Changed)
    }

    /// `is_moot` picks the failure that means it has been done already.
    async fn change_routes(
        &self,
        network: &str,
        method: Method,
        tail: &str,
        body: Option<serde_json::Value>,
        is_moot: fn(&Failure) -> bool,
    ) -> Result<()> {
        let scope = global_path(network)?;
        match self.0.change(method, &scope, &format!("{scope}/routes{tail}"), &[], body).await {
            Err(failure) if !is_moot(&failure) => Err(failure.into()),
            _ => Ok(()),
        }
    }
}

impl Cloud for Gce {
    fn locator(&self) -> Locator {
        locate
    }

    fn instance<'a>(&'a self, id: &'a InstanceId) -> Reply<'a, Option<Instance>> {
        Box::pin(async { Ok(self.read(id).await?.as_ref().map(InstanceDocument::to_instance)) })
    }

    fn instances<'a>(&'a self, account: &'a str) -> Reply<'a, Vec<(InstanceId, Instance)>> {
        let path = format!("projects/{account}/aggregated/instances");
        let query = [("fields", INSTANCE_FIELDS)];
        Box::pin(
            async move { Ok(self.0.list(&path, &query, |page: InstancePage| page.into_instances(account)).await?) },
        )
    }

    fn add_alias<'a>(&'a self, id: &'a InstanceId, seen: &'a Instance, alias: &'a Alias) -> Reply<'a, ()> {
        Box::pin(self.update_interface(id, seen, alias))
    }

    fn routes<'a>(&'a self, network: &'a str, prefix: &'a str) -> Reply<'a, Vec<Route>> {
        Box::pin(async move {
            let (path, filter) = (format!("{}/routes", global_path(network)?), format!("name eq {prefix}.*"));
            Ok(self.0.list(&path, &[("filter", &filter)], |page: RoutePage| page.into_routes(network, prefix)).await?)
        })
    }

    fn create_route<'a>(&'a self, network: &'a str, route: &'a Route) -> Reply<'a, ()> {
        let body = json!({
            "name": route.name, "network": network, "description": ROUTE_DESCRIPTION, "priority": ROUTE_PRIORITY,
            "destRange": route.destination, "nextHopInstance": route.next_hop.as_ref().map(instance_path),
        });
        Box::pin(self.change_routes(network, Method::POST, "", Some(body), Failure::is_duplicate))
    }

    fn delete_route<'a>(&'a self, network: &'a str, name: &'a str) -> Reply<'a, ()> {
        Box::pin(async move {
            self.change_routes(network, Method::DELETE, &format!("/{name}"), None, Failure::is_not_found).await
        })
    }
}

/// A node writes its own provider id, so each part is checked before it goes into a URL with our token.
fn locate(provider_id: &str) -> Result<InstanceId, String> {
    let parts: Vec<_> = provider_id.strip_prefix("gce://").into_iter().flat_map(|rest| rest.split('/')).collect();
    match parts[..] {
        [project, zone, name] if is_project(project) && is_label(zone) && is_label(name) => {
            Ok(InstanceId { account: project.into(), zone: zone.into(), name: name.into() })
        }
        _ => Err(format!("its spec.providerID {:?} is not gce://PROJECT/ZONE/INSTANCE", format!("{provider_id:.200}"))),
    }
}

/// An old project's id may start with a domain and a colon.
fn is_project(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "-.:".contains(c))
}

fn zone_path(id: &InstanceId) -> String {
    format!("projects/{}/zones/{}", id.account, id.zone)
}

fn instance_path(id: &InstanceId) -> String {
    format!("{}/instances/{}", zone_path(id), id.name)
}

/// Routes are in the network's project, which under Shared VPC is not the instance's.
fn global_path(network: &str) -> Result<String> {
    match documents::relative(network).split('/').collect::<Vec<_>>()[..] {
        ["projects", project, "global", "networks", _] if is_project(project) => {
            Ok(format!("projects/{project}/global"))
        }
        _ => Err(Error::Failed(format!(
            "the instance's network {network:?} is not projects/PROJECT/global/networks/NAME"
        ))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_provider_id_cannot_lead_to_another_url() {
        assert_eq!(locate("gce://example.com:shop/us-east1-b/node-1").unwrap().account, "example.com:shop");
        for text in [
            "",
            "aws:///z/i",
            "gce://p/z",
            "gce://p/z/i/more",
            "gce://../z/i",
            "gce://p/z/i?x=1",
            "gce://p/z/..",
            "gce://p//i",
        ] {
            assert!(locate(text).is_err(), "{text}");
        }
    }
}
