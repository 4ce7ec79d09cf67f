//! The plugin's side of a call: environment and standard input in, one document and an exit status out.

use std::env;
use std::io::{self, Read, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::str::FromStr;
use std::sync::mpsc;
use std::time::Duration;

use serde_json::{Value, json};

use crate::error::{Code, Error, Result};
use crate::{AddResult, Args, AttachmentId, Config, Verb, Version, args, json};

/// The largest config that [`serve`] reads.
pub const MAX_INPUT_BYTES: usize = 16 << 20;

/// A CNI plugin. [`serve`] answers VERSION, and has checked that the config's version has the verb.
pub trait Plugin {
    /// The oldest version that the plugin speaks.
    fn oldest_version(&self) -> Version {
        Version::V0_1_0
    }

    /// Attaches the container. On failure it should leave nothing behind.
    fn add(&self, request: &Request, attachment: &Attachment) -> Result<AddResult>;

    /// Undoes an ADD. It must succeed when there is nothing to undo.
    fn del(&self, request: &Request, attachment: &Attachment) -> Result<()>;

    /// Verifies that the attachment is as ADD left it.
    fn check(&self, request: &Request, attachment: &Attachment) -> Result<()>;

    /// Releases what belongs to attachments outside [`Config::valid_attachments`].
    fn gc(&self, request: &Request) -> Result<()>;

    /// Reports whether ADD can work.
    fn status(&self, request: &Request) -> Result<()>;
}

/// What every verb is given.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Request {
    /// Standard input.
    pub config: Config,
    /// The folders of `CNI_PATH`, in which delegates are found.
    pub path: Vec<PathBuf>,
}

impl Request {
    /// A request that does not come from this process's environment, such as one for a plugin in the same program.
    pub fn new(config: Config, path: Vec<PathBuf>) -> Self {
        Self { config, path }
    }
}

/// The subject of ADD, CHECK and DEL.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Attachment {
    /// `CNI_CONTAINERID` and `CNI_IFNAME`.
    pub id: AttachmentId,
    /// `CNI_NETNS`. It is empty only for DEL, or on Windows.
    pub netns: String,
    /// `CNI_NETNS_OVERRIDE`: the caller means it when `netns` is the plugin's own namespace.
    pub netns_override: bool,
    args: String,
}

impl Attachment {
    /// `CNI_ARGS`. It is parsed on demand, so that a fault in it cannot stop a DEL.
    pub fn args(&self) -> Result<Args> {
        self.args.parse()
    }

    fn from_env(verb: Verb) -> Result<Self> {
        Ok(Self {
            id: AttachmentId { container_id: required("CNI_CONTAINERID")?, ifname: required("CNI_IFNAME")? },
            // On Windows, Docker's infra container may have none.
            netns: if verb == Verb::Del || cfg!(windows) { optional("CNI_NETNS")? } else { required("CNI_NETNS")? },
            netns_override: args::is_true(&optional("CNI_NETNS_OVERRIDE")?),
            args: env::var_os("CNI_ARGS").unwrap_or_default().to_string_lossy().into_owned(),
        })
    }
}

/// Serves one call as the process's main function. Run by hand, with no `CNI_COMMAND`, it prints `about`.
pub fn serve(plugin: &dyn Plugin, about: &str) -> ExitCode {
    if env::var_os("CNI_COMMAND").is_none_or(|command| command.is_empty()) {
        let versions: Vec<_> = supported_versions(plugin).map(Version::as_str).collect();
        let _ = writeln!(io::stderr(), "{about}\nCNI protocol versions supported: {}", versions.join(", "));
        return ExitCode::SUCCESS;
    }
    let mut version = Version::LATEST;
    let (document, status) = match answer(plugin, &mut version) {
        Ok(None) => return ExitCode::SUCCESS,
        Ok(Some(document)) => (document, ExitCode::SUCCESS),
        Err(error) => {
            let mut document = json!(error);
            document["cniVersion"] = json!(version);
            (document, ExitCode::FAILURE)
        }
    };
    // A runtime that missed the answer must see a failure, so that it sends DEL.
    io::stdout().write_all(format!("{document}\n").as_bytes()).map_or(ExitCode::FAILURE, |()| status)
}

/// Sets `version` as soon as it is known, so that an error can be given in it.
fn answer(plugin: &dyn Plugin, version: &mut Version) -> Result<Option<Value>> {
    let verb: Verb = required("CNI_COMMAND")?;
    if verb == Verb::Version {
        return Ok(Some(version_document(plugin)));
    }
    let config = Config::parse(read_input()?)?;
    *version = config.version;
    let oldest = verb.since().max(plugin.oldest_version());
    if config.version < oldest {
        let msg = format!("incompatible CNI versions: {verb} needs cniVersion {oldest} or later, not {version}");
        return Err(Error::new(Code::INCOMPATIBLE_VERSION, msg));
    }
    let path = env::var_os("CNI_PATH").unwrap_or_default();
    let path = env::split_paths(&path).filter(|folder| !folder.as_os_str().is_empty()).collect();
    let request = Request { config, path };
    match verb {
        Verb::Add => return plugin.add(&request, &Attachment::from_env(verb)?)?.to_json(*version).map(Some),
        Verb::Del => plugin.del(&request, &Attachment::from_env(verb)?)?,
        Verb::Check => plugin.check(&request, &Attachment::from_env(verb)?)?,
        Verb::Gc => plugin.gc(&request)?,
        Verb::Status => plugin.status(&request)?,
        Verb::Version => unreachable!("answered above"),
    }
    Ok(None)
}

fn supported_versions(plugin: &dyn Plugin) -> impl Iterator<Item = Version> {
    Version::ALL.iter().copied().filter(|version| *version >= plugin.oldest_version())
}

fn version_document(plugin: &dyn Plugin) -> Value {
    // The answer echoes the caller's version, but people also ask from a shell, where no input ever comes.
    let (sender, input) = mpsc::channel();
    let _ = std::thread::Builder::new().spawn(move || sender.send(read_input().and_then(|bytes| json::parse(&bytes))));
    let input = input.recv_timeout(Duration::from_millis(250)).ok().and_then(Result::ok).unwrap_or_default();
    let asked = json::member(&input, "cniVersion").and_then(Value::as_str).and_then(|text| text.parse().ok());
    let supported: Vec<_> = supported_versions(plugin).collect();
    json!({ "cniVersion": asked.unwrap_or(Version::LATEST), "supportedVersions": supported })
}

fn read_input() -> Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(4096);
    io::stdin()
        .take(MAX_INPUT_BYTES as u64 + 1)
        .read_to_end(&mut bytes)
        .map_err(|cause| Error::new(Code::IO, format!("cannot read the network config on standard input: {cause}")))?;
    if bytes.len() > MAX_INPUT_BYTES {
        let limit = MAX_INPUT_BYTES >> 20;
        return Err(Error::invalid_config(format!("network config: larger than the limit of {limit} MiB; shorten it")));
    }
    Ok(bytes)
}

fn optional(variable: &str) -> Result<String> {
    let value = env::var_os(variable).unwrap_or_default().into_string();
    value.map_err(|_| Error::new(Code::INVALID_ENVIRONMENT, format!("{variable} is not valid UTF-8")))
}

fn required<T: FromStr<Err: ToString>>(variable: &str) -> Result<T> {
    let invalid = |problem: String| Error::new(Code::INVALID_ENVIRONMENT, problem).about(variable);
    match optional(variable)?.as_str() {
        "" => Err(invalid("this variable is missing; the caller must set it".into())),
        text => text.parse().map_err(|cause: T::Err| invalid(cause.to_string())),
    }
}
