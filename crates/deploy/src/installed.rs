//! The flags of `podwire manifest` that gave the objects which are in a cluster. Pure.

use serde_json::Value;

use crate::{flag_name, items, text};

const STATUS: &str = "--metrics-bind-address";
const WINDOWS_OWN: [&str; 4] = ["--cni-bin-dir", "--cni-conf-dir", "--hns-network", "--interface"];

/// podwire's workloads.
#[derive(Default)]
pub struct Installed {
    pub agent: Option<Value>,
    pub windows: Option<Value>,
    pub controller: Option<Value>,
}

impl Installed {
    /// The release of Helm that owns them, as `NAMESPACE/NAME`.
    pub fn helm_release(&self) -> Option<String> {
        let annotations = &self.agent.as_ref()?["metadata"]["annotations"];
        let name = annotations["meta.helm.sh/release-name"].as_str()?;
        Some(format!("{}/{name}", text(&annotations["meta.helm.sh/release-namespace"])))
    }

    /// A flag that several daemons have comes once for each. The controller's are left out unless it is to stay.
    pub fn flags(&self, keeps_controller: bool) -> Vec<String> {
        let Some(agent) = &self.agent else { return Vec::new() };
        let mut flags = arguments(agent);
        if !flags.iter().any(|flag| flag_name(flag) == STATUS) {
            flags.push(format!("{STATUS}=0"));
        }
        flags.push(format!("--image={}", next_image(agent)));
        let pace = &agent["spec"]["updateStrategy"]["rollingUpdate"]["maxUnavailable"];
        flags.extend((!pace.is_null()).then(|| format!("--max-unavailable={}", pace.to_string().trim_matches('"'))));
        if let Some(controller) = self.controller.as_ref().filter(|_| keeps_controller) {
            flags.push("--allocate-node-cidrs".into());
            let replicas = controller["spec"]["replicas"].as_u64().filter(|count| *count > 0);
            flags.extend(replicas.map(|count| format!("--controller-replicas={count}")));
            flags.extend(arguments(controller).into_iter().filter(|flag| flag_name(flag) != STATUS));
        }
        if let Some(windows) = &self.windows {
            flags.extend(["--windows".into(), format!("--windows-image={}", next_image(windows))]);
            for flag in arguments(windows) {
                flags.push(if WINDOWS_OWN.contains(&flag_name(&flag)) {
                    format!("--windows-flag={flag}")
                } else {
                    flag
                });
            }
        }
        flags
    }
}

fn container(workload: &Value) -> &Value {
    &workload["spec"]["template"]["spec"]["containers"][0]
}

/// Each flag as one word, though a person may have edited it into two.
fn arguments(workload: &Value) -> Vec<String> {
    let mut flags: Vec<String> = Vec::new();
    for word in items(&container(workload)["args"]).iter().skip(1).map(|word| text(word).replace("$$", "$")) {
        match flags.last_mut() {
            Some(flag) if !word.starts_with("--") => *flag = format!("{flag}={word}"),
            // These are of `podwire uninstall`.
            _ if word == "--linger" || word == "--force" => {}
            _ => flags.push(word),
        }
    }
    flags
}

/// An image that is tagged with a version gets this program's. Any other is the user's choice.
fn next_image(workload: &Value) -> String {
    let image = text(&container(workload)["image"]);
    let Some((repository, tag)) = image.rsplit_once(':') else { return image.into() };
    let (version, system) = tag.strip_suffix("-windows").map_or((tag, ""), |version| (version, "-windows"));
    let is_version = version.split('.').count() == 3 && version.split('.').all(|part| part.parse::<u32>().is_ok());
    if is_version { format!("{repository}:{}{system}", env!("CARGO_PKG_VERSION")) } else { image.into() }
}
