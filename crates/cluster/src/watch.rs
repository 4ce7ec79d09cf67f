//! Following a collection: a list in pages, and then a watch.

use std::pin::pin;
use std::time::Duration;

use http::StatusCode;
use http_body_util::BodyExt;
use serde::Deserialize;
use serde_json::value::RawValue;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, timeout};
use tracing::{info, warn};

use crate::{Api, Error, Meta, Object, Result, backoff};

/// A page is held whole while it is decoded, and a Node is about 10 KB.
const PAGE_ITEMS: &str = "100";
/// The server sends a bookmark each minute, so a longer silence means a dead connection.
const LONGEST_SILENCE: Duration = Duration::from_secs(75);
/// A watch that ends sooner counts as a failure, so that a server which hangs up at once is not hammered.
const HEALTHY_WATCH: Duration = Duration::from_secs(1);
const QUEUED_CHANGES: usize = 64;

/// News of a collection. Applied in order, these always give a state that it has really been in.
#[derive(Clone, Debug)]
pub enum Change<T> {
    /// All of it, in place of whatever was known. It is never part of a list.
    Listed(Vec<T>),
    /// An object that is new or has changed.
    Applied(T),
    /// An object that has gone, as it last was.
    Deleted(T),
}

impl<T> Change<T> {
    /// The same change, of converted objects.
    pub fn map<U>(self, mut convert: impl FnMut(T) -> U) -> Change<U> {
        match self {
            Self::Listed(objects) => Change::Listed(objects.into_iter().map(convert).collect()),
            Self::Applied(object) => Change::Applied(convert(object)),
            Self::Deleted(object) => Change::Deleted(convert(object)),
        }
    }
}

/// The objects at a path, such as `/api/v1/nodes`.
#[derive(Clone)]
pub struct Collection {
    api: Api,
    path: &'static str,
    is_optional: bool,
}

/// The receiver has been dropped.
struct Unwanted;

impl Collection {
    /// A collection that every cluster has.
    pub fn new(api: &Api, path: &'static str) -> Self {
        Self { api: api.clone(), path, is_optional: false }
    }

    /// A custom resource. While it is not installed, the collection is empty.
    pub fn optional(api: &Api, path: &'static str) -> Self {
        Self { is_optional: true, ..Self::new(api, path) }
    }

    /// All its objects, as they were at one moment after this call began.
    pub async fn list<T: Object>(&self) -> Result<Vec<T>> {
        match self.snapshot().await {
            Err(error) if self.is_optional && error.is_not_found() => Ok(Vec::new()),
            outcome => outcome.map(|(objects, _)| objects),
        }
    }

    /// Follows it through any failure, until the receiver is dropped. The first change is [`Change::Listed`].
    pub fn follow<T: Object>(self) -> mpsc::Receiver<Change<T>> {
        let (changes, receiver) = mpsc::channel(QUEUED_CHANGES);
        tokio::spawn(async move {
            tokio::select! {
                Err(Unwanted) = self.feed(&changes) => {}
                () = changes.closed() => {}
            }
        });
        receiver
    }

    async fn feed<T: Object>(&self, changes: &mpsc::Sender<Change<T>>) -> Result<std::convert::Infallible, Unwanted> {
        // Whether the receiver has been told of any list, and whether the last was the empty one of an absent kind.
        let (mut has_listed, mut is_absent) = (false, false);
        let mut failures = 0;
        loop {
            sleep(backoff(failures)).await;
            failures += 1;
            match self.snapshot().await {
                Ok((objects, version)) => {
                    changes.send(Change::Listed(objects)).await.map_err(|_| Unwanted)?;
                    (has_listed, is_absent) = (true, false);
                    let start = Instant::now();
                    self.watch_from(version, changes).await?;
                    failures = if start.elapsed() > HEALTHY_WATCH { 0 } else { failures };
                }
                // A role made for the flags alone may not read the kind. Losing that right later proves nothing.
                Err(error)
                    if self.is_optional
                        && (error.is_not_found() || error.is(StatusCode::FORBIDDEN) && (is_absent || !has_listed)) =>
                {
                    if !is_absent {
                        info!(collection = self.path, %error, "going on without an optional resource");
                        changes.send(Change::Listed(Vec::new())).await.map_err(|_| Unwanted)?;
                    }
                    (has_listed, is_absent) = (true, true);
                }
                Err(error) => warn!(collection = self.path, %error, "cannot list; trying again"),
            }
        }
    }

