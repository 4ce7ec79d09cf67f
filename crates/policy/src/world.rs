//! A cluster's pods, namespaces and policies.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;

use crate::tenant::PodSpace;
use crate::{Direction, Isolation, Kind, Meta, Namespace, Object, Pod, Policy};

type ByName<T> = BTreeMap<Box<str>, T>;

/// All that a verdict depends on.
#[derive(Clone, Debug, Default)]
pub struct World {
    isolation: Isolation,
    pub(crate) space: PodSpace,
    namespaces: ByName<Arc<Namespace>>,
    policies: ByName<ByName<Policy>>,
    pods: ByName<ByName<Arc<Pod>>>,
    /// The API can show an address on several pods for a while.
    claims: HashMap<IpAddr, Vec<Arc<Pod>>>,
}

/// What selectors see of a pod.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Identity {
    pub pod: Arc<Pod>,
    pub namespace: Arc<Namespace>,
}

impl World {
    /// An empty cluster.
    pub fn new(isolation: Isolation) -> Self {
        Self { isolation, ..Self::default() }
    }

    /// What is enforced in it.
    pub fn isolation(&self) -> Isolation {
        self.isolation
    }

    /// Gives the nodes' ranges. Between tenants, an address in them that is no known pod's counts as a stranger's.
    pub fn set_ranges(&mut self, ranges: &[IpNet]) {
        self.space = PodSpace::new(ranges);
    }

    /// Adds or replaces an object, and returns whether that changes anything.
    pub fn put(&mut self, object: Object) -> bool {
        let Meta { name, namespace, .. } = object.meta().clone();
        match object {
            Object::Namespace(new) if self.namespace(&name).is_some_and(|old| **old == new) => return false,
            Object::Namespace(new) => _ = self.namespaces.insert(name, new.into()),
            Object::Policy(new) if self.policies.get(&namespace).and_then(|all| all.get(&name)) == Some(&new) => {
                return false;
            }
            Object::Policy(new) => _ = self.policies.entry(namespace).or_default().insert(name, new),
            Object::Pod(new) if self.pod(&namespace, &name).is_some_and(|old| **old == new) => return false,
            Object::Pod(new) => {
                self.remove(Kind::Pod, &new.meta);
                let new = Arc::new(new);
                for address in &new.addresses {
                    self.claims.entry(*address).or_insert_with(|| Vec::with_capacity(1)).push(new.clone());
                }
                self.pods.entry(namespace).or_default().insert(name, new);
            }
        }
        true
    }

    /// Forgets an object, if it is known.
    pub fn remove(&mut self, kind: Kind, meta: &Meta) {
        match kind {
            Kind::Namespace => _ = self.namespaces.remove(&meta.name),
            Kind::Policy => _ = take(&mut self.policies, meta),
            Kind::Pod => {
                let Some(pod) = take(&mut self.pods, meta) else { return };
                for address in &pod.addresses {
                    let others = self.claims.entry(*address).or_default();
                    others.retain(|other| !Arc::ptr_eq(other, &pod));
                    if others.is_empty() {
                        self.claims.remove(address);
                    }
                }
            }
        }
    }

    /// Takes in objects from files, as `kubectl apply` would: a pod keeps its status, and namespaces are implied.
    pub fn lay_over(&mut self, objects: impl IntoIterator<Item = Object>) {
        for mut object in objects {
            let Meta { name, namespace, .. } = object.meta().clone();
            if let (Object::Pod(new), Some(old)) = (&mut object, self.pod(&namespace, &name))
                && new.addresses.is_empty()
                && new.is_policed()
            {
                (new.addresses, new.node_addresses) = (old.addresses.clone(), old.node_addresses.clone());
            }
            if object.kind() != Kind::Namespace && self.namespace(&namespace).is_none() {
                self.put(Object::Namespace(Namespace::completed(&namespace, Meta::default())));
            }
            self.put(object);
        }
    }

    /// Every policy, in the order of their names.
    pub fn policies(&self) -> impl Iterator<Item = &Policy> {
        self.policies.values().flat_map(BTreeMap::values)
    }

    /// The known objects of a kind that a complete list lacks.
    pub(crate) fn missing_from(&self, kind: Kind, listed: &[Object]) -> Vec<Meta> {
        let listed: HashSet<_> = listed.iter().map(Object::meta).map(|it| (&it.namespace, &it.name)).collect();
        let known: Vec<_> = match kind {
            Kind::Namespace => self.namespaces.values().map(|it| &it.meta).collect(),
            Kind::Policy => self.policies().map(|it| &it.meta).collect(),
            Kind::Pod => self.pods().map(|it| &it.meta).collect(),
        };
        known.into_iter().filter(|it| !listed.contains(&(&it.namespace, &it.name))).cloned().collect()
    }

    pub(crate) fn namespace(&self, name: &str) -> Option<&Arc<Namespace>> {
        self.namespaces.get(name)
    }

    pub(crate) fn pod(&self, namespace: &str, name: &str) -> Option<&Arc<Pod>> {
        self.pods.get(namespace)?.get(name)
    }

    pub(crate) fn pods(&self) -> impl Iterator<Item = &Arc<Pod>> {
        self.pods.values().flat_map(BTreeMap::values)
    }

    pub(crate) fn pods_in(&self, namespace: &str) -> impl Iterator<Item = &Arc<Pod>> {
        self.pods.get(namespace).into_iter().flat_map(BTreeMap::values)
    }

    pub(crate) fn policies_in(&self, namespace: &str) -> impl Iterator<Item = &Policy> {
        self.policies.get(namespace).into_iter().flat_map(BTreeMap::values)
    }

    pub(crate) fn isolating<'a>(&'a self, pod: &'a Pod, direction: Direction) -> impl Iterator<Item = &'a Policy> {
        self.policies_in(&pod.meta.namespace).filter(move |policy| policy.isolates(pod, direction))
    }

    /// Until its namespace is known a pod has none, or `NotIn` would give it rights that it lacks.
    pub(crate) fn identity(&self, pod: &Arc<Pod>) -> Option<Identity> {
        Some(Identity { pod: pod.clone(), namespace: self.namespace(&pod.meta.namespace)?.clone() })
    }

    /// The pod that has an address, as far as the API shows.
    pub(crate) fn holder(&self, address: IpAddr) -> Option<Identity> {
        self.identity(self.claims.get(&address)?.iter().max_by_key(|pod| pod.meta.precedence())?)
    }
}

fn take<T>(all: &mut ByName<ByName<T>>, Meta { name, namespace, .. }: &Meta) -> Option<T> {
    let taken = all.get_mut(namespace)?.remove(name);
    if all.get(namespace).is_some_and(BTreeMap::is_empty) {
        all.remove(namespace);
    }
    taken
}
