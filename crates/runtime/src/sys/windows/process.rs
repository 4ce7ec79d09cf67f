//! Running a program within limits. Its pipes cannot be polled here, so each has a thread.

use std::io::{self, Read, Write};
use std::path::Path;
use std::process::{Child, Command};
use std::sync::mpsc::{self, RecvTimeoutError, SyncSender};
use std::thread;
use std::time::{Duration, Instant};

use cni::{AttachmentId, Result};
use hcn::Job;

use crate::sys::{Ended, Ending, KEPT_LOG_BYTES, MAX_OUTPUT_BYTES};

const POLL: Duration = Duration::from_millis(2);
/// How long after its exit a program's last output may arrive, if a daemon that it has started keeps its pipes open.
const LINGER: Duration = Duration::from_millis(500);

enum Chunk {
    Answer(Vec<u8>),
    Log(Vec<u8>),
}

pub fn prepare(_: &mut Command) -> Result<()> {
    Ok(())
}

/// Feeds a child whose streams are pipes, and collects what it prints until it ends or must be ended.
pub fn supervise(mut child: Child, input: &[u8], deadline: Instant) -> io::Result<Ended> {
    let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
    // A plugin starts nothing before it has read its input. One that has exited already can join no job.
    let job = Job::of(&child).ok();
    let cut_short = exchange(&mut child, input, deadline, &mut stdout, &mut stderr);
    match cut_short {
        Ok(None) => job.map_or(Ok(()), Job::release)?,
        _ => drop((child.kill(), job)),
    }
    let status = child.wait()?;
    Ok(Ended { how: cut_short?.unwrap_or(Ending::Exited(status)), stdout, stderr })
}

fn exchange(
    child: &mut Child,
    input: &[u8],
    deadline: Instant,
    stdout: &mut Vec<u8>,
    stderr: &mut Vec<u8>,
) -> io::Result<Option<Ending>> {
    let (sender, chunks) = mpsc::sync_channel(1);
    let (feed, input) = (child.stdin.take(), input.to_vec());
    thread::Builder::new().spawn(move || feed.map(|mut pipe| pipe.write_all(&input)))?;
    child.stdout.take().map_or(Ok(()), |pipe| relay(pipe, Chunk::Answer, sender.clone()))?;
    child.stderr.take().map_or(Ok(()), move |pipe| relay(pipe, Chunk::Log, sender))?;
    let mut exited = None;
    loop {
        match chunks.recv_timeout(POLL) {
            Ok(Chunk::Answer(bytes)) => stdout.extend(bytes),
            Ok(Chunk::Log(bytes)) => stderr.extend(bytes),
            Err(RecvTimeoutError::Disconnected) if exited.is_some() => return Ok(None),
            Err(RecvTimeoutError::Disconnected) => thread::sleep(POLL),
            Err(RecvTimeoutError::Timeout) => {}
        }
        stderr.drain(..stderr.len().saturating_sub(KEPT_LOG_BYTES));
        exited = exited.or(child.try_wait()?.map(|_| Instant::now()));
        match exited {
            _ if stdout.len() > MAX_OUTPUT_BYTES => return Ok(Some(Ending::TooTalkative)),
            Some(when) if when.elapsed() > LINGER => return Ok(None),
            None if Instant::now() > deadline => return Ok(Some(Ending::TimedOut)),
            _ => {}
        }
    }
}

fn relay(mut pipe: impl Read + Send + 'static, label: fn(Vec<u8>) -> Chunk, to: SyncSender<Chunk>) -> io::Result<()> {
    let pump = move || {
        let mut buffer = vec![0; 64 << 10];
        while let Ok(length @ 1..) = pipe.read(&mut buffer)
            && to.send(label(buffer[..length].to_vec())).is_ok()
        {}
    };
    thread::Builder::new().spawn(pump).map(drop)
}

/// A plugin's job ends with the runtime that started it.
pub fn is_being_added(_: &AttachmentId) -> Result<bool> {
    Ok(false)
}

pub fn is_executable(path: &Path) -> Result<bool> {
    Ok(files::is_executable(path))
}
