//! Reading pods, namespaces and policies from the API server.

use cluster::{Api, Change, Collection};
use policy::{Isolation, Kind, Namespace, Object, Pod, Policy, World};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokio::sync::mpsc;

use crate::node::{NODES, Versioned};

const QUEUED_CHANGES: usize = 64;

trait Resource: DeserializeOwned + Send + 'static {
    const KIND: Kind;
    const PATH: &str;
    const WRAP: fn(Self) -> Object;
}

impl Resource for Namespace {
    const KIND: Kind = Kind::Namespace;
    const PATH: &str = "/api/v1/namespaces";
    const WRAP: fn(Self) -> Object = Object::Namespace;
}

impl Resource for Policy {
    const KIND: Kind = Kind::Policy;
    const PATH: &str = "/apis/networking.k8s.io/v1/networkpolicies";
    const WRAP: fn(Self) -> Object = Object::Policy;
}

impl Resource for Pod {
    const KIND: Kind = Kind::Pod;
    const PATH: &str = "/api/v1/pods";
    const WRAP: fn(Self) -> Object = Object::Pod;
}

/// An object that was decoded as a `T`.
#[derive(Deserialize)]
#[serde(from = "T", bound = "T: Resource")]
struct Watched<T>(Object, std::marker::PhantomData<T>);

impl<T: Resource> From<T> for Watched<T> {
    fn from(object: T) -> Self {
        Self(T::WRAP(object), std::marker::PhantomData)
    }
}

impl<T: Resource> cluster::Object for Watched<T> {
    fn version(&self) -> &str {
        &self.0.meta().resource_version
    }
}

pub type News = (Kind, Change<Object>);

/// Follows what this isolation needs. A flat one only looks for policies to warn of.
pub fn follow(api: &Api, isolation: Isolation) -> mpsc::Receiver<News> {
    fn relay<T: Resource>(api: &Api, news: mpsc::Sender<News>) {
        let mut changes = Collection::new(api, T::PATH).follow::<Watched<T>>();
        tokio::spawn(async move {
            while let Some(change) = changes.recv().await
                && news.send((T::KIND, change.map(|watched| watched.0))).await.is_ok()
            {}
        });
    }
    let (news, receiver) = mpsc::channel(QUEUED_CHANGES);
    if isolation != Isolation::Flat {
        relay::<Namespace>(api, news.clone());
        relay::<Pod>(api, news.clone());
    }
    relay::<Policy>(api, news);
    receiver
}

/// A cluster as it is now. Unless an isolation is given, it is the one that the cluster's agents announce.
pub async fn world_of(api: &Api, isolation: Option<Isolation>) -> cluster::Result<World> {
    async fn list<T: Resource>(api: &Api) -> cluster::Result<impl Iterator<Item = Object>> {
        Ok(Collection::new(api, T::PATH).list::<Watched<T>>().await?.into_iter().map(|watched| watched.0))
    }
    // Whoever may read policies need not be allowed to read Nodes.
    let nodes = match Collection::new(api, NODES).list::<Versioned>().await {
        Err(cluster::Error::Refused { .. }) => Vec::new(),
        outcome => outcome?,
    };
    let announced = nodes.iter().find_map(|it| it.node.published()).map(|advert| advert.isolation);
    let mut world = World::new(isolation.or(announced).unwrap_or_default());
    world.set_ranges(&Vec::from_iter(nodes.iter().flat_map(|it| it.node.ranges.clone())));
    let (namespaces, policies, pods) = tokio::try_join!(list::<Namespace>(api), list::<Policy>(api), list::<Pod>(api))?;
    namespaces.chain(policies).chain(pods).for_each(|object| _ = world.put(object));
    Ok(world)
}
