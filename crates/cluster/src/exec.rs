//! Running a command in a pod.

use std::pin::Pin;

use futures_util::{Stream, StreamExt};
use hyper::body::Bytes;
use serde_json::Value;

use crate::api::causes;
use crate::{Api, Error, Result};

/// Each message starts with the number of its stream.
const STDOUT: u8 = 1;
const STDERR: u8 = 2;
const STATUS: u8 = 3;
/// Enough for any error, and a bound on what a broken node can cost.
const KEPT_ERROR_BYTES: usize = 4096;

/// A command that runs. Dropping this ends its standard input.
pub struct Execution {
    messages: Pin<Box<dyn Stream<Item = Result<Bytes>> + Send>>,
    errors: Vec<u8>,
}

/// What comes next from a command.
#[derive(Debug)]
pub enum Output {
    /// A piece of its standard output.
    Data(Bytes),
    /// It has ended, with this status.
    Exit(u8),
}

impl Api {
    /// Starts a command.
    pub async fn exec(&self, namespace: &str, pod: &str, container: &str, command: &[&str]) -> Result<Execution> {
        let pairs = [("container", container), ("stdin", "true"), ("stdout", "true"), ("stderr", "true")];
        let pairs = pairs.into_iter().chain(command.iter().map(|word| ("command", *word)));
        let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(pairs).finish();
        let socket = self.upgrade(&format!("/api/v1/namespaces/{namespace}/pods/{pod}/exec?{query}")).await?;
        let messages = socket.into_stream().map(|message| match message {
            Ok(message) if message.is_binary() => Ok(message.into_data()),
            Ok(_) => Ok(Bytes::new()),
            Err(cause) => Err(Error::Unknown(causes(&cause))),
        });
        Ok(Execution { messages: Box::pin(messages), errors: Vec::new() })
    }
}

impl Execution {
    /// Waits for more. It may be cancelled at any time.
    pub async fn next(&mut self) -> Result<Output> {
        while let Some(message) = self.messages.next().await.transpose()? {
            match message.split_first() {
                Some((&STDOUT, [_, ..])) => return Ok(Output::Data(message.slice(1..))),
                Some((&STDERR, bytes)) if self.errors.len() < KEPT_ERROR_BYTES => self.errors.extend(bytes),
                Some((&STATUS, status @ [_, ..])) => return exit_status(status).map(Output::Exit),
                _ => {}
            }
        }
        Err(Error::Unknown("the connection to the pod was closed".into()))
    }

    /// Takes what it has written to standard error so far.
    pub fn take_errors(&mut self) -> String {
        String::from_utf8_lossy(&std::mem::take(&mut self.errors)).trim().into()
    }
}

fn exit_status(document: &[u8]) -> Result<u8> {
    let status: Value = serde_json::from_slice(document).unwrap_or_default();
    if status["status"] == "Success" {
        return Ok(0);
    }
    let code = status["details"]["causes"][0]["message"].as_str().and_then(|text| text.parse().ok());
    code.ok_or_else(|| Error::Unknown(status["message"].as_str().unwrap_or("the command has no status").into()))
}
