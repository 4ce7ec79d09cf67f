//! Granting busy flows a place in the cache. While no agent runs, those that have one keep it, and no other gets one.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Instant;

use kernel::bpf::Ring;
use kernel::{Netfilter, Protocol};

use super::cache::{Cache, Request};
use super::tracking::{self, HAS_TIMEOUTS};
use crate::Result;
use crate::daemon::{Context, Pass, Reconciler, Task};
use crate::linux::kernel_events::Readable;

const REQUESTS_PER_PASS: usize = 64;
/// However many flows pods start, the loop is left to others for this many times as long as a pass took.
const PAUSE: u32 = 4;

/// Where the programs put their requests, once they are loaded.
pub type Inbox = Rc<RefCell<Option<Readable<Ring>>>>;

pub struct Requests {
    netfilter: Rc<Netfilter>,
    inbox: Inbox,
    not_before: Option<Instant>,
}

impl Requests {
    pub(super) fn new(netfilter: Rc<Netfilter>, inbox: Inbox) -> Self {
        Self { netfilter, inbox, not_before: None }
    }

    fn answer(&self, request: &Request, cache: &Cache) -> kernel::Result<()> {
        let Some(flow) = self.netfilter.flow(request.protocol, request.from, request.to)? else { return Ok(()) };
        if request.is_reset {
            return tracking::time_reset(&self.netfilter, &flow);
        }
        if flow.is_inspected() {
            return Ok(());
        }
        if request.protocol == Protocol::Tcp && !(flow.has_label(HAS_TIMEOUTS) && self.netfilter.make_liberal(&flow)?) {
            return Ok(());
        }
        cache.grant(request, flow.translate(request.from, request.to))
    }
}

impl Reconciler for Requests {
    fn name(&self) -> &'static str {
        "flows for the fast path"
    }

    fn receive(&mut self, task: &mut Task<'_>, cx: &mut Context<'_>) -> Result<()> {
        if self.inbox.borrow().as_ref().is_some_and(|ring| ring.poll(task)) {
            cx.schedule(self.not_before.unwrap_or(cx.now).saturating_duration_since(cx.now));
        }
        Ok(())
    }

    fn reconcile(&mut self, cx: &mut Context<'_>) -> Result<Pass> {
        let Some(Readable { socket: ring, .. }) = &mut *self.inbox.borrow_mut() else { return Ok(Pass::Done) };
        let (start, records) = (Instant::now(), Vec::from_iter((0..REQUESTS_PER_PASS).map_while(|_| ring.take())));
        let is_drained = records.len() < REQUESTS_PER_PASS;
        if let Some(cache) = &cx.state.fast_path.0 {
            records.into_iter().filter_map(Request::parse).try_for_each(|request| self.answer(&request, cache))?;
        }
        let pause = start.elapsed() * PAUSE;
        self.not_before = Some(cx.now + pause);
        if !is_drained {
            cx.schedule(pause);
        }
        Ok(Pass::Done)
    }
}
