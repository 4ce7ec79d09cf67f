//! The agent's work for policy: following the cluster, admitting pods, and saying what is amiss.

use std::collections::{BTreeSet, HashMap};
use std::mem;
use std::time::{Duration, Instant};

use cluster::{Change, Subject};
use policy::plan::Attachment;
use policy::{Isolation, Kind, Object};
use store::{ADMITTED, Key, Question};
use tracing::{debug, info};

use super::Agent;
use super::door::Caller;
use super::schedule::Chore;
use crate::problems::Topic;
use crate::system::isolation::flows::Flows;
use crate::system::isolation::objects::News;
use crate::system::isolation::{Enforcer, attachment_of};
use crate::{Error, Result, Settings};

/// How long an ADD waits for its pod to show in our watch. The kubelet's own watch is as a rule no earlier.
const VOUCHING: Duration = Duration::from_secs(3);
const RECHECK: Duration = Duration::from_millis(250);

pub struct Police {
    pub enforcer: Enforcer,
    flows: Flows,
    /// The kinds of which there has yet to be a list.
    awaited: BTreeSet<Kind>,
    waiting: Vec<(Key, Caller)>,
    /// Whether the kernel has been brought in line at least once.
    pub has_converged: bool,
    /// Whether the records may list other pods than the enforcer knows.
    pub must_recount: bool,
    is_repair: bool,
}

impl Police {
    pub fn new(settings: &Settings) -> Self {
        let awaited =
            [Kind::Namespace, Kind::Policy, Kind::Pod].into_iter().filter(|_| settings.isolation != Isolation::Flat);
        Self {
            enforcer: Enforcer::new(settings.isolation, settings.policy_audit),
            flows: Flows::default(),
            awaited: awaited.collect(),
            waiting: Vec::new(),
            has_converged: false,
            must_recount: true,
            is_repair: false,
        }
    }

    pub fn doubt(&mut self) {
        self.enforcer.doubt();
        self.is_repair = self.has_converged;
    }
}

impl Agent {
    pub(super) fn hear_news(&mut self, (kind, change): News) {
        match &change {
            Change::Listed(objects) => {
                info!(?kind, objects = objects.len(), "listed objects for policy");
                objects.iter().for_each(|object| self.report_fault(object));
            }
            Change::Applied(object) => self.report_fault(object),
            Change::Deleted(_) => {}
        }
        let compiler = &mut self.police.enforcer.compiler;
        match change {
            Change::Listed(objects) => compiler.replace(kind, objects),
            Change::Applied(object) => compiler.put(object),
            Change::Deleted(object) => compiler.remove(kind, object.meta()),
        }
        self.police.awaited.remove(&kind);
        self.schedule.now(Chore::Policy);
    }

    pub(super) fn hear_caller(&mut self, caller: Caller) {
        match &caller.question {
            Question::Admit(key) => {
                self.police.waiting.push((key.clone(), caller));
                self.schedule.now(Chore::Policy);
            }
            Question::Identify(addresses) => {
                let name = |address| Some((address, self.police.enforcer.compiler.holder(address)?.to_string()));
                let names: HashMap<_, _> = addresses.iter().copied().filter_map(name).collect();
                caller.answer(serde_json::json!(names).to_string());
            }
        }
    }

    /// Tenants must know which addresses may be pods'.
    pub(super) fn share_ranges(&mut self) {
        if self.network.settings().isolation == Isolation::Multitenant {
            let peers = self.network.peers();
            let nodes = peers
                .iter()
                .map(|(_, node)| node)
                .filter(|node| peers.own() == Some(node) || peers.fault(node).is_none());
            self.police.enforcer.compiler.set_ranges(&Vec::from_iter(nodes.flat_map(|node| node.ranges.clone())));
            self.schedule.now(Chore::Policy);
        }
    }

    /// Part of a list proves nothing, so until all are there the kernel keeps what it has.
    pub(super) fn police(&mut self) -> Result<()> {
        if !self.police.awaited.is_empty() || !self.network.is_current() {
            let cause = "has yet to read the cluster's pods, namespaces and policies; see its log";
            self.turn_away(&format!("it {cause}"));
            self.shut_if_open()?;
            return Err(Error::Waiting(format!("the agent {cause}")));
        }
        let (admitted, outcome) = match self.prepare() {
            Ok(admitted) => (admitted, self.enforce()),
            Err(error) => (mem::take(&mut self.police.waiting).into_iter().map(|it| it.1).collect(), Err(error)),
        };
        for caller in admitted {
            self.metrics.count_admission(outcome.is_ok(), caller.since.elapsed());
            caller.answer(outcome.as_ref().map_or_else(Error::to_string, |()| ADMITTED.into()));
        }
        let obstacle = self.problems.about(Topic::Network).cloned();
        self.turn_away(obstacle.as_deref().unwrap_or("the API server has not shown it this pod with this UID"));
        outcome
    }

    /// Attaches the pods that can be vouched for, and returns their callers.
    fn prepare(&mut self) -> Result<Vec<Caller>> {
        if mem::take(&mut self.police.must_recount) {
            self.recount().inspect_err(|_| self.police.must_recount = true)?;
        }
        // Without the node's guards, a pod could send from another's address.
        let is_guarded = self.network.site().is_some() && !self.problems.has(Topic::Network);
        let mut admitted = Vec::new();
        for (key, caller) in mem::take(&mut self.police.waiting) {
            match self.vouch(&key).map(|attachment| attachment.filter(|_| is_guarded)) {
                Ok(Some(attachment)) => {
                    self.police.enforcer.compiler.attach(attachment);
                    admitted.push(caller);
                }
                Ok(None) => self.police.waiting.push((key, caller)),
                Err(error) => caller.answer(error.to_string()),
            }
        }
        Ok(admitted)
    }

