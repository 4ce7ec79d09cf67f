//! Running a program within limits, with no thread of its own.

use std::fs;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command};
use std::time::Instant;

use cni::{AttachmentId, Result};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, ioctl_fionbio};
use rustix::process::{Pid, PidfdFlags, Signal, kill_process_group, pidfd_open};

use crate::sys::{Ended, Ending, KEPT_LOG_BYTES, MAX_OUTPUT_BYTES};

/// The most that a pipe holds, unless it is enlarged by root.
const PIPE_BYTES: u64 = 1 << 20;

/// A group of its own can be killed whole, and is spared the Ctrl-C that leads to the very DEL it is making.
pub fn prepare(command: &mut Command) -> Result<()> {
    command.process_group(0);
    Ok(())
}

/// Feeds a child whose streams are pipes, and collects what it prints until it ends or must be ended.
pub fn supervise(mut child: Child, input: &[u8], deadline: Instant) -> io::Result<Ended> {
    // With room for a usual result, one read takes it all.
    let (mut stdout, mut stderr) = (Vec::with_capacity(4096), Vec::new());
    let cut_short = exchange(&mut child, input, deadline, &mut stdout, &mut stderr);
    if !matches!(cut_short, Ok(None)) {
        let _ = kill_process_group(Pid::from_child(&child), Signal::KILL);
        // It may have left its group.
        let _ = child.kill();
    }
    let status = child.wait()?;
    Ok(Ended { how: cut_short?.unwrap_or(Ending::Exited(status)), stdout, stderr })
}

/// It waits for the process and not for its pipes, which a daemon that it has started may keep open.
fn exchange(
    child: &mut Child,
    mut input: &[u8],
    deadline: Instant,
    stdout: &mut Vec<u8>,
    stderr: &mut Vec<u8>,
) -> io::Result<Option<Ending>> {
    let process = pidfd_open(Pid::from_child(child), PidfdFlags::empty())?;
    let (mut feed, mut answer, mut log) = (child.stdin.take(), child.stdout.take(), child.stderr.take());
    [fd(&feed), fd(&answer), fd(&log)].into_iter().flatten().try_for_each(|pipe| ioctl_fionbio(pipe, true))?;
    loop {
        match feed.as_mut().map(|pipe| pipe.write(input)) {
            Some(Ok(length)) if length < input.len() => input = &input[length..],
            Some(Err(cause)) if cause.kind() == ErrorKind::WouldBlock => {}
            // If it does not read its input, its answer tells us why.
            _ => feed = None,
        }
        let Some(left) = deadline.checked_duration_since(Instant::now()) else { return Ok(Some(Ending::TimedOut)) };
        let readable =
            [Some(process.as_fd()), fd(&answer), fd(&log)].into_iter().flatten().map(|it| (it, PollFlags::IN));
        let waits = readable.chain(fd(&feed).map(|it| (it, PollFlags::OUT)));
        let mut waits: Vec<_> = waits.map(|(it, flags)| PollFd::from_borrowed_fd(it, flags)).collect();
        match poll(&mut waits, Timespec::try_from(left).ok().as_ref()) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(errno) => return Err(errno.into()),
        }
        let has_exited = !waits[0].revents().is_empty();
        drain(&mut answer, stdout)?;
        drain(&mut log, stderr)?;
        stderr.drain(..stderr.len().saturating_sub(KEPT_LOG_BYTES));
        if stdout.len() > MAX_OUTPUT_BYTES {
            return Ok(Some(Ending::TooTalkative));
        }
        if has_exited {
            return Ok(None);
        }
    }
}

fn fd(pipe: &Option<impl AsFd>) -> Option<BorrowedFd<'_>> {
    pipe.as_ref().map(AsFd::as_fd)
}

/// Reads what is there, and closes a pipe that has ended.
fn drain(pipe: &mut Option<impl Read>, into: &mut Vec<u8>) -> io::Result<()> {
    match pipe.as_mut().map(|pipe| pipe.take(PIPE_BYTES).read_to_end(into)) {
        Some(Ok(length)) if (length as u64) < PIPE_BYTES => *pipe = None,
        Some(Err(cause)) if cause.kind() != ErrorKind::WouldBlock => return Err(cause),
        _ => {}
    }
    Ok(())
}

/// Whether some process is making this attachment. A plugin outlives a runtime that is killed.
pub fn is_being_added(id: &AttachmentId) -> Result<bool> {
    let marks =
        ["CNI_COMMAND=ADD".into(), format!("CNI_CONTAINERID={}", id.container_id), format!("CNI_IFNAME={}", id.ifname)];
    let has_marks = |environment: Vec<u8>| {
        marks.iter().all(|mark: &String| environment.split(|byte| *byte == 0).any(|entry| entry == mark.as_bytes()))
    };
    let own = std::process::id().to_string();
    let processes = fs::read_dir("/proc").into_iter().flatten().flatten();
    let is_other = |name: &str| name.starts_with(|c: char| c.is_ascii_digit()) && name != own;
    let mut others = processes.filter(|process| process.file_name().to_str().is_some_and(is_other));
    Ok(others.any(|process| fs::read(process.path().join("environ")).is_ok_and(has_marks)))
}

pub fn is_executable(path: &Path) -> Result<bool> {
    Ok(path.metadata().is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0))
}
