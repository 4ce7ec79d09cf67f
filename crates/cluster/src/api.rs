//! Single requests, each with a time limit, and errors that say whether a write may have taken effect.

use std::sync::Arc;
use std::time::Duration;

use http::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE, RETRY_AFTER, USER_AGENT};
use http::{Method, Request, StatusCode};
use http_body_util::BodyExt;
use hyper::body::Bytes;
use kube::client::Body;
use kube::{Client, Config};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::contact::Contact;
use crate::oidc::Oidc;
use crate::{client, proxy};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(15);
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(10);
const JSON: &str = "application/json";
/// Spares the server from encoding the whole of an object that we have just written.
const METADATA_ONLY: &str = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1,application/json";
/// The server names a write's field manager after the part before the slash.
const AGENT: &str = concat!("podwire/", env!("CARGO_PKG_VERSION"));

/// The outcome of a request.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A request that did not succeed.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// The server answered, and changed nothing.
    #[error("{message}")]
    Refused {
        /// The HTTP status.
        code: StatusCode,
        /// The server's words.
        message: String,
    },
    /// There was no answer, or none that can be trusted. A write may have taken effect, or may yet.
    #[error("{0}")]
    Unknown(String),
}

impl Error {
    /// Whether the server answered with this status.
    pub fn is(&self, status: StatusCode) -> bool {
        matches!(self, Self::Refused { code, .. } if *code == status)
    }

    /// Whether the object, or its whole kind, does not exist.
    pub fn is_not_found(&self) -> bool {
        self.is(StatusCode::NOT_FOUND)
    }

    /// Whether the object has changed since it was read, or exists already.
    pub fn is_conflict(&self) -> bool {
        self.is(StatusCode::CONFLICT)
    }

    /// Whether the caller lacks a right.
    pub fn is_forbidden(&self) -> bool {
        self.is(StatusCode::FORBIDDEN)
    }

    /// Whether the server only asks for patience.
    pub fn is_throttling(&self) -> bool {
        self.is(StatusCode::TOO_MANY_REQUESTS)
    }

    /// From a `Status` document, or from whatever a proxy sent in its place.
    pub(crate) fn from_status(code: StatusCode, body: &[u8]) -> Self {
        #[derive(Deserialize)]
        struct Status {
            code: u16,
            message: String,
        }
        let (code, message) = match serde_json::from_slice::<Status>(body) {
            Ok(status) => (StatusCode::from_u16(status.code).unwrap_or(code), status.message),
            Err(_) => (code, format!("{code}: {:.200}", String::from_utf8_lossy(body).trim())),
        };
        if code.is_client_error() && code != StatusCode::REQUEST_TIMEOUT {
            Self::Refused { code, message }
        } else {
            Self::Unknown(message)
        }
    }
}

/// The ways to change part of an object.
#[derive(Clone, Debug)]
pub enum Patch {
    /// Objects are merged and lists replaced. A `metadata.resourceVersion` in it is a precondition.
    Merge(Value),
    /// The same, but lists such as a Node's conditions are merged by their keys.
    Strategic(Value),
    /// All the fields that we care for, in an object that is created if need be.
    Apply(Value),
}

/// A cluster's API server. Clones share their connections.
#[derive(Clone)]
pub struct Api {
    config: Arc<Config>,
    /// Its receivers are notified only when the watches must start again.
    client: watch::Sender<Client>,
    oidc: Option<Arc<Oidc>>,
    pub(crate) contact: Arc<Contact>,
}

impl Api {
    pub(crate) fn new(config: Config, oidc: Option<Oidc>) -> Result<Self, tower::BoxError> {
        let client = watch::Sender::new(client::new(&config)?);
        Ok(Self { client, config: config.into(), oidc: oidc.map(Arc::new), contact: Arc::default() })
    }

    /// The host that connections go to, which is the server or its proxy, and its port.
    pub fn server(&self) -> (String, u16) {
        proxy::host_and_port(self.config.proxy_url.as_ref().unwrap_or(&self.config.cluster_url))
    }

    /// Why something that is being followed has been out of date for this long, if it has.
    pub fn outage(&self, least: Duration) -> Option<String> {
        self.contact.outage(least)
    }

    /// Gives up the present connections, those of watches included. After a change of address they are all dead, and
    /// each would take a time-out of its own to show it.
    pub fn reconnect(&self) {
        self.renew_connections();
        self.client.send_modify(|_| ());
    }

    fn renew_connections(&self) {
        match client::new(&self.config) {
            Ok(new) => {
                self.client.send_if_modified(|client| {
                    *client = new;
                    false
                });
            }
            Err(error) => tracing::warn!(error = causes(&*error), "cannot make new connections; keeping the old"),
        }
    }

    /// Completes at the first [`Api::reconnect`] after this call.
    pub(crate) fn reconnection(&self) -> impl Future<Output = ()> + use<> {
        let mut clients = self.client.subscribe();
        async move { _ = clients.changed().await }
    }

