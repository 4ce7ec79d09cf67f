//! Keeping one node's plan current. The work for a change depends on that change and on the node, not on the cluster.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::mem;
use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;

use super::group::{Group, Meaning};
use super::profile::Builder;
use super::{Family, Member, Profile, SetId};
use crate::tenant::Tenant;
use crate::world::Identity;
use crate::{Direction, Isolation, Kind, Meta, Object, World};

/// A pod's network on this node. The node knows of it before the API does, and for longer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Attachment {
    /// The node's end of its link.
    pub link: String,
    /// `None` for a container that is not Kubernetes', which no policy selects.
    pub pod: Option<PodRef>,
    /// Its addresses.
    pub addresses: Vec<IpAddr>,
}

/// A pod as its runtime names it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the fields are Kubernetes' own")]
pub struct PodRef {
    pub namespace: String,
    pub name: String,
    pub uid: Option<String>,
}

/// The members that a set has lost and gained.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs, reason = "they need no introduction")]
pub struct Changes {
    pub removed: Vec<Member>,
    pub added: Vec<Member>,
}

#[derive(Debug)]
struct Local {
    attachment: Attachment,
    /// As last known. It outlasts the pod's object, since the pod may still be running.
    identity: Option<Identity>,
    profiles: [Option<Arc<Profile>>; 2],
}

/// Is told of objects and attachments, and has the plan for them after each [`Compiler::compile`].
#[derive(Debug)]
pub struct Compiler {
    world: World,
    /// The groups of the nodes' ranges, and of the nodes' own addresses in them.
    space: [Arc<Group>; 2],
    locals: BTreeMap<String, Local>,
    holders: HashMap<IpAddr, Identity>,
    sets: BTreeMap<SetId, Arc<Group>>,
    stale_addresses: HashSet<IpAddr>,
    stale_links: BTreeSet<String>,
}

impl Compiler {
    /// For a cluster that is empty so far.
    pub fn new(isolation: Isolation) -> Self {
        Self {
            world: World::new(isolation),
            space: [(); 2].map(|()| Group::new(Meaning::Subnets(Vec::new()))),
            locals: BTreeMap::new(),
            holders: HashMap::new(),
            sets: BTreeMap::new(),
            stale_addresses: HashSet::new(),
            stale_links: BTreeSet::new(),
        }
    }

    /// The objects.
    pub fn world(&self) -> &World {
        &self.world
    }

    /// As [`World::set_ranges`].
    pub fn set_ranges(&mut self, ranges: &[IpNet]) {
        let earlier = self.world.space.clone();
        self.world.set_ranges(ranges);
        if self.world.space != earlier {
            let space = &self.world.space;
            self.space = [&space.ranges, &space.reserved].map(|nets| Group::new(Meaning::Subnets(nets.clone())));
            self.stale_links.extend(self.locals.keys().cloned());
        }
    }

    /// Takes in an object that is new, or may have changed.
    pub fn put(&mut self, object: Object) {
        let (kind, meta) = (object.kind(), object.meta().clone());
        let earlier = self.addresses_of(kind, &meta);
        if self.world.put(object) {
            self.touch(kind, &meta, earlier);
        }
    }

    /// Takes in that an object has gone.
    pub fn remove(&mut self, kind: Kind, meta: &Meta) {
        let earlier = self.addresses_of(kind, meta);
        self.world.remove(kind, meta);
        self.touch(kind, meta, earlier);
    }

    /// Takes in all the objects of a kind.
    pub fn replace(&mut self, kind: Kind, objects: Vec<Object>) {
        self.world.missing_from(kind, &objects).iter().for_each(|meta| self.remove(kind, meta));
        objects.into_iter().for_each(|object| self.put(object));
    }

    /// Whether the pod and its namespace are known, so that its policies are.
    pub fn knows(&self, pod: &PodRef) -> bool {
        self.find(pod).is_some()
    }

    /// Adds an attachment, in place of any that has one of its addresses.
    pub fn attach(&mut self, attachment: Attachment) {
        if self.locals.get(&attachment.link).is_some_and(|local| local.attachment == attachment) {
            return;
        }
        let shares = |other: &Attachment| other.addresses.iter().any(|address| attachment.addresses.contains(address));
        self.retain_attachments(|other| other.link != attachment.link && !shares(other));
        self.stale_links.insert(attachment.link.clone());
        self.locals.insert(attachment.link.clone(), Local { attachment, identity: None, profiles: [None, None] });
    }

    /// Removes the attachments that `keeps` does not pick.
    pub fn retain_attachments(&mut self, keeps: impl Fn(&Attachment) -> bool) {
        for (link, gone) in self.locals.extract_if(.., |_, local| !keeps(&local.attachment)) {
            self.stale_addresses.extend(gone.attachment.addresses);
            self.stale_links.insert(link);
        }
    }

    /// The attachments.
    pub fn attachments(&self) -> impl Iterator<Item = &Attachment> {
        self.locals.values().map(|local| &local.attachment)
    }

    /// Whether anything has happened since the last [`Compiler::compile`].
    pub fn is_stale(&self) -> bool {
        !self.stale_links.is_empty() || !self.stale_addresses.is_empty()
    }

