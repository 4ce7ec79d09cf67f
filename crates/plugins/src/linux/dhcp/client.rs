//! Exchanges with the servers on one pod's link.

use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

use kernel::{BootpPort, Link, LinkChange, Mac, Rtnl, Station};
use store::{Result, Sandbox};

use super::flags::Manners;
use super::lease::Tenant;
use super::message::{Answer, Question, Sender, Terms};

/// A link that has just come up tends to lose the first message.
const FIRST_RESEND: Duration = Duration::from_millis(250);
/// How often a wait looks whether it is still wanted.
const GLANCE: Duration = Duration::from_millis(100);
const LEAST_WAIT: Duration = Duration::from_millis(1);

/// It keeps the pod's namespace alive, and so must not be held between exchanges.
pub struct Client<'a> {
    rtnl: Rtnl,
    port: BootpPort,
    link: Link,
    tenant: &'a Tenant,
    manners: Manners,
}

/// How long to go on asking.
#[derive(Clone, Copy)]
pub struct Patience<'a> {
    pub until: Instant,
    pub is_called_off: &'a dyn Fn() -> bool,
}

impl Patience<'_> {
    fn is_over(&self) -> bool {
        Instant::now() >= self.until || (self.is_called_off)()
    }
}

impl<'a> Client<'a> {
    /// `None` if the pod or its link has gone.
    pub fn open(sandbox: &Sandbox, tenant: &'a Tenant, manners: Manners) -> Result<Option<Self>> {
        let Some(namespace) = sandbox.open()? else { return Ok(None) };
        namespace.enter(|| {
            let rtnl = Rtnl::open()?;
            let Some(link) = rtnl.link(&tenant.id.ifname)? else { return Ok(None) };
            Ok(Some(Self { port: BootpPort::open(&link.id)?, rtnl, link, tenant, manners }))
        })?
    }

    pub fn change_link(&self, change: LinkChange) -> Result<()> {
        Ok(self.rtnl.change_link(&self.link.id, change)?)
    }

    /// Gets a new lease, of `wanted` if a server agrees. `None` if none answers in time.
    pub fn acquire(&self, wanted: Option<Ipv4Addr>, patience: Patience<'_>) -> Result<Option<(Terms, Mac)>> {
        while !patience.is_over() {
            let sender = self.sender()?;
            let Some((Answer::Offer(offer), _)) =
                self.ask(&sender, Question::Discover(wanted), Station::ALL, patience)?
            else {
                break;
            };
            let accept = Question::Accept { address: offer.address.addr(), server: offer.server };
            let briefly =
                Patience { until: patience.until.min(Instant::now() + self.manners.reply_timeout), ..patience };
            match self.ask(&sender, accept, Station::ALL, briefly)? {
                Some((Answer::Grant(terms), via)) => return Ok(Some((terms, via))),
                // A server that offers what it then refuses must not make us spin.
                _ => std::thread::sleep(FIRST_RESEND),
            }
        }
        Ok(None)
    }

    /// Asks for more time.
    pub fn extend(&self, address: Ipv4Addr, to: Station, patience: Patience<'_>) -> Result<Option<(Answer, Mac)>> {
        self.ask(&self.sender()?, Question::Extend(address), to, patience)
    }

    /// Gives an address back. Servers do not answer this.
    pub fn release(&self, address: Ipv4Addr, to: Station) -> Result<()> {
        Ok(self.port.send(address, to, &self.sender()?.encode(Question::Release { address, server: to.address }))?)
    }

    fn sender(&self) -> Result<Sender<'a>> {
        let Mac([_, _, random @ ..]) = kernel::random_mac()?;
        // An ipvlan link gets no unicast for an address that it does not have yet.
        let wants_broadcast = self.manners.broadcast || self.link.kind == "ipvlan";
        let mac = self.link.mac.unwrap_or(Mac([0; 6]));
        Ok(Sender { mac, exchange: u32::from_ne_bytes(random), wants_broadcast, options: &self.tenant.options })
    }

    /// Repeats a question, ever more slowly, until an answer fits it.
    fn ask(
        &self,
        sender: &Sender<'_>,
        question: Question,
        to: Station,
        patience: Patience<'_>,
    ) -> Result<Option<(Answer, Mac)>> {
        let fits = |answer: &Answer| match (question, answer) {
            (Question::Discover(_), answer) => matches!(answer, Answer::Offer(_)),
            (Question::Accept { address, .. } | Question::Extend(address), Answer::Grant(terms)) => {
                terms.address.addr() == address
            }
            (_, answer) => *answer == Answer::Refusal,
        };
        let (message, mut pause, mut resend_at) = (sender.encode(question), FIRST_RESEND, Instant::now());
        while !patience.is_over() {
            if Instant::now() >= resend_at {
                self.port.send(question.source(), to, &message)?;
                resend_at = Instant::now() + pause;
                pause = (pause * 2).min(self.manners.longest_resend).max(FIRST_RESEND);
            }
            let wait = resend_at.saturating_duration_since(Instant::now()).clamp(LEAST_WAIT, GLANCE);
            if let Some((bytes, via)) = self.port.receive(wait)?
                && let Some(answer) = sender.decode(&bytes).filter(fits)
            {
                return Ok(Some((answer, via)));
            }
        }
        Ok(None)
    }
}