    async fn snapshot<T: Object>(&self) -> Result<(Vec<T>, String)> {
        #[derive(Deserialize)]
        struct Page<T> {
            metadata: Position,
            items: Vec<T>,
        }
        #[derive(Default, Deserialize)]
        #[serde(default, rename_all = "camelCase")]
        struct Position {
            resource_version: String,
            r#continue: String,
        }

        let (mut objects, mut position) = (Vec::new(), Position::default());
        loop {
            let url = self.url(&[("limit", PAGE_ITEMS), ("continue", &position.r#continue)]);
            let page: Page<T> = match self.api.get(&url).await {
                // Starting again would add to the load, and a long list might never end.
                Err(error) if error.is_throttling() && !objects.is_empty() => {
                    sleep(backoff(1)).await;
                    continue;
                }
                page => page?,
            };
            objects.extend(page.items);
            position = page.metadata;
            if position.r#continue.is_empty() {
                return Ok((objects, position.resource_version));
            }
        }
    }

    /// Returns when the server can no longer say what has happened since `version`.
    async fn watch_from<T: Object>(
        &self,
        mut version: String,
        changes: &mpsc::Sender<Change<T>>,
    ) -> Result<(), Unwanted> {
        let mut failures = 0;
        loop {
            let start = Instant::now();
            match self.watch_once(&mut version, changes).await {
                _ if changes.is_closed() => return Err(Unwanted),
                Err(error) if error.is(StatusCode::GONE) || error.is_not_found() || is_from_the_future(&error) => {
                    info!(collection = self.path, %error, "listing again");
                    return Ok(());
                }
                Err(error) => warn!(collection = self.path, %error, "the watch broke; resuming it"),
                Ok(()) => {}
            }
            failures = if start.elapsed() > HEALTHY_WATCH { 0 } else { failures + 1 };
            sleep(backoff(failures)).await;
        }
    }

    async fn watch_once<T: Object>(&self, version: &mut String, changes: &mpsc::Sender<Change<T>>) -> Result<()> {
        let url = self.url(&[("watch", "true"), ("allowWatchBookmarks", "true"), ("resourceVersion", version)]);
        let mut reconnection = pin!(self.api.reconnection());
        let mut body = self.api.stream(&url).await?;
        let mut line = Vec::new();
        loop {
            let frame = tokio::select! {
                frame = timeout(LONGEST_SILENCE, body.frame()) => frame.inspect_err(|_| self.api.reconnect()),
                () = &mut reconnection => return Ok(()),
            };
            let Ok(Some(frame)) = frame else { return Ok(()) };
            let data = frame.map_err(|cause| self.api.lost(&cause))?.into_data().unwrap_or_default();
            for piece in data.split_inclusive(|byte| *byte == b'\n') {
                line.extend_from_slice(piece);
                if piece.ends_with(b"\n")
                    && let Some(change) = decode(&std::mem::take(&mut line), version)?
                    && changes.send(change).await.is_err()
                {
                    return Ok(());
                }
            }
        }
    }

    fn url(&self, query: &[(&str, &str)]) -> String {
        let query = query.iter().filter(|(_, value)| !value.is_empty());
        format!("{}?{}", self.path, form_urlencoded::Serializer::new(String::new()).extend_pairs(query).finish())
    }
}

/// After etcd has been restored from a backup, our version is one that the server has yet to reach.
fn is_from_the_future(error: &Error) -> bool {
    matches!(error, Error::Unknown(message) if message.contains("Too large resource version"))
}

/// Reads one line of a watch, and moves `version` on to it.
fn decode<T: Object>(line: &[u8], version: &mut String) -> Result<Option<Change<T>>> {
    #[derive(Deserialize)]
    struct Event<'a> {
        r#type: &'a str,
        #[serde(borrow)]
        object: &'a RawValue,
    }
    #[derive(Deserialize)]
    struct Bookmark {
        metadata: Meta,
    }

    let garbled = |cause| Error::Unknown(format!("cannot decode a watch event: {cause}"));
    let Event { r#type, object } = serde_json::from_slice(line).map_err(garbled)?;
    let change: fn(T) -> Change<T> = match r#type {
        "ADDED" | "MODIFIED" => Change::Applied,
        "DELETED" => Change::Deleted,
        "BOOKMARK" => {
            *version = serde_json::from_str::<Bookmark>(object.get()).map_err(garbled)?.metadata.resource_version;
            return Ok(None);
        }
        _ => return Err(Error::from_status(StatusCode::INTERNAL_SERVER_ERROR, object.get().as_bytes())),
    };
    let object: T = serde_json::from_str(object.get()).map_err(garbled)?;
    object.version().clone_into(version);
    Ok(Some(change(object)))
}
