//! Finding the API server and the credentials for it.

use std::path::PathBuf;

use http::Uri;
use kube::Config;
use kube::config::{KubeConfigOptions, Kubeconfig};

use crate::api::{Api, causes};

/// Which cluster to talk to.
#[derive(Clone, Debug, Default)]
pub struct Connection {
    /// A kubeconfig file. Without one, `KUBECONFIG`, then the pod's service account, then `~/.kube/config`.
    pub kubeconfig: Option<PathBuf>,
    /// The server's address, in place of the one that comes with the credentials.
    pub api_server: Option<Uri>,
}

/// Credentials that cannot be found or used.
#[derive(Debug, thiserror::Error)]
#[error("cannot use {origin}: {cause}; pass a working file with --kubeconfig")]
pub struct ConnectError {
    origin: String,
    cause: String,
}

impl Connection {
    /// Whether anything names a cluster.
    pub fn has_credentials(&self) -> bool {
        let has_default = std::env::home_dir().is_some_and(|home| home.join(".kube/config").is_file());
        // As for kubectl, a variable that names only missing or empty files names nothing.
        let files = std::env::var_os("KUBECONFIG").filter(|files| !files.is_empty());
        let has_listed =
            files.map(|files| std::env::split_paths(&files).any(|it| it.metadata().is_ok_and(|it| it.len() > 0)));
        self.kubeconfig.is_some()
            || self.api_server.is_some()
            || has_listed.unwrap_or(has_default || is_set("KUBERNETES_SERVICE_HOST"))
    }

    /// Reads the credentials. The server is not contacted yet.
    pub async fn open(&self) -> Result<Api, ConnectError> {
        let (origin, config) = match &self.kubeconfig {
            Some(path) => (format!("the kubeconfig {path:?}"), from_file(Kubeconfig::read_from(path)).await),
            None if is_set("KUBECONFIG") => {
                ("the kubeconfig in KUBECONFIG".into(), from_file(Kubeconfig::read()).await)
            }
            None if is_set("KUBERNETES_SERVICE_HOST") => {
                ("the pod's service account".into(), Config::incluster().map_err(|error| causes(&error)))
            }
            None => ("~/.kube/config".into(), from_file(Kubeconfig::read()).await),
        };
        let client = config.and_then(|mut config| {
            config.cluster_url = self.api_server.clone().unwrap_or(config.cluster_url);
            // A write that is repeated out of sight would hide that its first attempt may have taken effect.
            config.default_retry = false;
            Api::new(config).map_err(|error| causes(&error))
        });
        client.map_err(|cause| ConnectError { origin, cause })
    }
}

fn is_set(variable: &str) -> bool {
    std::env::var_os(variable).is_some_and(|value| !value.is_empty())
}

async fn from_file(file: Result<Kubeconfig, kube::config::KubeconfigError>) -> Result<Config, String> {
    let file = file.map_err(|error| causes(&error))?;
    Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await.map_err(|error| causes(&error))
}
