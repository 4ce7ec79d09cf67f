//! Asking the node's agent. A question is one line, and its answer is all that comes back.

use std::io::{self, Read, Write};
use std::net::IpAddr;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;

use cni::Code;

use crate::{Error, Key, Record, Result, Store};

/// The answer to [`Question::Admit`] once the kernel enforces the pod's policies. Any other is the cause of a refusal.
pub const ADMITTED: &str = "admitted";
/// The agent gives up well before this. It is for one that is stuck.
const PATIENCE: Duration = Duration::from_secs(10);

/// What the agent can be asked. The first word names the version too: a new form gets a new word.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Question {
    /// May this attachment's link come up? Its record has the pod's identity and addresses.
    Admit(Key),
    /// Which pods have these addresses? The answer is a JSON object.
    Identify(Vec<IpAddr>),
}

impl Question {
    /// Reads a line.
    pub fn parse(line: &str) -> Option<Self> {
        match line.strip_suffix('\n')?.split_once(' ')? {
            ("admit", key) => Key::parse(key).map(Self::Admit),
            ("identify", addresses) => {
                addresses.split(' ').map(|it| it.parse().ok()).collect::<Option<_>>().map(Self::Identify)
            }
            _ => None,
        }
    }

    fn to_line(&self) -> String {
        match self {
            Self::Admit(key) => format!("admit {key}\n"),
            Self::Identify(addresses) => {
                addresses.iter().fold("identify".into(), |line, it| format!("{line} {it}")) + "\n"
            }
        }
    }
}

impl Store {
    /// Where the agent listens.
    pub fn agent_socket(&self) -> PathBuf {
        self.root().join("agent/socket")
    }

    /// Waits for the agent's answer, for a bounded time.
    pub fn ask_agent(&self, question: &Question) -> io::Result<String> {
        let (mut stream, mut answer) = (UnixStream::connect(self.agent_socket())?, String::new());
        stream.set_read_timeout(Some(PATIENCE))?;
        stream.write_all(question.to_line().as_bytes())?;
        stream.read_to_string(&mut answer).map(|_| answer)
    }

    /// Waits until the kernel enforces the policies of a pod whose record has been saved.
    pub fn await_admission(&self, record: &Record) -> Result<()> {
        let cause = match self.ask_agent(&Question::Admit(record.key())) {
            Ok(answer) if answer == ADMITTED => return Ok(()),
            Ok(answer) if answer.is_empty() => "it has stopped".into(),
            Ok(answer) => answer,
            Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => "it does not answer; restart it".into(),
            Err(cause) => format!("it is not running ({cause}); see the podwire pod of this node"),
        };
        Err(Error::new(Code::TRY_AGAIN_LATER, format!("try again later: the agent cannot vouch for {record}: {cause}")))
    }
}
