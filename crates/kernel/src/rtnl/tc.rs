//! Traffic control: token buckets, and the redirection that lets one shape what a link receives.

use libc::{
    RTM_DELQDISC, RTM_DELTFILTER, RTM_GETQDISC, RTM_GETTFILTER, RTM_NEWQDISC, RTM_NEWTFILTER, TCA_KIND, TCA_OPTIONS,
};
use rustix::io::Errno;

use super::Rtnl;
use super::link::LinkId;
use crate::error::{Attempt, OsError, Result};
use crate::netlink::{Message, Payload, flag};

pub(super) const TCMSG_BYTES: usize = 20;
const TCA_TBF_PARMS: u16 = 1;
const TCA_TBF_RATE64: u16 = 4;
const TCA_TBF_BURST: u16 = 6;
const TC_LINKLAYER_ETHERNET: u8 = 1;
const TCA_U32_SEL: u16 = 5;
const TCA_U32_ACT: u16 = 7;
const TC_U32_TERMINAL: u8 = 1;
const TCA_ACT_KIND: u16 = 1;
const TCA_ACT_OPTIONS: u16 = 2;
const TCA_MIRRED_PARMS: u16 = 2;
const TC_ACT_STOLEN: u32 = 4;
const TCA_EGRESS_REDIR: u32 = 1;

/// Offsets in `struct tc_tbf_qopt`, and its size.
const TBF_RATE_AT: usize = 8;
const TBF_LIMIT_AT: usize = 24;
const TBF_BYTES: usize = 36;
/// The offset of the target in `struct tc_mirred`.
const MIRRED_IFINDEX_AT: usize = 24;

/// Where a queueing discipline hangs on its link, and what it is called there.
#[derive(Clone, Copy)]
pub(super) struct Slot {
    parent: u32,
    handle: u32,
    kind: &'static str,
}

pub(super) const ROOT: u32 = 0xffff_ffff;
const BUCKET: Slot = Slot { parent: ROOT, handle: 0x0001_0000, kind: "tbf" };
const INGRESS: Slot = Slot { parent: 0xffff_fff1, handle: 0xffff_0000, kind: "ingress" };
pub(super) const CLSACT: Slot = Slot { kind: "clsact", ..INGRESS };
/// The parent of the filters for what a link receives, under both `ingress` and `clsact`.
pub(super) const INGRESS_FILTERS: u32 = 0xffff_fff2;
pub(super) const ANY_PROTOCOL: u32 = (libc::ETH_P_ALL as u16).to_be() as u32;
const FIRST_PRIORITY_ANY_PROTOCOL: u32 = 1 << 16 | ANY_PROTOCOL;

impl Slot {
    pub(super) fn request(self, kind: u16, flags: u16, link: &LinkId) -> Message {
        let mut request = Message::new(kind, flags, &tcmsg(link, self.handle, self.parent, 0));
        request.text(TCA_KIND, self.kind);
        request
    }
}

pub(super) fn tcmsg(link: &LinkId, handle: u32, parent: u32, info: u32) -> Vec<u8> {
    [0, link.index, handle, parent, info].map(u32::to_ne_bytes).concat()
}

/// A token bucket. All sizes are in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bucket {
    /// The sustained rate and the queue.
    pub shaping: Shaping,
    /// How much may pass at once after a quiet spell. A packet larger than this is dropped.
    pub burst: u32,
}

/// The part of a [`Bucket`] that the kernel reports exactly. It reports the burst in ticks, which overflow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shaping {
    /// Bytes per second.
    pub rate: u64,
    /// How many bytes may wait for tokens.
    pub queue: u32,
}

impl Rtnl {
    /// Shapes what a link sends, in place of any earlier bucket.
    pub fn set_bucket(&self, link: &LinkId, bucket: Bucket) -> Result<()> {
        let Shaping { rate, queue } = bucket.shaping;
        let mut parameters = [0; TBF_BYTES];
        parameters[1] = TC_LINKLAYER_ETHERNET;
        parameters[TBF_RATE_AT..][..4].copy_from_slice(&u32::try_from(rate).unwrap_or(u32::MAX).to_ne_bytes());
        parameters[TBF_LIMIT_AT..][..4].copy_from_slice(&queue.to_ne_bytes());
        let mut request = BUCKET.request(RTM_NEWQDISC, flag::CREATE | flag::REPLACE, link);
        request.nest(TCA_OPTIONS, |options| {
            options.bytes(TCA_TBF_PARMS, &parameters).bytes(TCA_TBF_RATE64, &rate.to_ne_bytes());
            options.u32(TCA_TBF_BURST, bucket.burst);
        });
        self.0.execute(request).doing(|| format!("add a tbf queue to link {link}"))
    }

