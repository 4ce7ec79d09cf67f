//! `podwire answer`: what `check`, `trace` and `flows` run in an agent's pod.

use std::io;
use std::time::{Duration, Instant};
use std::{process, thread};

use anyhow::Result;
use clap::Args;
use doctor::flows::{POLL, Watcher};
use inspect::protocol::{Question, VERSION};
use serde_json::json;

use crate::commands::node_flags::FolderFlags;
use crate::output;

/// Answer a question of another podwire command
#[derive(Debug, Args)]
pub struct Answer {
    #[arg(value_parser = [VERSION])]
    version: String,

    #[arg(value_parser = question)]
    question: Question,

    #[command(flatten)]
    folders: FolderFlags,
}

fn question(text: &str) -> serde_json::Result<Question> {
    serde_json::from_str(text)
}

impl Answer {
    pub fn execute(self) -> Result<()> {
        let agent::Folders { bin, conf } = self.folders.or_the_agents();
        let options =
            doctor::Options { cni_bin_dir: bin, cni_conf_dir: conf, cluster_cidr: Vec::new(), sample: 0, peers: None };
        match &self.question {
            Question::Check(question) => output::line(json!(doctor::check(&options, question))),
            Question::Trace(leg) => output::line(json!(doctor::trace(&options, leg))),
            Question::Flows(seconds) => report_flows(Duration::from_secs(*seconds)),
        }
    }
}

fn report_flows(longest: Duration) -> Result<()> {
    exit_when_input_ends();
    let (mut watcher, start) = (Watcher::open()?, Instant::now());
    while start.elapsed() < longest {
        let lines = watcher.poll()?.iter().map(serde_json::to_string).collect::<Result<Vec<_>, _>>()?;
        if !lines.is_empty() && !output::line_for_reader(lines.join("\n"))? {
            break;
        }
        thread::sleep(POLL);
    }
    Ok(())
}

/// A runtime does not stop a command whose caller has gone. It only closes its standard input.
pub fn exit_when_input_ends() {
    thread::spawn(|| {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        process::exit(0)
    });
}
