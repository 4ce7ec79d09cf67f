//! The socket on which plugins and commands ask the agent. Only root can reach its folder.

use std::fs;
use std::time::{Duration, Instant};

use store::{Question, Store};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{sleep, timeout};
use tracing::warn;

use crate::Result;
use files::if_exists;

const LONGEST_QUESTION: u64 = 1 << 20;
const PATIENCE: Duration = Duration::from_secs(30);

/// Someone who waits for an answer.
pub struct Caller {
    pub question: Question,
    pub since: Instant,
    answer: oneshot::Sender<String>,
}

impl Caller {
    pub fn answer(self, text: impl Into<String>) {
        let _ = self.answer.send(text.into());
    }
}

/// The caller must have charge of the node, which makes any socket that is there a dead agent's.
pub fn open(store: &Store) -> Result<mpsc::UnboundedReceiver<Caller>> {
    let path = store.agent_socket();
    let listener = if_exists(fs::remove_file(&path)).and_then(|_| UnixListener::bind(&path));
    let listener = listener.map_err(store::Error::file("listen on", &path))?;
    let (callers, receiver) = mpsc::unbounded_channel();
    tokio::spawn(async move {
        loop {
            match listener.accept().await {
                Ok((stream, _)) => drop(tokio::spawn(timeout(PATIENCE, attend(stream, callers.clone())))),
                Err(error) => {
                    warn!(%error, "cannot accept a plugin's connection");
                    sleep(Duration::from_millis(100)).await;
                }
            }
        }
    });
    Ok(receiver)
}

async fn attend(mut stream: UnixStream, callers: mpsc::UnboundedSender<Caller>) -> Option<()> {
    let mut line = String::new();
    BufReader::new((&mut stream).take(LONGEST_QUESTION)).read_line(&mut line).await.ok()?;
    let text = match Question::parse(&line) {
        Some(question) => {
            let (answer, answered) = oneshot::channel();
            callers.send(Caller { question, since: Instant::now(), answer }).ok()?;
            answered.await.ok()?
        }
        None => "it does not know this question, and may be of an older release".into(),
    };
    stream.write_all(text.as_bytes()).await.ok()
}
