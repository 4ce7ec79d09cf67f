//! Asking each program whether it is well.

use std::error::Error;
use std::net::SocketAddr;
use std::path::Path;

use bytes::Bytes;
use prost::Message;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpStream, UnixStream};

/// No honest answer to a probe is longer.
const MOST_BYTES: usize = 64 << 10;

pub type Outcome<T = ()> = Result<T, Box<dyn Error + Send + Sync>>;

/// CRI's `StatusResponse`, as far as we read it.
#[derive(Message)]
struct StatusResponse {
    #[prost(message, optional, tag = 1)]
    status: Option<Status>,
}

#[derive(Message)]
pub struct Status {
    #[prost(message, repeated, tag = 1)]
    conditions: Vec<Condition>,
}

#[derive(Message)]
struct Condition {
    #[prost(string, tag = 1)]
    kind: String,
    #[prost(bool, tag = 2)]
    holds: bool,
    #[prost(string, tag = 4)]
    message: String,
}

impl Status {
    pub fn require(&self, kind: &str) -> Outcome {
        match self.conditions.iter().find(|condition| condition.kind == kind) {
            Some(condition) if condition.holds => Ok(()),
            other => {
                Err(format!("{kind} is false: {:.300}", other.map_or("it is not reported", |it| &it.message)).into())
            }
        }
    }
}

/// The port is on loopback, so there is no certificate to trust blindly.
pub async fn kubelet(address: SocketAddr) -> Outcome {
    get(TcpStream::connect(address).await?, "/healthz").await
}

/// Docker is asked directly, so that a hung cri-dockerd does not get it restarted.
pub async fn docker(socket: &Path) -> Outcome {
    get(UnixStream::connect(socket).await?, "/containers/json?limit=1").await
}

pub async fn cri_status(socket: &Path) -> Outcome<Status> {
    let (client, connection) = h2::client::handshake(UnixStream::connect(socket).await?).await?;
    let call = async {
        let request = http::Request::post("http://localhost/runtime.v1.RuntimeService/Status");
        let request = request.header("content-type", "application/grpc").header("te", "trailers").body(())?;
        let (response, mut stream) = client.ready().await?.send_request(request, false)?;
        // A frame of gRPC: not compressed, and of length 0.
        stream.send_data(Bytes::from_static(&[0; 5]), true)?;
        let ((head, mut body), mut frame) = (response.await?.into_parts(), Vec::new());
        while let Some(chunk) = body.data().await.filter(|_| frame.len() < MOST_BYTES) {
            frame.extend(chunk?);
        }
        let refusal = || {
            format!(
                "it refused: {:?}",
                head.headers.get("grpc-message").and_then(|it| it.to_str().ok()).unwrap_or_default()
            )
        };
        Ok(StatusResponse::decode(frame.get(5..).ok_or_else(refusal)?)?.status.unwrap_or_default())
    };
    tokio::select! {
        biased;
        status = call => status,
        ended = connection => Err(ended.err().map_or("it hung up".into(), Into::into)),
    }
}

async fn get(mut stream: impl AsyncRead + AsyncWrite + Unpin, path: &str) -> Outcome {
    stream.write_all(format!("GET {path} HTTP/1.0\r\nHost: localhost\r\n\r\n").as_bytes()).await?;
    let mut response = Vec::new();
    stream.take(MOST_BYTES as u64).read_to_end(&mut response).await?;
    let response = String::from_utf8_lossy(&response);
    match response.split(' ').nth(1) {
        Some("200") => Ok(()),
        _ => Err(format!(
            "it answered {:.300?}",
            response.split_once("\r\n\r\n").map_or(&*response, |(_, body)| body.trim())
        )
        .into()),
    }
}
