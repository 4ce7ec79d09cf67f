//! One route of the network for each range of each node, and no other of ours.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::Instant;

use cloud::{Instance, InstanceId, Route};
use ipnet::IpNet;

use super::instances::List;
use super::machine::{Action, Answer, Machine, Step, Tracked};
use crate::planner::Note;

/// A name has 63 characters, and a dash and a UID take the rest.
const CLUSTER_NAME_CHARS: usize = 26;

/// Our routes in one network.
#[derive(Debug)]
pub struct Table {
    pub list: List,
    pub may_have_stale: bool,
    /// `Err` until a list has been read, with the cause if that has failed.
    routes: Result<BTreeMap<IpNet, Vec<Route>>, Option<String>>,
    deleting: HashSet<String>,
    /// Those that a Node has had. They are ours even outside `--cluster-cidr`.
    served: HashSet<String>,
}

pub fn prefix(cluster_name: &str) -> String {
    format!("{cluster_name:.CLUSTER_NAME_CHARS$}-")
}

impl Machine {
    pub(super) fn step_routes(&mut self, it: &mut Tracked, id: InstanceId, instance: &Instance, now: Instant) -> Step {
        let new = || Table {
            list: List::new(now),
            may_have_stale: true,
            routes: Err(None),
            deleting: HashSet::new(),
            served: HashSet::new(),
        };
        let table = self.tables.entry(instance.network.clone()).or_insert_with(new);
        let routes = match &table.routes {
            Ok(routes) => routes,
            Err(cause) => {
                if let Some(cause) = cause.clone() {
                    self.warn(it, "FailedToCreateRoute", format!("cannot list the network's routes: {cause}"));
                }
                return Step::Idle;
            }
        };
        let to = |range: &IpNet| routes.get(range).into_iter().flatten();
        let leads_here = |route: &&Route| route.next_hop.as_ref() == Some(&id);
        let names: Vec<_> =
            it.node.ranges.iter().flat_map(to).filter(leads_here).map(|route| route.name.clone()).collect();
        table.served.extend(names.iter().cloned());
        let Some(destination) = it.node.ranges.iter().find(|range| !to(range).any(|route| leads_here(&route))).copied()
        else {
            return Self::step_routed(it);
        };
        // Two routes to one range would each get half its traffic.
        let obstacle = match to(&destination).next() {
            Some(rival) if table.may_have_stale || table.deleting.contains(&rival.name) => return Step::Idle,
            Some(rival) => format!("route {} leads {destination} elsewhere, and has not been deleted", rival.name),
            None if !instance.can_forward => format!("instance {id} may not forward; set its canIpForward"),
            None => {
                let (prefix, uid) = (prefix(&self.settings.cluster_name), &it.node.uid);
                // The first is upstream's name, which has no room to tell two families apart.
                let name = format!("{prefix}{uid}");
                let name = if names.contains(&name) { format!("{prefix}{}-2", uid.replace('-', "")) } else { name };
                return Step::Do(Action::CreateRoute(
                    instance.network.clone(),
                    Route { name, destination, next_hop: Some(id) },
                ));
            }
        };
        it.is_cut_off = true;
        self.warn(it, "FailedToCreateRoute", obstacle);
        Step::Retry
    }

    pub(super) fn plan_tables(&mut self, now: Instant) -> Vec<Action> {
        let mut actions = Vec::new();
        for (network, table) in &mut self.tables {
            actions.extend(table.list.start_if_due(now).then(|| Action::ListRoutes(network.clone())));
            let (Ok(routes), true) = (&table.routes, std::mem::take(&mut table.may_have_stale)) else { continue };
            // A failure to read an instance proves nothing, and a Node that names none keeps what it has.
            let mut holders = HashMap::<_, Vec<_>>::new();
            for it in
                self.nodes.values().filter(|it| !it.instance.as_ref().is_ok_and(|id| self.instances.is_missing(id)))
            {
                it.node
                    .ranges
                    .iter()
                    .for_each(|range| holders.entry(range).or_default().push(it.instance.as_ref().ok()));
            }
            for route in routes.values().flatten() {
                let mut hops = holders.get(&route.destination).into_iter().flatten();
                let is_wanted = hops.any(|hop| hop.is_none() || *hop == route.next_hop.as_ref());
                // Another cluster may have our name.
                let is_ours = table.served.contains(&route.name) || self.pools.home_of(route.destination).is_some();
                if is_ours && !is_wanted && table.deleting.insert(route.name.clone()) {
                    actions.push(Action::DeleteRoute(network.clone(), route.clone()));
                }
            }
        }
        actions
    }

    pub(super) fn learn_of_routes(&mut self, action: &Action, answer: &Answer, now: Instant) {
        let (Action::ListRoutes(network) | Action::CreateRoute(network, _) | Action::DeleteRoute(network, _)) = action
        else {
            return;
        };
        let period = self.resync_period(if let Answer::Routes(routes) = answer { routes.len() } else { 0 });
        let Some(table) = self.tables.get_mut(network) else { return };
        match (action, answer, &mut table.routes) {
            (Action::ListRoutes(_), Answer::Routes(listed), _) => {
                let mut routes = BTreeMap::<_, Vec<_>>::new();
                listed.iter().for_each(|route| routes.entry(route.destination).or_default().push(route.clone()));
                table.routes = Ok(routes);
            }
            (Action::CreateRoute(_, route), Answer::Done, Ok(routes)) => {
                let others = routes.entry(route.destination).or_default();
                others.retain(|other| other.name != route.name);
                others.push(route.clone());
                table.served.insert(route.name.clone());
            }
            (Action::DeleteRoute(_, route), Answer::Done, Ok(routes)) => {
                routes.entry(route.destination).or_default().retain(|other| other.name != route.name);
                table.served.remove(&route.name);
            }
            (Action::ListRoutes(_), Answer::Failed(error), Err(cause)) => *cause = Some(error.to_string()),
            (Action::ListRoutes(_), Answer::Failed(error), _) => {
                self.notes.push(Note::Trouble(format!("cannot list routes: {error}")))
            }
            (Action::DeleteRoute(_, route), Answer::Failed(error), _) => {
                self.notes.push(Note::Trouble(format!("cannot delete the stale route {}: {error}", route.name)));
            }
            _ => {}
        }
        if matches!(action, Action::ListRoutes(_)) {
            table.list.finish(now, period);
        }
        match answer {
            Answer::Failed(_) => table.list.hurry(),
            // A route's Node may have gone while it was being made.
            _ => table.may_have_stale |= !matches!(action, Action::DeleteRoute(..)),
        }
        match action {
            Action::DeleteRoute(_, route) => {
                table.deleting.remove(&route.name);
                self.wake(now, |it| it.node.ranges.contains(&route.destination));
            }
            Action::ListRoutes(_) => self.wake(now, |_| true),
            _ => {}
        }
    }
}
