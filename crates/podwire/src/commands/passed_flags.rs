//! The daemons' flags, as `podwire manifest` takes them to pass them on.
//!
//! They are copied from the daemons' own definitions, so a new flag needs no work here.

use clap::error::ErrorKind;
use clap::parser::ValueSource;
use clap::{Arg, ArgMatches, Args, Command, FromArgMatches, Id};

use super::WrongUsage;
use super::agent::Agent;
use super::controller::Controller;

/// Each pod finds the first three for itself, and the last is the manifest's own.
const NOT_PASSED: [&str; 4] = ["kubeconfig", "context", "node_name", "allocate_node_cidrs"];

#[derive(Debug)]
pub struct PassedFlags(ArgMatches);

impl PassedFlags {
    /// The flags of the command `T` that the user gave, each as one word.
    pub fn given_for<T: Args>(&self) -> Vec<String> {
        let is_given = |id: &&Id| self.0.value_source(id.as_str()) == Some(ValueSource::CommandLine);
        let given = Vec::from_iter(self.0.ids().filter(is_given));
        flags_of::<T>().iter().filter(|flag| given.contains(&flag.get_id())).flat_map(|flag| self.words(flag)).collect()
    }

    /// Whether the user gave a flag.
    pub fn is_given(&self, id: &str) -> bool {
        self.0.value_source(id) == Some(ValueSource::CommandLine)
    }

    /// The text of a flag that has a default.
    pub fn value(&self, id: &str) -> String {
        self.values(id).pop().expect("the flag has a default")
    }

    fn values(&self, id: &str) -> Vec<String> {
        self.0.get_raw(id).into_iter().flatten().map(|value| value.to_string_lossy().into_owned()).collect()
    }

    fn words(&self, flag: &Arg) -> Vec<String> {
        let (name, values) = (flag.get_long().expect("daemons take only flags"), self.values(flag.get_id().as_str()));
        match flag.get_value_delimiter() {
            _ if !flag.get_action().takes_values() => vec![format!("--{name}")],
            Some(delimiter) => vec![format!("--{name}={}", values.join(&delimiter.to_string()))],
            None => values.iter().map(|value| format!("--{name}={value}")).collect(),
        }
    }
}

/// Reads flags as the command `T` would.
pub(super) fn parse<T: Args>(flags: &[String]) -> Result<T, WrongUsage> {
    let matches =
        definition::<T>().no_binary_name(true).override_usage("podwire manifest [OPTIONS]").try_get_matches_from(flags);
    matches.and_then(|matches| T::from_arg_matches(&matches)).map_err(WrongUsage::from_error)
}

fn definition<T: Args>() -> Command {
    // The pods will not have this process's variables.
    T::augment_args(Command::new("podwire")).mut_args(|flag| flag.env(None))
}

fn flags_of<T: Args>() -> Vec<Arg> {
    definition::<T>().get_arguments().filter(|flag| !NOT_PASSED.contains(&flag.get_id().as_str())).cloned().collect()
}

impl Args for PassedFlags {
    fn augment_args(command: Command) -> Command {
        let (agent, controller) = (flags_of::<Agent>(), flags_of::<Controller>());
        let (shared, agent_only): (Vec<_>, Vec<_>) = agent.iter().partition(|flag| controller.contains(flag));
        let controller_only = controller.iter().filter(|flag| !agent.contains(flag)).collect();
        let groups = [("Agent and controller", shared), ("Agent", agent_only), ("Controller", controller_only)];
        let command = groups.into_iter().fold(command, |command, (heading, flags)| {
            command.args(flags.into_iter().map(|flag| flag.clone().help_heading(heading)))
        });
        // Pods need probes, and the cluster's range has a default here.
        let status =
            "Where the agent serves /metrics and its probes; the controller takes the next port; 0 for nowhere";
        let range = "The pods' range, or one of each family [default with --allocate-node-cidrs: 10.244.0.0/16]";
        command
            .mut_arg("metrics_bind_address", |flag| flag.default_value("127.0.0.1:9620").help(status).long_help(None))
            // These are the folders of Linux nodes, wherever the manifest is printed.
            .mut_arg("cni_bin_dir", |flag| flag.default_value("/opt/cni/bin"))
            .mut_arg("cni_conf_dir", |flag| flag.default_value("/etc/cni/net.d"))
            .mut_arg("cluster_cidr", |flag| flag.help(range).long_help(None))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for PassedFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        // YAML holds only text, and a path must not change on its way there.
        let mut values = matches.ids().filter_map(|id| matches.get_raw(id.as_str())).flatten();
        match values.find(|value| value.to_str().is_none()) {
            Some(value) => Err(clap::Error::raw(ErrorKind::InvalidUtf8, format!("{value:?} is not UTF-8; rename it"))),
            None => Ok(Self(matches.clone())),
        }
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        *self = Self::from_arg_matches(matches)?;
        Ok(())
    }
}
