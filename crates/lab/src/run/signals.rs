//! Signals, which must reach the command and must not come between ADD and DEL.

use std::process::{Child, ExitStatus};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{panic, thread};

use kernel::signal;
use libc::{SIGALRM, SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithRawSiginfo;

use crate::{Error, Result};

const PASSED_ON: [i32; 7] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM];
/// How long plugins may go on after a signal before the one at work is taken to be stuck.
const GRACE: Duration = Duration::from_secs(5);
const GLANCE: Duration = Duration::from_millis(100);

pub(super) struct Signals {
    queue: SignalsInfo<WithRawSiginfo>,
    deferred: Option<i32>,
}

impl Signals {
    /// From here on, these signals do not end the process.
    pub fn catch() -> Result<Self> {
        // To catch a signal is to stop ignoring it, for the command too, which would defeat `nohup`.
        let wanted = PASSED_ON.into_iter().filter(|&number| number != SIGHUP || !signal::is_ignored(number));
        let queue = SignalsInfo::new(wanted.chain([SIGCHLD])).map_err(Error::cannot("catch signals"))?;
        Ok(Self { queue, deferred: None })
    }

    /// The first signal that came during [`Signals::defer`].
    pub fn deferred(&self) -> Option<i32> {
        self.deferred
    }

    /// Lets `work`, which calls plugins, run to its end whatever signal comes.
    pub fn defer<T: Send>(&mut self, work: impl FnOnce() -> T + Send) -> T {
        let (working, finished) = mpsc::channel::<()>();
        thread::scope(|scope| {
            let worker = scope.spawn(|| {
                let _working = working;
                work()
            });
            let mut deadline = None;
            while finished.recv_timeout(GLANCE) == Err(RecvTimeoutError::Timeout) {
                if self.collect() {
                    deadline.get_or_insert(Instant::now() + GRACE);
                }
                // The chain then fails or carries on as it would after any crash of a plugin.
                if deadline.take_if(|deadline| *deadline <= Instant::now()).is_some() {
                    signal::kill_children_of_threads();
                }
            }
            self.collect();
            worker.join().unwrap_or_else(|cause| panic::resume_unwind(cause))
        })
    }

    /// Passes signals on to `child` until it ends.
    pub fn relay(&mut self, child: &mut Child) -> Result<ExitStatus> {
        loop {
            if let Some(status) = child.try_wait().map_err(Error::cannot("wait for the command"))? {
                return Ok(status);
            }
            for received in self.queue.wait() {
                // The terminal sends its signals to the whole process group, so the child has them already.
                let is_keystroke = matches!(received.si_signo, SIGINT | SIGQUIT) && received.si_code == libc::SI_KERNEL;
                if received.si_signo != SIGCHLD && !is_keystroke {
                    signal::send(child, received.si_signo);
                }
            }
        }
    }

    /// Empties the queue, and says whether it held a request to stop.
    fn collect(&mut self) -> bool {
        let last = self.queue.pending().map(|received| received.si_signo).filter(|&number| number != SIGCHLD).last();
        self.deferred = self.deferred.or(last);
        last.is_some()
    }
}