    /// Brings the plan up to date, and returns the changes to those sets that it has had before and still has.
    pub fn compile(&mut self) -> BTreeMap<SetId, Changes> {
        let (mut lasting, links) = (mem::take(&mut self.sets), mem::take(&mut self.stale_links));
        links.iter().for_each(|link| self.refresh(link));
        self.sets = match links.is_empty() {
            true => lasting.clone(),
            false => self.profiles().flat_map(|(_, profile)| profile.sets.clone()).collect(),
        };
        lasting.retain(|set, _| self.sets.contains_key(set));

        let local =
            self.locals.values().flat_map(|it| it.attachment.addresses.iter().map(|address| (address, &it.identity)));
        let (local, mut changes): (HashMap<_, _>, BTreeMap<_, Changes>) = (local.collect(), BTreeMap::new());
        for address in mem::take(&mut self.stale_addresses) {
            // Whatever the API says, an address that is in use here is that attachment's.
            let new = local.get(&address).map_or_else(|| self.world.holder(address), |identity| (*identity).clone());
            let old = self.holders.remove(&address);
            for (set, group) in lasting.iter().filter(|(set, _)| set.family == Family::of(address)) {
                let [was, is] = [&old, &new].map(|holder| group.member(address, holder.as_ref()?));
                if was != is {
                    let changes = changes.entry(*set).or_default();
                    changes.removed.extend(was);
                    changes.added.extend(is);
                }
            }
            self.holders.extend(new.map(|identity| (address, identity)));
        }
        changes
    }

    /// The profiles of the links that have any.
    pub fn profiles(&self) -> impl Iterator<Item = (&str, &Arc<Profile>)> {
        self.locals
            .iter()
            .flat_map(|(link, local)| local.profiles.iter().flatten().map(|profile| (link.as_str(), profile)))
    }

    /// The sets that they use.
    pub fn sets(&self) -> impl Iterator<Item = SetId> {
        self.sets.keys().copied()
    }

    /// The members of one of those, in no order.
    pub fn members(&self, set: SetId) -> Vec<Member> {
        self.sets.get(&set).map(|group| group.members(set.family, &self.holders)).unwrap_or_default()
    }

    /// The pod that has an address.
    pub fn holder(&self, address: IpAddr) -> Option<&Meta> {
        self.holders.get(&address).map(|identity| &identity.pod.meta)
    }

    /// The addresses whose identity depends on an object.
    fn addresses_of(&self, kind: Kind, meta: &Meta) -> Vec<IpAddr> {
        match kind {
            Kind::Namespace => self.world.pods_in(&meta.name).flat_map(|pod| &pod.addresses).copied().collect(),
            Kind::Pod => {
                self.world.pod(&meta.namespace, &meta.name).map(|pod| pod.addresses.to_vec()).unwrap_or_default()
            }
            Kind::Policy => Vec::new(),
        }
    }

    fn touch(&mut self, kind: Kind, meta: &Meta, earlier: Vec<IpAddr>) {
        self.stale_addresses.extend(earlier.into_iter().chain(self.addresses_of(kind, meta)));
        let is_affected = |pod: &PodRef| match kind {
            Kind::Namespace => *pod.namespace == *meta.name,
            Kind::Policy => *pod.namespace == *meta.namespace,
            Kind::Pod => *pod.name == *meta.name && *pod.namespace == *meta.namespace,
        };
        let affected = self.locals.iter().filter(|(_, local)| local.attachment.pod.as_ref().is_some_and(is_affected));
        self.stale_links.extend(affected.map(|(link, _)| link.clone()));
    }

    fn find(&self, PodRef { namespace, name, uid }: &PodRef) -> Option<Identity> {
        let pod = self.world.pod(namespace, name).filter(|pod| uid.as_ref().is_none_or(|uid| pod.answers_to(uid)))?;
        self.world.identity(pod)
    }

    fn refresh(&mut self, link: &str) {
        let Some(mut local) = self.locals.remove(link) else { return };
        if let Some(pod) = &local.attachment.pod {
            // Without a UID, a later pod of the same name must not pass for this one.
            let uid = pod.uid.clone().or_else(|| local.identity.as_ref().map(|known| known.pod.meta.uid.to_string()));
            let lingering = |last: Identity| self.world.identity(&last.pod).unwrap_or(last);
            local.identity = self.find(&PodRef { uid, ..pod.clone() }).or_else(|| local.identity.take().map(lingering));
        }
        local.profiles = Direction::BOTH.map(|direction| self.profile(&local, direction).map(Arc::new));
        self.stale_addresses.extend(&local.attachment.addresses);
        self.locals.insert(link.to_owned(), local);
    }

    fn profile(&self, Local { attachment, identity, .. }: &Local, direction: Direction) -> Option<Profile> {
        let namespace = &attachment.pod.as_ref().filter(|_| self.world.isolation() != Isolation::Flat)?.namespace;
        let families = Vec::from_iter(BTreeSet::from_iter(attachment.addresses.iter().copied().map(Family::of)));
        let mut builder = Builder::new(direction, &families);
        if self.world.isolation() == Isolation::Multitenant {
            let known = identity.as_ref().map(|it| &it.namespace).or(self.world.namespace(namespace));
            match known.map_or_else(|| Tenant::Namespace(namespace.as_str().into()), |it| Tenant::of(it)) {
                Tenant::Global => {}
                tenant => builder.keep_to(tenant, &self.space),
            }
        }
        let is_isolated = match identity {
            Some(Identity { pod, .. }) => {
                let policies: Vec<_> = self.world.isolating(pod, direction).collect();
                policies.iter().flat_map(|policy| policy.rules(direction)).for_each(|rule| builder.allow(rule, pod));
                !policies.is_empty()
            }
            // With its labels unknown, any policy might select it.
            None => self.world.policies_in(namespace).any(|policy| policy.covers(direction)),
        };
        if is_isolated {
            builder.deny_the_rest();
        }
        builder.finish()
    }
}