    /// The record is read only now, so that a question from an ADD that has since died takes no live pod's address.
    fn vouch(&mut self, key: &Key) -> Result<Option<Attachment>> {
        let attachment =
            self.node.store.peek(key)?.map(|record| attachment_of(&self.node, &record)).transpose()?.flatten();
        let attachment = attachment.ok_or_else(|| {
            Error::unfit("AdmissionFailed", "only the network podwire can have the key \"admission\"")
        })?;
        let (compiler, flows) = (&self.police.enforcer.compiler, &mut self.police.flows);
        if compiler.world().isolation() != Isolation::Flat
            && attachment.pod.as_ref().is_some_and(|pod| !compiler.knows(pod))
        {
            return Ok(None);
        }
        flows.clear(self.network.netfilter(), &attachment.addresses)?;
        flows.occupy(attachment.addresses.clone());
        Ok(Some(attachment))
    }

    fn recount(&mut self) -> Result<()> {
        let Police { enforcer: Enforcer { compiler, .. }, flows, has_converged, .. } = &mut self.police;
        if compiler.world().isolation() == Isolation::Flat {
            return Ok(());
        }
        let records = self.node.store.records()?;
        let mut present: Vec<_> =
            records.iter().filter_map(|it| attachment_of(&self.node, it).transpose()).collect::<Result<_, _>>()?;
        // A pod whose record is lost is as isolated as before, for as long as its link is there.
        for known in compiler.attachments() {
            if !present.iter().any(|it| it.link == known.link) && self.node.rtnl()?.link(&known.link)?.is_some() {
                present.push(known.clone());
            }
        }
        let is_vacated = |address: &_| !present.iter().any(|it| it.addresses.contains(address));
        let vacated: Vec<_> = compiler.attachments().flat_map(|it| it.addresses.clone()).filter(is_vacated).collect();
        // One that is new to us may be in the middle of its ADD, whose admission will see to its flows.
        if !*has_converged {
            flows.occupy(present.iter().flat_map(|it| it.addresses.clone()));
        }
        compiler.retain_attachments(|known| present.contains(known));
        present.into_iter().for_each(|attachment| compiler.attach(attachment));
        flows.clear(self.network.netfilter(), &vacated)?;
        Ok(flows.survey(self.network.netfilter(), self.network.site().map_or(&[], |site| &site.ranges))?)
    }

    fn enforce(&mut self) -> Result<()> {
        let (start, is_repair) = (Instant::now(), mem::take(&mut self.police.is_repair));
        if self.police.enforcer.converge(self.network.netfilter())? {
            debug!(took = ?start.elapsed(), "changed the policy rules");
            if is_repair {
                info!(took = ?start.elapsed(), "repaired the policy rules");
                self.metrics.count_repair("policy");
            }
        }
        if !mem::replace(&mut self.police.has_converged, true) {
            self.schedule.now(Chore::Config);
        }
        let isolated = self.police.enforcer.isolated();
        if isolated != self.isolated {
            self.metrics.count_isolated(&isolated);
            self.isolated = isolated;
            self.save_soon();
        }
        let world = self.police.enforcer.compiler.world();
        let ignored = world.policies().next().filter(|_| world.isolation() == Isolation::Flat).map(|first| {
            let problem =
                format!("the cluster has NetworkPolicies, such as {}, and --isolation flat enforces none", first.meta);
            Error::unfit("PolicyNotEnforced", problem)
        });
        self.report(Topic::IgnoredPolicies, ignored);
        Ok(())
    }

    /// Refuses the callers whose time is up, and comes back for the others.
    fn turn_away(&mut self, cause: &str) {
        for (_, caller) in self.police.waiting.extract_if(.., |(_, caller)| caller.since.elapsed() >= VOUCHING) {
            self.metrics.count_admission(false, caller.since.elapsed());
            caller.answer(cause);
        }
        if !self.police.waiting.is_empty() {
            self.schedule.within(RECHECK, Chore::Policy);
        }
    }

    fn shut_if_open(&mut self) -> Result<()> {
        if !self.network.settings().policy_audit
            && self.network.settings().isolation != Isolation::Flat
            && self.isolated.shut_if_open(self.network.netfilter())?
        {
            info!("the policy rules were lost; isolated pods get no new connections until the API server answers");
        }
        Ok(())
    }

    fn report_fault(&mut self, object: &Object) {
        let Object::Policy(policy::Policy { meta, fault: Some(fault), .. }) = object else { return };
        let subject = Subject {
            api_version: "networking.k8s.io/v1",
            kind: "NetworkPolicy",
            namespace: meta.namespace.to_string(),
            name: meta.name.to_string(),
            uid: meta.uid.to_string(),
        };
        let message = format!("policy {meta} cannot be compiled, so it isolates its pods and allows nothing: {fault}");
        if self.network.settings().isolation != Isolation::Flat {
            self.problems.report_peer(subject.warning("InvalidPolicy", message), self.network.peers().iter().len());
        }
    }
}
