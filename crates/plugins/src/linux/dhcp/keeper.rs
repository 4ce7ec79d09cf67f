//! The life of one lease, on a thread of its own: getting it, renewing it, and giving it back.

use std::sync::mpsc::{Receiver, RecvTimeoutError, TryRecvError};
use std::time::{Duration, Instant};

use cni::Code;
use kernel::{LinkChange, Station};
use store::{Error, Result, Sandbox, warn};

use super::client::{Client, Patience};
use super::flags::Manners;
use super::lease::{Folder, Lease, Tenant};
use super::message::Answer;
use crate::call::invalid;

/// The bounds on the pause after a renewal that nobody answered.
const RETRY: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(300));

pub struct Keeper<'a> {
    pub folder: &'a Folder,
    pub manners: Manners,
    /// Its other end is dropped when the lease is to be given back.
    pub wanted: Receiver<()>,
}

/// How a renewal went.
enum Renewal {
    Granted(Box<Lease>),
    Unanswered,
    /// The pod has gone, or the address has.
    Over,
}

impl Keeper<'_> {
    pub fn acquire(&self, tenant: &Tenant) -> Result<Lease> {
        let (ifname, netns) = (&tenant.id.ifname, &tenant.netns);
        let sandbox = Sandbox::at(&self.folder.netns(tenant)).ok_or_else(|| {
            let cure = "in a container, give it the node's root and -hostprefix";
            Error::new(Code::INVALID_NETNS, format!("the DHCP daemon finds no network namespace at {netns:?}; {cure}"))
        })?;
        let client = Client::open(&sandbox, tenant, self.manners)?;
        let client = client.ok_or_else(|| {
            invalid(format!("the pod has no link {ifname}; use dhcp as the ipam of macvlan or its like"))
        })?;
        client.change_link(LinkChange::UP)?;
        let granted = self
            .for_up_to(self.manners.total_timeout, |patience| client.acquire(None, patience))?
            .ok_or_else(|| {
                let problem =
                    format!("no DHCP server gave {ifname} an address within {:?}", self.manners.total_timeout);
                Error::new(
                    Code::TRY_AGAIN_LATER,
                    format!("{problem}; check that one serves this link and has addresses left"),
                )
            })?;
        let lease = Lease::new(self.folder, tenant.clone(), sandbox.inode, granted);
        self.folder.save(&lease).inspect_err(|_| _ = client.release(lease.terms.address.addr(), lease.server()))?;
        warn(format_args!("{}: leased {} for {} s", tenant.key(), lease.terms.address, lease.terms.expire_after));
        Ok(lease)
    }

    /// Keeps a lease until it is no longer wanted, or is lost.
    pub fn keep(&self, mut lease: Lease) {
        let (key, mut pause) = (lease.tenant.key(), lease.until(lease.terms.renew_after));
        while self.wanted.recv_timeout(pause) == Err(RecvTimeoutError::Timeout) {
            match self.renew(&lease).inspect_err(|error| warn(format_args!("{key}: {error}"))) {
                Ok(Renewal::Granted(renewed)) => {
                    lease = *renewed;
                    // With the old file, the next daemon would only renew early.
                    self.folder.save(&lease).unwrap_or_else(warn);
                    pause = lease.until(lease.terms.renew_after).max(RETRY.0);
                }
                Ok(Renewal::Over) => return self.folder.remove(&key).unwrap_or_else(warn),
                Ok(Renewal::Unanswered) | Err(_) => {
                    let to_rebind = Some(lease.until(lease.terms.rebind_after)).filter(|left| !left.is_zero());
                    pause = (to_rebind.unwrap_or(lease.until(lease.terms.expire_after)) / 2).clamp(RETRY.0, RETRY.1);
                }
            }
        }
        release(self.folder, &lease).unwrap_or_else(warn);
    }

    fn renew(&self, lease: &Lease) -> Result<Renewal> {
        let (key, address, timeout) = (lease.tenant.key(), lease.terms.address.addr(), self.manners.reply_timeout);
        let Some(sandbox) = lease.sandbox(self.folder) else { return Ok(Renewal::Over) };
        let Some(client) = Client::open(&sandbox, &lease.tenant, self.manners)? else { return Ok(Renewal::Over) };
        let to = if lease.until(lease.terms.rebind_after).is_zero() { Station::ALL } else { lease.server() };
        let granted = match self.for_up_to(timeout, |patience| client.extend(address, to, patience))? {
            Some((Answer::Grant(terms), via)) => Some((terms, via)),
            None if !lease.until(lease.terms.expire_after).is_zero() => {
                warn(format_args!("{key}: no answer to the renewal of {address}"));
                return Ok(Renewal::Unanswered);
            }
            // A server that has lost its records may still give the same address afresh.
            _ => self.for_up_to(timeout, |patience| client.acquire(Some(address), patience))?,
        };
        if let Some((terms, via)) = granted {
            if terms.address.addr() == address {
                return Ok(Renewal::Granted(
                    Lease::new(self.folder, lease.tenant.clone(), sandbox.inode, (terms, via)).into(),
                ));
            }
            client.release(terms.address.addr(), Station { address: terms.server, via })?;
        }
        // A pod cannot change its address, and must not use one that may be another's.
        client.change_link(LinkChange::DOWN)?;
        warn(format_args!("{key}: the lease of {address} is lost, so the link is now down; recreate the pod"));
        Ok(Renewal::Over)
    }

    fn for_up_to<T>(&self, time: Duration, exchange: impl FnOnce(Patience<'_>) -> T) -> T {
        let is_called_off = || self.wanted.try_recv() == Err(TryRecvError::Disconnected);
        exchange(Patience { until: Instant::now() + time, is_called_off: &is_called_off })
    }
}

/// Forgets a lease, and tells its server if the pod's link is still there to do so.
pub fn release(folder: &Folder, lease: &Lease) -> Result<()> {
    let tell = |sandbox| {
        let client = Client::open(&sandbox, &lease.tenant, Manners::default())?;
        client.map_or(Ok(()), |client| client.release(lease.terms.address.addr(), lease.server()))
    };
    lease.sandbox(folder).map_or(Ok(()), tell).unwrap_or_else(warn);
    folder.remove(&lease.tenant.key())
}