    /// Reads what is at `path` now, not what a cache remembers.
    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        let body = self.exchange(request(Method::GET, path, JSON), Vec::new()).await?;
        serde_json::from_slice(&body).map_err(|cause| Error::Unknown(format!("cannot decode {path}: {cause}")))
    }

    /// Adds an object to the collection at `path`.
    pub async fn create(&self, path: &str, object: &Value) -> Result<()> {
        self.write(Method::POST, path, JSON, object).await
    }

    /// Changes the object at `path`.
    pub async fn patch(&self, path: &str, patch: &Patch) -> Result<()> {
        let (query, content_type, document) = match patch {
            Patch::Merge(document) => ("", "application/merge-patch+json", document),
            Patch::Strategic(document) => ("", "application/strategic-merge-patch+json", document),
            Patch::Apply(document) => ("?fieldManager=podwire&force=true", "application/apply-patch+yaml", document),
        };
        self.write(Method::PATCH, &format!("{path}{query}"), content_type, document).await
    }

    /// Merges `document` into the object at `path`, and returns the result.
    pub(crate) async fn merge_and_read(&self, path: &str, document: &Value) -> Result<Value> {
        let request = request(Method::PATCH, path, JSON).header(CONTENT_TYPE, "application/merge-patch+json");
        Ok(serde_json::from_slice(&self.exchange(request, document.to_string().into_bytes()).await?)
            .unwrap_or_default())
    }

    /// Posts `document` to `path`, and returns the answer.
    pub(crate) async fn create_and_read(&self, path: &str, document: &Value) -> Result<Value> {
        let request = request(Method::POST, path, JSON).header(CONTENT_TYPE, JSON);
        let answer = self.exchange(request, document.to_string().into_bytes()).await?;
        Ok(serde_json::from_slice(&answer).unwrap_or_default())
    }

    /// Deletes the object at `path`.
    pub async fn delete(&self, path: &str) -> Result<()> {
        self.exchange(request(Method::DELETE, path, JSON), Vec::new()).await.map(drop)
    }

    /// Starts a response that has no set end.
    pub(crate) async fn stream(&self, path: &str) -> Result<Body> {
        self.in_time(self.send(request(Method::GET, path, JSON), Vec::new())).await
    }

    /// The next piece of such a response, or `None` at its end.
    pub(crate) async fn read(&self, body: &mut Body) -> Result<Option<Bytes>> {
        let frame = body.frame().await.transpose().map_err(|cause| self.lost(&cause))?;
        Ok(frame.map(|frame| frame.into_data().unwrap_or_default()))
    }

    async fn write(&self, method: Method, path: &str, content_type: &str, document: &Value) -> Result<()> {
        let request = request(method, path, METADATA_ONLY).header(CONTENT_TYPE, content_type);
        self.exchange(request, document.to_string().into_bytes()).await.map(drop)
    }

    async fn exchange(&self, request: http::request::Builder, body: Vec<u8>) -> Result<Bytes> {
        let read = async { self.send(request, body).await?.collect_bytes().await.map_err(|cause| self.lost(&cause)) };
        self.in_time(read).await
    }

    /// Asks for a WebSocket.
    pub(crate) async fn upgrade(&self, path: &str) -> Result<kube::client::Connection> {
        let request = self.authorize(request(Method::GET, path, "*/*")).await?.body(Vec::new());
        let (request, client) = (request.map_err(|cause| self.lost(&cause))?, self.client.borrow().clone());
        self.in_time(async { client.connect(request).await.map_err(|cause| Error::Unknown(causes(&cause))) }).await
    }

    async fn authorize(&self, mut request: http::request::Builder) -> Result<http::request::Builder> {
        if let Some(oidc) = &self.oidc {
            let token = oidc.token().await.map_err(|cause| Error::Refused {
                code: StatusCode::UNAUTHORIZED,
                message: format!("cannot renew the OIDC token: {}; log in again", causes(&*cause)),
            })?;
            request = request.header(AUTHORIZATION, format!("Bearer {token}"));
        }
        Ok(request)
    }

    async fn send(&self, request: http::request::Builder, body: Vec<u8>) -> Result<Body> {
        let request = self.authorize(request).await?.body(Body::from(body)).map_err(|cause| self.lost(&cause))?;
        let client = self.client.borrow().clone();
        let (head, body) = client.send(request).await.map_err(|cause| self.lost(&cause))?.into_parts();
        if head.status.is_success() {
            return Ok(body);
        }
        let error = Error::from_status(head.status, &body.collect_bytes().await.unwrap_or_default());
        // Waiting here makes every caller's next attempt as late as the server asked.
        if let Some(seconds) = head.headers.get(RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok()) {
            sleep(Duration::from_secs(seconds).min(LONGEST_RETRY_AFTER)).await;
        }
        Err(error)
    }

    pub(crate) async fn in_time<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        timeout(REQUEST_TIMEOUT, work).await.map_err(|_| {
            // The idle connections may be dead too. Those in use, such as the watches', have time limits of their own.
            self.renew_connections();
            Error::Unknown(format!("no answer from {} within {} s", self.config.cluster_url, REQUEST_TIMEOUT.as_secs()))
        })?
    }

    fn lost(&self, cause: &dyn std::error::Error) -> Error {
        let root = std::iter::successors(Some(cause), |error| error.source()).last().unwrap_or(cause);
        Error::Unknown(format!("no answer from {}: {root}", self.config.cluster_url))
    }
}

fn request(method: Method, path: &str, accept: &'static str) -> http::request::Builder {
    Request::builder().method(method).uri(path).header(ACCEPT, accept).header(USER_AGENT, AGENT)
}

/// An error with those of its causes that it does not already quote.
pub(crate) fn causes(error: &dyn std::error::Error) -> String {
    let chain = std::iter::successors(error.source(), |error| error.source()).map(ToString::to_string);
    chain.fold(error.to_string(), |text, cause| if text.contains(&cause) { text } else { format!("{text}: {cause}") })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_client_error_proves_that_nothing_was_written() {
        let is_refused = |code| matches!(Error::from_status(code, b"<html>"), Error::Refused { .. });
        assert!(is_refused(StatusCode::CONFLICT) && is_refused(StatusCode::TOO_MANY_REQUESTS));
        for code in [StatusCode::REQUEST_TIMEOUT, StatusCode::INTERNAL_SERVER_ERROR, StatusCode::GATEWAY_TIMEOUT] {
            assert!(!is_refused(code), "{code}");
        }
    }
}
