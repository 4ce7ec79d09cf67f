//! Attaching BPF programs as filters of a `clsact` queue, and finding out what else is on a link.

use libc::{RTM_DELTFILTER, RTM_GETQDISC, RTM_GETTFILTER, RTM_NEWQDISC, RTM_NEWTFILTER, TCA_KIND, TCA_OPTIONS};

use super::Rtnl;
use super::link::LinkId;
use super::tc::{ANY_PROTOCOL, CLSACT, INGRESS_FILTERS, ROOT, TCMSG_BYTES, tcmsg};
use crate::bpf::{Direction, Program};
use crate::error::{Attempt, Result};
use crate::netlink::{Message, Payload, flag};

const EGRESS_FILTERS: u32 = 0xffff_fff3;
/// Far from the small numbers that people choose, and from those that the kernel gives out.
const PRIORITY: u32 = 28791;
const HANDLE: u32 = 1;
const NAME: &str = "podwire";
const TCA_BPF_FD: u16 = 6;
const TCA_BPF_NAME: u16 = 7;
const TCA_BPF_FLAGS: u16 = 8;
const TCA_BPF_ID: u16 = 11;
const DIRECT_ACTION: u32 = 1;

/// A queueing discipline.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Qdisc {
    /// The index of its link.
    pub link: u32,
    /// Its name, as `tc` has it.
    pub kind: String,
    /// Whether all that the link sends goes through it.
    pub is_root: bool,
}

/// A filter of a `clsact` queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Filter {
    /// One that [`Rtnl::set_bpf_filter`] has made, with the id of its program.
    Ours(u32),
    /// Any other.
    Foreign,
}

fn parent(direction: Direction) -> u32 {
    if direction == Direction::Ingress { INGRESS_FILTERS } else { EGRESS_FILTERS }
}

fn about_ours(kind: u16, flags: u16, link: &LinkId, direction: Direction) -> Message {
    let mut request = Message::new(kind, flags, &tcmsg(link, HANDLE, parent(direction), PRIORITY << 16 | ANY_PROTOCOL));
    request.text(TCA_KIND, "bpf");
    request
}

impl Rtnl {
    /// The queues of every link.
    pub fn qdiscs(&self) -> Result<Vec<Qdisc>> {
        let parse = |message: Payload<'_>| {
            let kind = message.after(TCMSG_BYTES).get(TCA_KIND)?.text();
            Some(Qdisc { link: message.u32_at(4)?, kind, is_root: message.u32_at(12)? == ROOT })
        };
        self.0.dump(Message::new(RTM_GETQDISC, 0, &[0; TCMSG_BYTES]), parse).doing(|| "list the links' queues".into())
    }

    /// The filters of a link that has a `clsact` queue.
    pub fn filters(&self, link: &LinkId, direction: Direction) -> Result<Vec<Filter>> {
        let parse = |message: Payload<'_>| {
            // Each priority is listed first, with no handle.
            message.u32_at(8).filter(|handle| *handle != 0)?;
            let options = message.after(TCMSG_BYTES).get(TCA_OPTIONS).unwrap_or_default();
            let is_ours = message.u32_at(16)? >> 16 == PRIORITY
                && options.get(TCA_BPF_NAME).is_some_and(|name| name.text() == NAME);
            let id = options.get(TCA_BPF_ID).and_then(Payload::u32).filter(|_| is_ours);
            Some(id.map_or(Filter::Foreign, Filter::Ours))
        };
        let request = Message::new(RTM_GETTFILTER, 0, &tcmsg(link, 0, parent(direction), 0));
        self.0.dump(request, parse).doing(|| format!("list the filters of link {link}"))
    }

    /// Has a program see a link's packets, in place of any that was set before.
    pub fn set_bpf_filter(&self, link: &LinkId, direction: Direction, program: &Program) -> Result<()> {
        let queue = self.0.execute(CLSACT.request(RTM_NEWQDISC, flag::CREATE | flag::EXCLUSIVE, link));
        queue.or_existing().doing(|| format!("add a clsact queue to link {link} (module sch_ingress)"))?;
        let mut request = about_ours(RTM_NEWTFILTER, flag::CREATE, link, direction);
        request.nest(TCA_OPTIONS, |options| {
            options.u32(TCA_BPF_FD, program.descriptor()).text(TCA_BPF_NAME, NAME).u32(TCA_BPF_FLAGS, DIRECT_ACTION);
        });
        self.0.execute(request).doing(|| format!("add a filter to link {link} (module cls_bpf)"))
    }

    /// Undoes [`Rtnl::set_bpf_filter`]. The queue goes with its last filter.
    pub fn remove_bpf_filter(&self, link: &LinkId, direction: Direction) -> Result<()> {
        let removal = self.0.execute(about_ours(RTM_DELTFILTER, 0, link, direction)).or_missing();
        removal.doing(|| format!("remove a filter of link {link}"))?;
        if self.filters(link, Direction::Ingress)?.is_empty() && self.filters(link, Direction::Egress)?.is_empty() {
            self.remove_queue(link, CLSACT)?;
        }
        Ok(())
    }
}
