//! Which links get the programs, and putting them there.
//!
//! A served packet skips whatever else is on its links. So a link with anyone else's program, filter or queue gets none.

use host::state::HOST_LINK_PREFIX;
use kernel::bpf::{Direction, Program, tcx};
use kernel::{Filter, Link, LinkId, Rtnl};

use super::programs::{PREFIX, Programs};
use crate::{TUNNEL, Underlay};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Pod,
    Tunnel,
    Uplink,
}

/// How a program is attached.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hook {
    Tcx,
    Tc,
}

impl Hook {
    /// The best that this kernel has.
    pub fn find() -> Self {
        if tcx::is_available() { Self::Tcx } else { Self::Tc }
    }

    pub fn name(self) -> &'static str {
        if self == Self::Tcx { "tcx" } else { "tc" }
    }
}

/// One of our programs on a link. It may be an earlier agent's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Attached {
    hook: Hook,
    direction: Direction,
    pub id: u32,
}

/// A link, and what is on it.
#[derive(Clone, Debug)]
pub struct Surveyed {
    pub link: Link,
    pub ours: Vec<Attached>,
    /// The ids of all its programs under tcx, for each direction.
    tcx: [Vec<u32>; 2],
    is_shared: bool,
    has_queue: bool,
}

/// Reads every link. `known` are the ids of our programs.
pub fn survey(rtnl: &Rtnl, hook: Hook, known: &[u32]) -> kernel::Result<Vec<Surveyed>> {
    let (qdiscs, mut all) = (rtnl.qdiscs()?, Vec::new());
    let is_ours = |id: u32| known.contains(&id) || Program::name_of(id).is_some_and(|name| name.starts_with(PREFIX));
    for link in rtnl.links()? {
        let its = || qdiscs.iter().filter(|qdisc| qdisc.link == link.id.index);
        let has_queue = its().any(|qdisc| qdisc.is_root && qdisc.kind != "noqueue");
        let [mut is_shared, has_clsact] = ["ingress", "clsact"].map(|kind| its().any(|qdisc| qdisc.kind == kind));
        let (mut ours, tcx) = (Vec::new(), read_tcx(&link.id, hook)?);
        for (direction, ids) in Direction::BOTH.into_iter().zip(&tcx) {
            let filters = if has_clsact { rtnl.filters(&link.id, direction)? } else { Vec::new() };
            let programs =
                ids.iter().map(|id| (Hook::Tcx, if is_ours(*id) { Filter::Ours(*id) } else { Filter::Foreign }));
            for (hook, found) in programs.chain(filters.into_iter().map(|filter| (Hook::Tc, filter))) {
                match found {
                    Filter::Ours(id) => ours.push(Attached { hook, direction, id }),
                    Filter::Foreign => is_shared = true,
                }
            }
        }
        all.push(Surveyed { link, ours, tcx, is_shared, has_queue });
    }
    Ok(all)
}

fn read_tcx(link: &LinkId, hook: Hook) -> kernel::Result<[Vec<u32>; 2]> {
    match hook {
        Hook::Tcx => Ok([tcx::programs(link, Direction::Ingress)?, tcx::programs(link, Direction::Egress)?]),
        Hook::Tc => Ok(Default::default()),
    }
}

impl Surveyed {
    /// `None` if no packet between pods crosses it.
    pub fn role(&self, underlay: &Underlay) -> Option<Role> {
        let Link { id, kind, master, .. } = &self.link;
        if id.index == underlay.uplink.index {
            Some(Role::Uplink)
        } else if id.name == TUNNEL && underlay.encapsulation.tunnel().is_some() {
            Some(Role::Tunnel)
        } else {
            // One with no carrier is in the middle of its ADD.
            let is_routed = kind == "veth" && master.is_none() && self.link.has_carrier();
            (is_routed && id.name.starts_with(HOST_LINK_PREFIX)).then_some(Role::Pod)
        }
    }

    /// Why it must be left alone, if it must.
    pub fn obstacle(&self, role: Role) -> Option<&'static str> {
        if self.link.mac.is_none() {
            Some("it is not Ethernet")
        } else if self.has_queue && role != Role::Uplink {
            Some("it has a bandwidth limit or another queue")
        } else if self.is_shared {
            Some("it has a bandwidth limit, or another program's filter")
        } else {
            None
        }
    }

    /// Whether a program has come or gone under tcx, of which the kernel sends no event.
    pub fn has_changed(&self, hook: Hook) -> kernel::Result<bool> {
        Ok(read_tcx(&self.link.id, hook)? != self.tcx)
    }

    /// Whether it has exactly these programs.
    pub fn has(&self, programs: &Programs, role: Option<Role>) -> bool {
        let wanted = role.into_iter().flat_map(|role| Direction::BOTH.map(|it| programs.get(role, it).id));
        self.ours.iter().map(|it| it.id).eq(wanted)
    }

    /// Gives it exactly those. Packets take the kernel's path meanwhile.
    pub fn give(&self, rtnl: &Rtnl, hook: Hook, programs: &Programs, role: Option<Role>) -> kernel::Result<()> {
        let Some(role) = role else { return self.detach(rtnl, |_| true) };
        for direction in Direction::BOTH {
            match hook {
                Hook::Tcx => tcx::attach(&self.link.id, direction, programs.get(role, direction))?,
                Hook::Tc => rtnl.set_bpf_filter(&self.link.id, direction, programs.get(role, direction))?,
            }
        }
        // A filter has taken the place of the last.
        self.detach(rtnl, |it| it.hook != hook || hook == Hook::Tcx && it.id != programs.get(role, it.direction).id)
    }

    pub fn detach(&self, rtnl: &Rtnl, is_unwanted: impl Fn(&&Attached) -> bool) -> kernel::Result<()> {
        self.ours.iter().filter(is_unwanted).try_for_each(|it| match it.hook {
            Hook::Tcx => tcx::detach(&self.link.id, it.direction, it.id),
            Hook::Tc => rtnl.remove_bpf_filter(&self.link.id, it.direction),
        })
    }
}
