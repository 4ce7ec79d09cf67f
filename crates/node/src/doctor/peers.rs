//! The way to other nodes' pods: the route, real probes, and the path's MTU.
//!
//! A probe goes between addresses that the two nodes hold in their pod ranges, and so takes the pods' own path.

use std::net::IpAddr;
use std::time::Duration;

use address::step;
use kernel::{Echo, IpFamily, Link, Protocol};

use super::scene::Peer;
use super::{Outcome, Report, Scene, in_parallel, quoted};

const PATIENCE: Duration = Duration::from_millis(450);
const SMALL: u32 = 100;
/// With this many sizes in a round, three rounds find any MTU up to a jumbo frame's.
const SIZES_PER_ROUND: u32 = 22;

pub fn check(scene: &Scene, report: &mut Report) -> Outcome {
    if scene.peers.is_empty() {
        let is_known = scene.agent.is_some() || !scene.options.cluster_cidr.is_empty();
        return if is_known {
            report.conclude("there are none".into())
        } else {
            Err("other nodes are not known here; give --cluster-cidr".into())
        };
    }
    let mut routed = Vec::new();
    for peer in &scene.peers {
        let route = scene.route_to(step(peer.range.network(), 1));
        match (route.and_then(|route| scene.link_of(route)), &peer.link) {
            (Some(link), None) => routed.push((peer, link)),
            (Some(link), Some(wanted)) if link.id.name == *wanted && route.is_some_and(|it| it.is_ours) => {
                routed.push((peer, link))
            }
            _ => {
                let rival = route.filter(|route| !route.is_ours && peer.range.contains(&route.destination));
                let cure = rival.map_or("podwire repair".into(), |it| {
                    format!("ip route delete {} metric {}", it.destination, it.metric)
                });
                report.fault(
                    format!(
                        "the route to {} of node {} is {}",
                        peer.range,
                        peer.name,
                        if rival.is_some() { "someone else's" } else { "missing" }
                    ),
                    cure,
                );
            }
        }
    }
    let sample = fastrand::choose_multiple(routed, scene.options.sample);
    let probed = in_parallel(sample.iter().copied(), |(peer, link)| {
        let mut own = Report { check: report.check, findings: Vec::new() };
        let is_sound = probe(scene, peer, link, &mut own).unwrap_or_else(|cause| {
            own.skip(cause.to_string());
            false
        });
        (is_sound, own.findings)
    });
    let sound = probed.iter().filter(|(is_sound, _)| *is_sound).count();
    report.findings.extend(probed.into_iter().flat_map(|(_, findings)| findings));
    report.conclude(format!(
        "{} ranges have their route, and {sound} of the {} probed answer at full size",
        scene.peers.len(),
        sample.len()
    ))
}

