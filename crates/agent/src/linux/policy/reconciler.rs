//! Keeping policy enforced: following the cluster and the node's pods, and saying what is amiss.

use std::collections::HashMap;
use std::mem;
use std::rc::Rc;
use std::task::Poll;
use std::time::{Duration, Instant};

use cluster::Api;
use host::Host;
use host::agent_client::Request;
use host::state::{HOST_LINK_PREFIX, Store};
use kernel::Netfilter;
use policy::plan::{Attachment, Identification};
use policy::{Isolation, Pod};
use prometheus_client::registry::Registry;
use tokio::sync::mpsc::UnboundedReceiver;
use tracing::{debug, info};

use super::admission::Admission;
use super::dns::Dns;
use super::metrics::Metrics;
use super::{Enforcer, TABLE, attachments, drops};
use crate::daemon::{Context, Event, Pass, Reconciler, Stage, Task};
use crate::error::some_of;
use crate::linux::conntrack::Vacancy;
use crate::linux::flannel::RETURNING;
use crate::linux::network::SETTLING;
use crate::linux::pods;
use crate::linux::runtime::WRONG_FOLDER_CURE;
use crate::policies::Feed;
use crate::policies::socket::{self, Client};
use crate::{Error, Result, Settings};

/// How soon to look again for the object of a pod whose record is lost.
const RECHECK: Duration = Duration::from_secs(1);
/// The pause between two slices of a large change, in which requests that take several turns of the loop get through.
const SLICE_PAUSE: Duration = Duration::from_millis(1);
/// How long a cleared address may wait for a transaction that is due anyway.
const TIDYING: Duration = Duration::from_secs(1);

pub struct PolicyReconciler {
    host: Host,
    netfilter: Rc<Netfilter>,
    node_name: String,
    isolation: Isolation,
    enforcer: Enforcer,
    admission: Admission,
    feed: Feed,
    dns: Dns,
    metrics: Metrics,
    clients: Option<UnboundedReceiver<Client>>,
    /// When to read the records, which may list other pods than the enforcer knows.
    recount_due: Option<Instant>,
    /// When to go on with a large change.
    next_slice: Option<Instant>,
    /// Whether the kernel has been brought in line at least once.
    has_converged: bool,
    /// Whether the compiler has yet to be told of the nodes as they are.
    has_stale_nodes: bool,
    /// Whether someone else has changed the table since.
    is_disturbed: bool,
}

impl PolicyReconciler {
    pub fn new(api: &Api, settings: &Settings, netfilter: Rc<Netfilter>, registry: &mut Registry) -> Self {
        let (isolation, only_audits) = (settings.isolation, settings.policy_audit);
        let host = Host::new(Store::from_env());
        Self {
            feed: Feed::new(api, settings),
            dns: Dns::new(api, settings, &host.store),
            host,
            netfilter,
            node_name: settings.node_name.clone(),
            isolation,
            enforcer: Enforcer::new(isolation, only_audits),
            admission: Admission::default(),
            metrics: Metrics::register(registry, only_audits),
            clients: None,
            recount_due: None,
            next_slice: None,
            has_converged: false,
            has_stale_nodes: true,
            is_disturbed: false,
        }
    }

    fn serve(&mut self, client: Client, cx: &mut Context<'_>) {
        match &client.request {
            Request::Admit(key) => {
                self.admission.push(key.clone(), client);
                cx.schedule_now();
            }
            Request::Explain(flows) => {
                let answer = drops::explain(flows, &self.enforcer.compiler);
                client.answer(answer);
            }
            Request::Health => client.answer(serde_json::json!(cx.state.health()).to_string()),
            Request::RotateKey => {
                cx.emit(Event::RotateKey);
                client.answer("");
            }
            Request::Identify(addresses) => {
                let name = |address| Some((address, self.enforcer.compiler.holder(address)?));
                let names: HashMap<_, _> = addresses.iter().copied().filter_map(name).collect();
                client.answer(serde_json::json!(names).to_string());
            }
        }
    }

    fn pass(&mut self, cx: &mut Context<'_>) -> Result<()> {
        // Its pods would seem to have left, and lose their connections.
        if cx.state.is_handed_back {
            return Err(Error::Waiting(RETURNING.into()));
        }
        if let Err(waiting) = self.feed.check_listed(cx) {
            self.metrics.count_isolated(&cx.state.isolated);
            return self.close_if_lost(cx).and(Err(waiting));
        }
        let mut sees_lookups = true;
        if self.isolation != Isolation::Flat {
            if self.enforcer.compiler.world().restricts() && !mem::replace(&mut cx.state.is_policed, true) {
                cx.emit(Event::Policed);
            }
            let is_due = !self.has_converged || self.recount_due.is_some_and(|due| due <= cx.now);
            if is_due && mem::take(&mut self.has_stale_nodes) || self.enforcer.compiler.lacks_node_labels() {
                Feed::follow_nodes(&mut self.enforcer.compiler, &cx.state.peers);
            }
            if is_due {
                self.recount(cx)?;
            }
            if !self.has_converged {
                self.dns.recall(&mut self.enforcer.compiler, cx.now);
            }
            sees_lookups = self.dns.prepare(&mut self.enforcer, &self.netfilter, cx)?;
        }
        if sees_lookups {
            self.admission.attach(&self.host, &mut self.enforcer.compiler, &mut self.feed, cx);
        }
        self.feed.confirm(&self.enforcer.compiler, cx);
        self.enforce(cx)
    }

