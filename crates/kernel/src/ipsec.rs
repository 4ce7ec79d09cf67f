//! Whether anyone uses IPsec in the calling thread's namespace.

use rustix::io::Errno;

use crate::error::{Attempt, Result};
use crate::netlink::{Message, Payload, Socket};

const XFRM_MSG_GETSPDINFO: u16 = 0x25;
const XFRMA_SPD_INFO: u16 = 1;

/// Whether there is a policy for packets that arrive, leave or are forwarded. Those of single sockets do not count.
pub fn has_policies() -> Result<bool> {
    let action = || "count the IPsec policies".into();
    let socket = match Socket::open(Some(rustix::net::netlink::XFRM)) {
        Err(Errno::PROTONOSUPPORT) => return Ok(false),
        opened => opened.doing(action)?,
    };
    let parse = |message: Payload<'_>| Some(message.after(4).get(XFRMA_SPD_INFO)?.array_at(0)? != [0; 12]);
    socket.get(Message::new(XFRM_MSG_GETSPDINFO, 0, &[0; 4]), parse).doing(action)
}