/// Returns whether the path was shown to be sound.
fn probe(scene: &Scene, peer: &Peer, link: &Link, report: &mut Report) -> Result<bool, Box<dyn std::error::Error>> {
    let (name, family) = (format!("node {} ({})", peer.name, peer.range), IpFamily::of(peer.range.addr()));
    let in_own_range = |it: &IpAddr| IpFamily::of(*it) == family && scene.ranges.iter().any(|range| range.contains(it));
    let from = scene.addresses.iter().map(|it| it.net.addr()).filter(in_own_range).min();
    let from = from.ok_or_else(|| {
        format!("{name} was not probed: this node holds no {family} address of its range before it has a pod")
    })?;
    if peer.is_windows {
        return Err(format!("{name} was not probed: Windows holds no address of its range that answers").into());
    }
    // A tunnel has the first address of a range, and the pods' gateway the second.
    let echoes = [0, 1].map(|offset| Echo { from, to: step(peer.range.network(), offset), patience: PATIENCE });
    let answered = in_parallel(echoes, |echo| {
        retried(|| Ok(echo.largest_answered(&[SMALL])?.is_some())).map(|it| it.then_some(echo))
    });
    let Some(echo) = answered.into_iter().collect::<Result<Vec<_>, _>>()?.into_iter().flatten().next() else {
        return report_silence(scene, &name, link, report).map(|()| false);
    };

    let mtu =
        scene.key("mtu").as_u64().and_then(|mtu| mtu.try_into().ok()).filter(|mtu| *mtu > SMALL).unwrap_or(link.mtu);
    if let Some(theirs) = peer.mtu.filter(|theirs| *theirs != mtu) {
        report.warn(
            format!("pods here have an MTU of {mtu}, and those of {name} {theirs}"),
            format!("give every agent --mtu {}", mtu.min(theirs)),
        );
    }
    let mtu = peer.mtu.map_or(mtu, |theirs| theirs.min(mtu));
    let (knocks, largest) = std::thread::scope(|scope| {
        let knock = |protocol| retried(|| echo.is_answered(protocol)).map(|is_answered| (protocol, is_answered));
        let knocks = scope.spawn(move || in_parallel([Protocol::Tcp, Protocol::Udp], knock));
        let largest = path_mtu(&echo, mtu);
        (knocks.join().unwrap_or_default(), largest)
    });
    for (protocol, _) in
        knocks.into_iter().collect::<Result<Vec<_>, _>>()?.into_iter().filter(|(_, is_answered)| !is_answered)
    {
        let checksums = match link.id.name.as_str() {
            agent::TUNNEL => ", or give every agent --vxlan-checksum-offload=false".into(),
            name if link.kind == "vxlan" => format!(", or try: ethtool -K {} tx-checksum-ip-generic off", quoted(name)),
            _ => String::new(),
        };
        report.fault(
            format!("{name} answers pings but not {protocol} to {}", echo.to),
            format!("run `podwire doctor` there for a firewall{checksums}"),
        );
    }
    if let Some(largest) = Some(largest?).filter(|largest| *largest < mtu) {
        let cure = if scene.agent.is_some() {
            format!("give every agent --mtu {largest}")
        } else {
            format!("set the pods' MTU to {largest}")
        };
        report.fault(
            format!("the path to {name} carries packets of at most {largest} bytes, and pods send {mtu}"),
            cure + ", and recreate the pods",
        );
    }
    Ok(report.findings.is_empty())
}

fn report_silence(scene: &Scene, name: &str, link: &Link, report: &mut Report) -> Outcome {
    let has_tunnel = scene.links.iter().any(|link| link.kind == "vxlan");
    let cure = match link.vxlan {
        Some(tunnel) => format!("open UDP port {} between the nodes, and run `podwire doctor` there", tunnel.port),
        None if has_tunnel => "give every agent --backend vxlan, since the network may drop pods' addresses".into(),
        // With routes alone, a node that has no pod has nothing that could answer.
        None => {
            report.warn(
                format!("{name} does not answer through link {}", link.id.name),
                "if it has pods, see whether the network drops their addresses",
            );
            return Ok(());
        }
    };
    report.fault(format!("{name} does not answer through link {}", link.id.name), cure);
    Ok(())
}

/// The largest packet up to `mtu` that gets there and back.
fn path_mtu(echo: &Echo, mtu: u32) -> kernel::Result<u32> {
    if echo.largest_answered(&[mtu, mtu])?.is_some() {
        return Ok(mtu);
    }
    // The first passes, and the second is the least that may not.
    let (mut passes, mut fails) = (SMALL, mtu + 1);
    while fails - passes > 1 {
        let stride = (fails - passes).div_ceil(SIZES_PER_ROUND);
        passes =
            echo.largest_answered(&Vec::from_iter((passes..fails).step_by(stride as usize).skip(1)))?.unwrap_or(passes);
        fails = fails.min(passes + stride);
    }
    Ok(passes)
}

/// One lost packet is no fault.
fn retried(attempt: impl Fn() -> kernel::Result<bool>) -> kernel::Result<bool> {
    Ok(attempt()? || attempt()?)
}
