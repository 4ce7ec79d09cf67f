//! Attaching programs to a link without a queueing discipline, as Linux 6.6 and later can.
//!
//! They stay when their loader has gone. A change keeps every link of the machine locked for some milliseconds.

use rustix::io::Errno;

use super::{Attributes, Command, Direction, Program};
use crate::LinkId;
use crate::error::{Attempt, Result};

const MOST_PROGRAMS: usize = 64;
const BEFORE: u32 = 1 << 3;
const AFTER: u32 = 1 << 4;
const BY_ID: u32 = 1 << 5;

fn attach_type(direction: Direction) -> u32 {
    if direction == Direction::Ingress { 46 } else { 47 }
}

/// Whether the kernel has tcx, and lets us use it.
pub fn is_available() -> bool {
    query(&LinkId::loopback(), Direction::Ingress).is_ok()
}

/// The ids of a link's programs, in their order. A link that has gone has none.
pub fn programs(link: &LinkId, direction: Direction) -> Result<Vec<u32>> {
    let found = query(link, direction).or_missing().doing(|| format!("list the BPF programs of link {link}"))?;
    Ok(found.unwrap_or_default().0)
}

/// With the number of changes so far.
fn query(link: &LinkId, direction: Direction) -> Result<(Vec<u32>, [u8; 8]), Errno> {
    let (mut ids, mut attributes) = ([0_u32; MOST_PROGRAMS], Attributes::default());
    attributes.u32(0, link.index).u32(4, attach_type(direction)).pointer(16, ids.as_mut_ptr());
    // SAFETY: there is room for as many ids as is said.
    unsafe { attributes.u32(24, MOST_PROGRAMS as u32).call(Command::Query) }?;
    Ok((ids[..attributes.u32_at(24) as usize].into(), std::array::from_fn(|position| attributes.0[56 + position])))
}

/// Adds a program after any others.
pub fn attach(link: &LinkId, direction: Direction, program: &Program) -> Result<()> {
    let mut attributes = Attributes::default();
    attributes.u32(0, link.index).u32(4, program.descriptor()).u32(8, attach_type(direction));
    // SAFETY: there are no pointers.
    unsafe { attributes.call(Command::Attach) }.or_existing().doing(|| format!("attach a BPF program to link {link}"))
}

/// Removes a program, if it is there.
///
/// Opening it by its id would take `CAP_SYS_ADMIN`. So it is named by its place, on condition that none has moved.
pub fn detach(link: &LinkId, direction: Direction, id: u32) -> Result<()> {
    let remove = || {
        let ((ids, revision), mut attributes) = (query(link, direction)?, Attributes::default());
        attributes.u32(0, link.index).u32(8, attach_type(direction)).bytes(24, &revision);
        match ids.iter().position(|it| *it == id) {
            None => return Ok(0),
            Some(0) => attributes.u32(12, BEFORE),
            Some(place) => attributes.u32(12, AFTER | BY_ID).u32(20, ids[place - 1]),
        };
        // SAFETY: there are no pointers.
        unsafe { attributes.call(Command::Detach) }
    };
    remove().or_missing().map(drop).doing(|| format!("detach BPF program {id} from link {link}"))
}