    /// Closing comes before all else, since refilling a large table takes time, and may need the API server.
    fn close_if_lost(&mut self, cx: &mut Context<'_>) -> Result<()> {
        if self.isolation == Isolation::Flat {
            return Ok(());
        }
        let mut isolated = cx.state.isolated.clone();
        if let Some(open) = isolated.open.take().filter(|_| !self.has_converged) {
            let known = [&open[..], &isolated.egress, &isolated.ingress].concat();
            let newer = attachments::doubtful_links(&self.host, &known)?;
            isolated.egress.extend_from_slice(&newer);
            if !isolated.node.is_empty() {
                isolated.node.extend_from_slice(&newer);
            }
            isolated.ingress.extend(newer);
        }
        if self.enforcer.close_if_lost(&self.netfilter, &isolated)? {
            info!("the policy rules were lost; isolated pods get no new connections until they are restored");
        }
        Ok(())
    }

    /// It is done on the loop, so that no admission can come between the reading and its use.
    fn recount(&mut self, cx: &mut Context<'_>) -> Result<()> {
        let compiler = &mut self.enforcer.compiler;
        let present = attachments::all(&self.host, compiler, &self.node_name, &cx.state.peers)?;
        let is_vacated = |address: &_| !present.iter().any(|it| it.addresses.contains(address));
        let vacated: Vec<_> = compiler.attachments().flat_map(|it| it.addresses.clone()).filter(is_vacated).collect();
        if !cx.state.flows.vacate(&vacated) {
            cx.emit(Event::StaleFlows);
        }
        let is_lost = |it: &&Attachment| it.pod == Identification::Unknown && !cx.state.stale_links.contains(&it.link);
        let lost = Vec::from_iter(present.iter().filter(is_lost).map(|it| match it.addresses.first() {
            Some(address) => format!("the pod with address {address}"),
            None => format!("the pod with link {}", it.link),
        }));
        self.recount_due = (!lost.is_empty()).then(|| cx.now + RECHECK);
        let problem = (!lost.is_empty()).then(|| {
            let cause = "these pods' records are lost, and no running Pod fits them, so they are denied all traffic";
            Error::misconfigured("PodRecordLost", format!("{cause}: {}; delete them", some_of(&lost)))
        });
        cx.report("lost records", problem);
        compiler.retain_attachments(|known| present.contains(known));
        for attachment in present {
            // Later, one that is new to us is in the middle of its ADD, whose admission will see to its flows.
            if !self.has_converged {
                cx.state.flows.occupy(&attachment.addresses);
            }
            compiler.attach(attachment);
        }
        Ok(())
    }

    fn audit(&mut self, cx: &mut Context<'_>) {
        self.recount_due = Some(cx.now);
        self.feed.audit(&mut self.enforcer.compiler);
        let world = self.enforcer.compiler.world();
        let is_elsewhere =
            |pod: &&Pod| pod.is_policed() && pod.addresses.iter().any(|it| cx.state.peers.is_foreign(*it));
        let strays = world.pods_on(&self.node_name).filter(|_| cx.state.stale_links.is_empty()).filter(is_elsewhere);
        let strays = Vec::from_iter(strays.map(|pod| pod.meta.to_string()));
        let problem = (!strays.is_empty()).then(|| {
            let cause = format!("these pods are on another network: {}", some_of(&strays));
            Error::misconfigured(
                "ConfigNotUsed",
                format!("{cause}; recreate them, and if they are new, {WRONG_FOLDER_CURE}"),
            )
        });
        cx.report("other pods", problem);
    }

