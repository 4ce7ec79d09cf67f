//! The caller's side of a call.

use std::env;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};
use std::time::Duration;

use crate::error::{Code, Error, Result, excerpt};
use crate::{Args, AttachmentId, PluginType, Verb};

/// Finds a plugin's program: the first regular file of that name in the folders of `path`.
pub fn find_plugin(plugin: &PluginType, path: &[PathBuf]) -> Result<PathBuf> {
    let file = format!("{plugin}{}", env::consts::EXE_SUFFIX);
    path.iter().map(|folder| folder.join(&file)).find(|program| program.is_file()).ok_or_else(|| {
        let cure = "install it there or correct the type";
        let msg = format!("failed to find plugin {:?} in CNI_PATH {path:?}; {cure}", plugin.as_str());
        Error::new(Code::PLUGIN_FAILED, msg)
    })
}

/// One call to one plugin. The plugin inherits the caller's environment, apart from the variables set here.
#[derive(Debug)]
pub struct Invocation {
    program: PathBuf,
    command: Command,
}

impl Invocation {
    /// A call of `program`, which finds its own delegates in `path`.
    pub fn new(program: &Path, verb: Verb, path: &[PathBuf]) -> Result<Self> {
        let path = env::join_paths(path)
            .map_err(|cause| Error::new(Code::INVALID_ENVIRONMENT, format!("CNI_PATH {path:?}: {cause}")))?;
        let mut command = Command::new(program);
        command.env("CNI_COMMAND", verb.as_str()).env("CNI_PATH", path);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        Ok(Self { program: program.to_owned(), command })
    }

    /// Names the subject of ADD, CHECK or DEL. `netns` may be empty for DEL.
    #[must_use]
    pub fn attachment(mut self, id: &AttachmentId, netns: &str) -> Self {
        self.command.env("CNI_CONTAINERID", id.container_id.as_str()).env("CNI_IFNAME", id.ifname.as_str());
        self.command.env("CNI_NETNS", netns);
        self
    }

    /// Sets `CNI_ARGS`.
    #[must_use]
    pub fn args(mut self, args: &Args) -> Self {
        self.command.env("CNI_ARGS", args.to_string());
        self
    }

    /// The process to be started, for a caller that wants a say in how.
    pub fn command(&mut self) -> &mut Command {
        &mut self.command
    }

    /// Starts the plugin, with pipes for its three streams.
    pub fn spawn(&mut self) -> io::Result<Child> {
        let mut retries = 0..50;
        loop {
            match self.command.spawn() {
                // Some installers write programs in place.
                Err(cause) if cause.kind() == io::ErrorKind::ExecutableFileBusy && retries.next().is_some() => {
                    std::thread::sleep(Duration::from_millis(100));
                }
                started => return started,
            }
        }
    }

    /// Runs the plugin to its end and returns its standard output. Its log is passed on to our standard error.
    pub fn run(mut self, config: &[u8]) -> Result<Vec<u8>> {
        let output = self.exchange(config).map_err(|cause| {
            Error::new(Code::PLUGIN_FAILED, format!("cannot run plugin {}: {cause}", self.program.display()))
        })?;
        let _ = io::stderr().write_all(&output.stderr);
        if output.status.success() { Ok(output.stdout) } else { Err(self.failure(&output)) }
    }

    fn exchange(&mut self, config: &[u8]) -> io::Result<Output> {
        let mut child = self.spawn()?;
        let stdin = child.stdin.take();
        std::thread::scope(|scope| {
            // A plugin may answer before it has read everything. If it never reads, its answer tells us why.
            std::thread::Builder::new().spawn_scoped(scope, || stdin.map(|mut stdin| stdin.write_all(config)))?;
            child.wait_with_output()
        })
    }

    fn failure(&self, output: &Output) -> Error {
        Error::reported_in(&output.stdout).unwrap_or_else(|| {
            let said = if output.stderr.is_empty() { &output.stdout } else { &output.stderr };
            let said = excerpt(String::from_utf8_lossy(said).trim(), 500);
            let msg = format!("plugin {} failed ({}) and said {said:?}", self.program.display(), output.status);
            Error::new(Code::PLUGIN_FAILED, msg)
        })
    }
}
