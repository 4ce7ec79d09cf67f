//! Where the pods and policies come from.

use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::{fs, slice};

use anyhow::{Context, Result};
use clap::Args;
use policy::{Isolation, Object, World, files};

use crate::commands::cluster_flags::{ClusterFlags, block_on};
use crate::output::Format;

#[derive(Debug, Args)]
pub struct Source {
    /// Objects to lay over the cluster's, or to use alone if there is no kubeconfig: a file, a folder, or - for
    /// standard input; may be repeated
    #[arg(long, short, value_name = "FILE")]
    filename: Vec<PathBuf>,

    /// Use the files alone, even if there is a kubeconfig
    #[arg(long, requires = "filename", conflicts_with_all = ["kubeconfig", "api_server"])]
    offline: bool,

    /// network-policy, multitenant or flat [default: what the cluster's agents run with, else network-policy]
    #[arg(long, value_name = "MODE")]
    isolation: Option<Isolation>,

    /// The form of the report
    #[arg(long, short, value_name = "FORMAT", value_enum, default_value_t)]
    pub output: Format,

    #[command(flatten)]
    cluster: ClusterFlags,
}

impl Source {
    pub fn read(self) -> Result<World> {
        let mut objects = Vec::new();
        self.filename.iter().try_for_each(|path| read(path, &mut objects))?;
        let connection = self.cluster.connection();
        let mut world = if self.offline || !self.filename.is_empty() && !connection.has_credentials() {
            World::new(self.isolation.unwrap_or_default())
        } else {
            let cure = if self.filename.is_empty() { "" } else { " (--offline uses the files alone)" };
            let world =
                block_on(async { Ok(agent::isolation::world_of(&connection.open().await?, self.isolation).await?) });
            world.with_context(|| format!("cannot read the cluster{cure}"))?
        };
        world.lay_over(objects);
        Ok(world)
    }
}

fn read(path: &PathBuf, objects: &mut Vec<Object>) -> Result<()> {
    let unreadable = |path: &Path| format!("cannot read {path:?}");
    let mut inside = Vec::new();
    if path.is_dir() {
        inside = fs::read_dir(path)
            .and_then(|all| all.map(|it| Ok(it?.path())).collect())
            .with_context(|| unreadable(path))?;
        inside.retain(|file: &PathBuf| {
            file.is_file() && file.extension().is_some_and(|it| it == "yaml" || it == "yml" || it == "json")
        });
        inside.sort();
    }
    for file in if path.is_dir() { &inside } else { slice::from_ref(path) } {
        let mut bytes = Vec::new();
        let source: io::Result<Box<dyn Read>> = if file == Path::new("-") {
            Ok(Box::new(io::stdin()))
        } else {
            fs::File::open(file).map(|it| Box::new(it) as _)
        };
        source.and_then(|mut source| source.read_to_end(&mut bytes)).with_context(|| unreadable(file))?;
        objects.extend(files::read(&file.to_string_lossy(), &bytes)?);
    }
    Ok(())
}