    fn enforce(&mut self, cx: &mut Context<'_>) -> Result<()> {
        let (start, is_repair) = (Instant::now(), mem::take(&mut self.is_disturbed));
        cx.state.flows.take_cleared_remote().into_iter().for_each(|address| self.enforcer.departures.clear(address));
        let ranges = cx.state.peers.own().map_or(&[][..], |node| &node.ranges);
        let resumes = self.next_slice.is_none_or(|due| due <= cx.now);
        let outcome = cx.state.fast_path.pause_for(|| self.enforcer.advance(&self.netfilter, ranges, resumes));
        if resumes {
            self.next_slice = (!self.enforcer.compiler.is_compiled()).then(|| cx.now + start.elapsed() + SLICE_PAUSE);
        }
        self.clear_departed(cx);
        if outcome? {
            debug!(took = ?start.elapsed(), "changed the policy rules");
            if is_repair {
                info!(took = ?start.elapsed(), "repaired the policy rules");
                cx.state.count_repair("policy");
            }
        }
        self.has_converged = true;
        self.feed.report(&self.enforcer.compiler, cx);
        let isolated = self.enforcer.isolated();
        self.metrics.count_isolated(&isolated);
        if isolated != cx.state.isolated {
            cx.state.isolated = isolated;
            cx.emit(Event::Status);
        }
        Ok(())
    }

    fn clear_departed(&mut self, cx: &mut Context<'_>) {
        let addresses = self.enforcer.departures.take_news();
        for &address in &addresses {
            let is_held = self.enforcer.compiler.holder_member(address).is_some();
            cx.state.flows.vacate_remote(address, if is_held { Vacancy::Filled } else { Vacancy::Empty });
        }
        if !addresses.is_empty() {
            cx.emit(Event::StaleFlows);
        }
    }
}

impl Reconciler for PolicyReconciler {
    fn name(&self) -> &'static str {
        "policy"
    }

    fn stage(&self) -> Option<Stage> {
        Some(Stage::Policy)
    }

    fn start(&mut self, _: &mut Context<'_>) -> Result<()> {
        self.clients = Some(socket::open(&self.host.store)?);
        self.enforcer.protect(&self.netfilter)?;
        Ok(())
    }

    fn receive(&mut self, task: &mut Task<'_>, cx: &mut Context<'_>) -> Result<()> {
        while let Some(Poll::Ready(Some(client))) = self.clients.as_mut().map(|clients| clients.poll_recv(task)) {
            self.serve(client, cx);
        }
        if self.feed.receive(task, &mut self.enforcer.compiler, cx) {
            cx.schedule_now();
        }
        self.dns.receive(task, &mut self.enforcer.compiler, cx)
    }

    fn on_event(&mut self, event: &Event, cx: &mut Context<'_>) {
        match event {
            // Each costs a look at every node, so a burst of them is gathered.
            Event::Nodes(names) => {
                self.has_stale_nodes = true;
                let delay = if cx.state.peers.is_own_among(names) { Duration::ZERO } else { SETTLING };
                self.recount_due = Some(self.recount_due.unwrap_or(cx.now + delay).min(cx.now + delay));
                return cx.schedule(delay);
            }
            Event::Readiness | Event::ClearedFlows if !self.admission.is_idle() => {}
            Event::ClearedFlows => return cx.schedule(TIDYING),
            // If this fails, the socket is missed again.
            Event::LostFolder => self.clients = socket::open(&self.host.store).ok(),
            Event::Audit => self.audit(cx),
            Event::Adopted => self.recount_due = Some(cx.now),
            Event::Kernel(kernel::Event::Link(link)) if link.name.starts_with(HOST_LINK_PREFIX) => {
                self.recount_due.get_or_insert(cx.now + pods::SETTLING);
                return cx.schedule(pods::SETTLING);
            }
            Event::Kernel(kernel::Event::Missed) => {
                self.enforcer.mark_dirty();
                self.is_disturbed = self.has_converged;
                self.recount_due.get_or_insert(cx.now + pods::SETTLING);
                return cx.schedule(SETTLING);
            }
            // Every moment without it is open, so there is no time to let things settle.
            Event::Kernel(kernel::Event::Table(name)) if name == TABLE.name => {
                // The pass that follows reports whatever fails here.
                let _ = self.close_if_lost(cx);
                self.enforcer.mark_dirty();
                self.is_disturbed = self.has_converged;
            }
            _ => return,
        }
        cx.schedule_now();
    }

    fn reconcile(&mut self, cx: &mut Context<'_>) -> Result<Pass> {
        let outcome = self.pass(cx);
        self.dns.release(cx);
        if outcome.is_ok() && self.isolation != Isolation::Flat {
            self.dns.maintain(&self.enforcer.compiler, cx);
        }
        self.admission.answer(&outcome, &self.enforcer.compiler, &self.metrics, cx);
        if let Some(due) = self.next_slice.filter(|_| outcome.is_ok()) {
            cx.schedule(due.saturating_duration_since(cx.now));
        }
        if let Some(due) = self.recount_due.filter(|due| *due > cx.now) {
            cx.schedule(due - cx.now);
        }
        outcome.map(|()| Pass::Done)
    }
}
