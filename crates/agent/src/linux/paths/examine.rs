//! Probing a sample of the peers once, beside a running agent or without one.

use std::time::{Duration, Instant};

use host::state::Store;
use ipnet::IpNet;
use kernel::{PingTap, Protocol, Rtnl};

use super::diagnosis::{Certainty, DEAD, Diagnosis, NARROW, diagnose};
use super::probe::{Answers, Question, Round, SMALL, Target, open_taps};
use crate::Result;
use crate::linux::saved::Saved;

const PATIENCE: Duration = Duration::from_millis(300);
/// One lost packet is no fault.
const ATTEMPTS: usize = 3;
/// With this many sizes in a step, three steps find any MTU up to a jumbo frame's.
const SIZES_PER_STEP: u16 = 22;
const MOST_STEPS: usize = 7;

/// One range that was probed.
#[derive(Debug)]
pub struct Examined {
    /// The range.
    pub range: IpNet,
    /// `None` if it answers at full size.
    pub diagnosis: Option<Diagnosis>,
}

/// Probes those of these ranges whose agents answer pings. `ports` may have one of TCP and one of UDP.
pub fn examine(store: &Store, ranges: &[IpNet], ports: &[(Protocol, u16)]) -> Result<Vec<Examined>> {
    let saved = Saved::read(store)?;
    let Some((saved, own, ours)) = saved.as_ref().and_then(|it| Some((it, it.own()?, it.annotation.as_ref()?))) else {
        return Ok(Vec::new());
    };
    let peers = saved.peers();
    let nodes = peers.others().filter(|it| it.ranges.iter().any(|it| ranges.contains(it)) && peers.fault(it).is_none());
    let targets = nodes.flat_map(|node| Target::all(&peers, ours, node)).filter(|it| ranges.contains(&it.range));
    let (mut round, taps) = (Round::new(targets), open_taps(&Rtnl::open()?, ours)?);
    for _ in 0..ATTEMPTS {
        exchange(&mut round, &taps, |target, answers| unanswered(target, answers, ports))?;
    }
    let mut stride = round.targets.iter().map(|(target, _)| target.mtu).max().unwrap_or(0);
    for _ in 0..MOST_STEPS {
        let found = |round: &Round| Vec::from_iter(round.targets.iter().map(|(_, answers)| answers.largest));
        let before = found(&round);
        stride = stride.div_ceil(SIZES_PER_STEP).max(1);
        exchange(&mut round, &taps, |target, answers| {
            let sizes = (answers.largest..target.mtu).step_by(stride.into()).skip(1).take(SIZES_PER_STEP.into());
            sizes.filter(|_| answers.largest > 0).map(Question::Pods).collect()
        })?;
        // An answer that is late or lost makes an MTU seem smaller, so the last step must find nothing more.
        if stride == 1 && found(&round) == before {
            break;
        }
    }
    let conclude = |(target, answers): &(Target, Answers)| {
        let diagnosis = diagnose(own, ours, target, answers);
        Examined { range: target.range, diagnosis: refine(diagnosis, target, answers, ports) }
    };
    Ok(round.targets.iter().map(conclude).collect())
}

fn unanswered(target: &Target, answers: &Answers, ports: &[(Protocol, u16)]) -> Vec<Question> {
    let questions = [
        (Question::Pods(SMALL), answers.largest == 0),
        (Question::Node, answers.largest == 0 && !answers.has_node),
        (Question::Pods(target.mtu), answers.largest < target.mtu),
    ];
    let ports = ports.iter().map(|&(protocol, port)| (Question::Port(protocol, port), !answers.has(protocol)));
    questions.into_iter().chain(ports).filter_map(|(question, is_open)| is_open.then_some(question)).collect()
}

/// Asks, and listens until there is nothing left to ask or the time is up.
fn exchange(round: &mut Round, taps: &[PingTap], choose: impl Fn(&Target, &Answers) -> Vec<Question>) -> Result<()> {
    round.ask(&choose);
    let deadline = Instant::now() + PATIENCE;
    while round.targets.iter().any(|(target, answers)| !choose(target, answers).is_empty())
        && let Some(left) = deadline.checked_duration_since(Instant::now())
    {
        PingTap::wait(taps, left);
        for tap in taps {
            while let Some((ping, _)) = tap.receive()? {
                if ping.is_reply {
                    round.note(&ping);
                }
            }
        }
    }
    Ok(())
}

/// Adds what only the further questions of an examination can show.
fn refine(
    diagnosis: Option<Diagnosis>,
    target: &Target,
    answers: &Answers,
    ports: &[(Protocol, u16)],
) -> Option<Diagnosis> {
    let (name, largest) = (format!("node {} ({})", target.node.name, target.range), answers.largest);
    let (reason, message) = match &diagnosis {
        Some(Diagnosis { reason: NARROW, .. }) => {
            let problem = format!("carries packets of at most {largest} bytes, and pods send {}", target.mtu);
            (NARROW, format!("the path to {name} {problem}; give every agent --mtu {largest}"))
        }
        None if answers.is_from_agent && !answers.is_refused => {
            let (protocol, port) = *ports.iter().find(|(protocol, _)| !answers.has(*protocol))?;
            let cure = if protocol == Protocol::Udp && target.is_tunnel() {
                "give every agent --vxlan-checksum-offload=false, since the network card may corrupt checksums"
            } else {
                "have the network between the nodes pass all protocols between pods' ranges, or give every agent \
                 --backend vxlan"
            };
            (
                DEAD,
                format!("{name} answers pings but not {} to port {port}; {cure}", protocol.to_string().to_uppercase()),
            )
        }
        _ => return diagnosis,
    };
    Some(Diagnosis { reason, message, certainty: Certainty::Broken })
}