    /// The shaping that [`Rtnl::set_bucket`] gave a link, if it is there.
    pub fn shaping(&self, link: &LinkId) -> Result<Option<Shaping>> {
        let parse = |message: Payload<'_>| {
            let options = message.after(TCMSG_BYTES).get(TCA_OPTIONS)?;
            let parameters = options.get(TCA_TBF_PARMS)?;
            let wide_rate = options.get(TCA_TBF_RATE64).and_then(|rate| rate.array_at(0)).map(u64::from_ne_bytes);
            let rate = wide_rate.or(parameters.u32_at(TBF_RATE_AT).map(u64::from))?;
            Some(Shaping { rate, queue: parameters.u32_at(TBF_LIMIT_AT)? })
        };
        let shaping = self.0.get(BUCKET.request(RTM_GETQDISC, flag::ECHO, link), parse);
        unless_other_queue(shaping).doing(|| format!("read the queue of link {link}"))
    }

    /// Undoes [`Rtnl::set_bucket`], if there is anything to undo.
    pub fn remove_bucket(&self, link: &LinkId) -> Result<()> {
        self.remove_queue(link, BUCKET)
    }

    /// Sends all that `link` receives through `ifb`. It shares a monitor's `clsact` queue, and no other.
    pub fn redirect_ingress(&self, link: &LinkId, ifb: &LinkId) -> Result<()> {
        let queue = self.0.execute(INGRESS.request(RTM_NEWQDISC, flag::CREATE | flag::EXCLUSIVE, link));
        if queue.is_err() && !self.has_clsact(link) {
            return queue.doing(|| format!("add an ingress queue to link {link}"));
        }

        // A selector with one key whose mask is zero matches every packet.
        let mut selector = [0; 32];
        selector[..3].copy_from_slice(&[TC_U32_TERMINAL, 0, 1]);
        let redirect = [0, 0, TC_ACT_STOLEN, 0, 0, TCA_EGRESS_REDIR, ifb.index].map(u32::to_ne_bytes).concat();
        let header = tcmsg(link, 0, INGRESS_FILTERS, FIRST_PRIORITY_ANY_PROTOCOL);
        let mut request = Message::new(RTM_NEWTFILTER, flag::CREATE | flag::EXCLUSIVE, &header);
        request.text(TCA_KIND, "u32").nest(TCA_OPTIONS, |options| {
            options.bytes(TCA_U32_SEL, &selector).nest(TCA_U32_ACT, |actions| {
                actions.nest(1, |action| {
                    action.text(TCA_ACT_KIND, "mirred").nest(TCA_ACT_OPTIONS, |options| {
                        options.bytes(TCA_MIRRED_PARMS, &redirect);
                    });
                });
            });
        });
        let filter = self.0.execute(request).inspect_err(|_| _ = self.remove_ingress(link));
        filter.doing(|| format!("redirect link {link} to {ifb} with a u32 filter and mirred"))
    }

    /// The indexes of the links to which `link` redirects what it receives; 0 for one that has been deleted.
    pub fn ingress_redirections(&self, link: &LinkId) -> Result<Vec<u32>> {
        let parse = |message: Payload<'_>| {
            let attributes = message.after(TCMSG_BYTES);
            attributes.get(TCA_KIND).filter(|kind| kind.text() == "u32")?;
            let action = attributes.descend(&[TCA_OPTIONS, TCA_U32_ACT, 1])?;
            action.get(TCA_ACT_KIND).filter(|kind| kind.text() == "mirred")?;
            action.descend(&[TCA_ACT_OPTIONS, TCA_MIRRED_PARMS])?.u32_at(MIRRED_IFINDEX_AT)
        };
        let request = Message::new(RTM_GETTFILTER, 0, &tcmsg(link, 0, INGRESS_FILTERS, 0));
        self.0.dump(request, parse).doing(|| format!("list the filters of link {link}"))
    }

    /// Undoes [`Rtnl::redirect_ingress`], if there is anything to undo.
    pub fn remove_ingress(&self, link: &LinkId) -> Result<()> {
        if !self.has_clsact(link) {
            return self.remove_queue(link, INGRESS);
        }
        let mut request =
            Message::new(RTM_DELTFILTER, 0, &tcmsg(link, 0, INGRESS_FILTERS, FIRST_PRIORITY_ANY_PROTOCOL));
        request.text(TCA_KIND, "u32");
        unless_other_queue(self.0.execute(request)).map(drop).doing(|| format!("remove the filter of link {link}"))
    }

    fn has_clsact(&self, link: &LinkId) -> bool {
        self.0.get(CLSACT.request(RTM_GETQDISC, flag::ECHO, link), |_| Some(())).is_ok()
    }

    pub(super) fn remove_queue(&self, link: &LinkId, slot: Slot) -> Result<()> {
        let removal = self.0.execute(slot.request(RTM_DELQDISC, 0, link));
        unless_other_queue(removal).map(drop).doing(|| format!("remove the {} queue of link {link}", slot.kind))
    }
}

/// Asked about a slot that is empty or holds another queue, the kernel says "invalid" as often as "not found".
fn unless_other_queue<T>(outcome: Result<T, OsError>) -> Result<Option<T>, OsError> {
    match outcome {
        Err(cause) if cause.errno == Errno::INVAL => Ok(None),
        other => other.or_missing(),
    }
}
