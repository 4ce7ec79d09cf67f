//! The daemon: one loop, on one thread, that runs the reconcilers of either system.

mod problems;
mod readiness;
mod reconciler;
mod runner;
mod schedule;
mod state;
#[cfg(test)]
mod tests;

use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;
use std::time::{Duration, Instant};

use cluster::{Api, Recorder};
use host::state::Store;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

use self::runner::Runner;
use crate::lock::AgentLock;
use crate::{Result, Settings};
pub use problems::Problem;
pub(crate) use readiness::Stage;
pub(crate) use reconciler::{Context, Pass, Reconciler, Task};
pub(crate) use state::{Event, State};
pub use state::{FastPathStatus, Health, ServiceStatus, SkippedLink};

/// Why an agent has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// It was asked to.
    Stopped,
    /// It has given its node back, and a new one should wait in its place.
    HandedBack,
}

/// The node daemon. Stopping it changes nothing on the node.
pub struct Agent {
    runner: Runner,
    recorder: Recorder,
    readiness: cluster::Readiness,
    problems: Gauge,
    reasons: Family<[(&'static str, String); 1], Gauge>,
}

impl Agent {
    /// When several reconcilers are due, they run in the order given.
    pub(crate) fn with_reconcilers(
        api: &Api,
        settings: &Settings,
        reconcilers: Vec<Box<dyn Reconciler>>,
        registry: &mut Registry,
    ) -> Self {
        let runner = Runner::new(State::new(settings, registry), reconcilers);
        let (recorder, problems) = (Recorder::new(api, "podwire", registry), Gauge::default());
        registry.register("problems", "Things that are wrong on this node at present", problems.clone());
        let reasons = Family::default();
        registry.register("problem", "1 for the reason of each of those", reasons.clone());
        Self { runner, recorder, readiness: cluster::Readiness::default(), problems, reasons }
    }

    /// It is ready when a pod's ADD would work.
    pub fn readiness(&self) -> cluster::Readiness {
        self.readiness.clone()
    }

    /// Runs until `stop` completes, or one of its inputs can no longer be read.
    pub async fn run(mut self, stop: impl Future<Output = ()>) -> Result<Ending> {
        let (mut stop, store) = (pin!(stop), Store::from_env());
        let _lock = tokio::select! {
            lock = AgentLock::wait_for(&store) => lock?,
            () = &mut stop => return Ok(Ending::Stopped),
        };
        self.runner.start(Instant::now())?;
        tokio::select! {
            outcome = self.serve() => outcome?,
            () = stop => {}
        }
        self.runner.stop();
        let Some(last_work) = self.runner.state.last_work.take() else { return Ok(Ending::Stopped) };
        // This closes the socket that owns the nftables tables.
        drop(self.runner);
        last_work.await.map(|()| Ending::HandedBack)
    }

    async fn serve(&mut self) -> Result<()> {
        let mut timer = pin!(tokio::time::sleep(Duration::ZERO));
        while self.runner.state.last_work.is_none() {
            let wait_and_run = poll_fn(|task| match (self.runner.turn(task, Instant::now), self.runner.deadline()) {
                (Ok(false), None) => Poll::Pending,
                (Ok(false), Some(deadline)) => {
                    timer.as_mut().reset(deadline.into());
                    timer.as_mut().poll(task).map(Ok)
                }
                (outcome, _) => Poll::Ready(outcome.map(drop)),
            });
            wait_and_run.await?;
            let state = &mut self.runner.state;
            self.problems.set(state.problems.all().count() as i64);
            self.reasons.clear();
            for problem in state.problems.all() {
                self.reasons.get_or_create(&[("reason", problem.reason.clone())]).set(1);
            }
            state.problems.deliver(&mut self.recorder);
            self.readiness.set(state.readiness.obstacle().map_or(Ok(()), |text| Err(text.into())));
            // The watches and the probes share this thread.
            tokio::task::yield_now().await;
        }
        Ok(())
    }
}
