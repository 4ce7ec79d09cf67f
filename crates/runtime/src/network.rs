//! A network's configuration, and the part of it that each plugin is sent.

use std::collections::BTreeMap;
use std::path::PathBuf;

use cni::{Code, Error, NetworkName, PluginType, Result, Version, json};
use serde::Deserialize;
use serde_json::{Map, Value, json};

/// A named list of one or more plugins.
///
/// ```
/// use podwire_runtime::{Network, cni::Version};
///
/// let network = Network::from_list(&serde_json::json!({
///     "cniVersion": "1.0.0",
///     "cniVersions": ["1.1.0", "7.0.0"],
///     "name": "pods",
///     "plugins": [{"type": "ptp"}, {"type": "portmap", "capabilities": {"portMappings": true}}],
/// }))?;
/// assert_eq!(network.version, Version::V1_1_0);
/// assert!(network.declares("portMappings"));
/// # Ok::<(), podwire_runtime::cni::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Network {
    /// Its name.
    pub name: NetworkName,
    /// The version in which its plugins are called: the latest that it offers and we know.
    pub version: Version,
    /// `disableCheck`: its plugins are never sent CHECK.
    pub disables_check: bool,
    /// `disableGC`: nothing of it is ever collected.
    pub disables_gc: bool,
    /// The file that it was read from.
    pub file: Option<PathBuf>,
    plugins: Vec<PluginConfig>,
}

/// One plugin's entry in a [`Network`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PluginConfig {
    /// The name of its program.
    pub kind: PluginType,
    /// Its file in the network's own folder, unless it stands in the list.
    pub file: Option<PathBuf>,
    capabilities: Vec<String>,
    document: Value,
}

impl Network {
    /// Reads a document with a `plugins` list, as a `.conflist` file holds.
    pub fn from_list(document: &Value) -> Result<Self> {
        Self::from_list_and(document, |_| Ok(Vec::new()))
    }

    /// `more` gives the plugins that follow the list's own, if the list allows any.
    pub(crate) fn from_list_and(
        document: &Value,
        more: impl FnOnce(&NetworkName) -> Result<Vec<PluginConfig>>,
    ) -> Result<Self> {
        let no_plugins = || {
            Error::invalid_config("\"plugins\" is not a list of plugins; add one, or name a lone plugin's file *.conf")
        };
        let listed = json::member(document, "plugins").filter(|list| !list.is_null());
        let entries = listed.map(|list| list.as_array().filter(|list| !list.is_empty()).ok_or_else(no_plugins));
        let read = |(index, entry)| PluginConfig::new(entry).map_err(|error| error.about(format!("plugins[{index}]")));
        let plugins = entries.transpose()?.into_iter().flatten().enumerate().map(read).collect::<Result<_>>()?;
        let mut network = Self::new(document, plugins)?;
        network.disables_check = switch(document, "disableCheck")?;
        network.disables_gc = switch(document, "disableGC")?;
        if !switch(document, "loadOnlyInlinedPlugins")? {
            network.plugins.extend(more(&network.name)?);
        }
        if network.plugins.is_empty() { Err(no_plugins()) } else { Ok(network) }
    }

    /// Reads a lone plugin's document, as a `.conf` or `.json` file holds.
    pub fn from_plugin(document: &Value) -> Result<Self> {
        if json::member(document, "type").is_none() && json::member(document, "plugins").is_some() {
            return Err(Error::invalid_config("this is a list of plugins; name its file *.conflist"));
        }
        Self::new(document, vec![PluginConfig::new(document)?])
    }

    fn new(document: &Value, plugins: Vec<PluginConfig>) -> Result<Self> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Header {
            name: NetworkName,
            cni_version: Option<String>,
            #[serde(default)]
            cni_versions: Vec<String>,
        }

        let Header { name, cni_version, cni_versions } = json::decode(document)?;
        let offers = || cni_version.iter().chain(&cni_versions).map(|text| text.parse());
        let version = match offers().flatten().max() {
            Some(latest) => latest,
            None => offers().next().unwrap_or(Ok(Version::V0_1_0))?,
        };
        Ok(Self { name, version, disables_check: false, disables_gc: false, file: None, plugins })
    }

    /// Its plugins, in the order of ADD.
    pub fn plugins(&self) -> &[PluginConfig] {
        &self.plugins
    }

    /// Whether any of its plugins takes values of this capability.
    pub fn declares(&self, capability: &str) -> bool {
        self.plugins.iter().any(|plugin| plugin.declares(capability))
    }

    /// The network as a list that stands on its own, whatever files it came from.
    pub fn to_list(&self) -> Value {
        json!({
            "cniVersion": self.version,
            "name": self.name,
            "disableCheck": self.disables_check,
            "disableGC": self.disables_gc,
            "loadOnlyInlinedPlugins": true,
            "plugins": Vec::from_iter(self.plugins.iter().map(PluginConfig::document)),
        })
    }

    /// Its file, or else its name, for a message.
    pub(crate) fn origin(&self) -> String {
        self.file.as_ref().map_or_else(|| format!("network {}", self.name), |file| file.display().to_string())
    }

    /// Fails unless the network's version is among those that a plugin speaks.
    pub(crate) fn check_spoken(&self, plugin: &PluginType, versions: &[String]) -> Result<()> {
        if versions.iter().any(|version| version == self.version.as_str()) {
            return Ok(());
        }
        let problem =
            format!("plugin {plugin} does not speak version {}, only {:.200}", self.version, versions.join(", "));
        Err(Error::new(Code::INCOMPATIBLE_VERSION, format!("{problem}; change cniVersion, or upgrade the plugin")))
    }

    /// What `plugin` reads on standard input: its own entry, and the keys that are the runtime's to set.
    pub(crate) fn input(&self, plugin: &PluginConfig, values: &Map<String, Value>, keys: &Map<String, Value>) -> Value {
        let mut input = plugin.document.as_object().cloned().unwrap_or_default();
        let mut set = |key: &str, value: Option<Value>| {
            // A plugin would take another spelling for the same key, and might prefer it.
            input.retain(|other, _| !other.eq_ignore_ascii_case(key));
            input.extend(value.map(|value| (key.to_owned(), value)));
        };
        set("name", Some(json!(self.name)));
        set("cniVersion", Some(json!(self.version)));
        set("prevResult", None);
        keys.iter().for_each(|(key, value)| set(key, Some(value.clone())));
        set("capabilities", None);
        let mut granted = values.clone();
        granted.retain(|capability, _| plugin.declares(capability));
        if !granted.is_empty() {
            set("runtimeConfig", Some(granted.into()));
        }
        input.into()
    }
}

/// libcni takes these as text too.
fn switch(document: &Value, key: &str) -> Result<bool> {
    match json::member(document, key) {
        None | Some(Value::Null) => Ok(false),
        Some(Value::Bool(value)) => Ok(*value),
        Some(other) => {
            let value = other.as_str().and_then(|text| text.to_ascii_lowercase().parse().ok());
            value.ok_or_else(|| Error::invalid_config(format!("{key}: write true or false")))
        }
    }
}

impl PluginConfig {
    pub(crate) fn new(document: &Value) -> Result<Self> {
        #[derive(Deserialize)]
        struct Known {
            #[serde(rename = "type")]
            kind: PluginType,
            #[serde(default)]
            capabilities: BTreeMap<String, bool>,
        }

        let Known { kind, capabilities } = json::decode(document)?;
        let capabilities = capabilities.into_iter().filter_map(|(name, declared)| declared.then_some(name)).collect();
        Ok(Self { kind, file: None, capabilities, document: document.clone() })
    }

    /// The entry as it was written.
    pub fn document(&self) -> &Value {
        &self.document
    }

    /// Whether the plugin takes values of this capability.
    pub fn declares(&self, capability: &str) -> bool {
        self.capabilities.iter().any(|declared| declared.eq_ignore_ascii_case(capability))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_latest_known_version_is_chosen() {
        let chosen = |one: Value, others: Value| {
            let document = json!({"name": "a", "type": "ptp", "cniVersion": one, "cniVersions": others});
            Network::from_plugin(&document).map(|network| network.version).map_err(|error| error.code)
        };
        assert_eq!(chosen(json!(null), json!(null)), Ok(Version::V0_1_0));
        assert_eq!(chosen(json!("1.0.0"), json!(["0.4.0"])), Ok(Version::V1_0_0));
        assert_eq!(chosen(json!("9.0.0"), json!(["1.1.0", "0.4.0"])), Ok(Version::V1_1_0));
        assert_eq!(chosen(json!("9.0.0"), json!([])), Err(Code::INCOMPATIBLE_VERSION));
    }

    #[test]
    fn a_plugin_gets_its_own_keys_intact_and_the_runtimes_keys_once() {
        let network = Network::from_list(&json!({
            "Name": "pods",
            "CNIVERSION": "1.0.0",
            "Plugins": [{
                "Type": "vendor",
                "NAME": "other",
                "PrevResult": {},
                "Extra": {"Deep": [null, u64::MAX]},
                "Capabilities": {"PortMappings": true, "bandwidth": false},
            }],
        }))
        .unwrap();
        let values = json!({"portMappings": [1], "bandwidth": 2, "dns": 3});
        let expected = json!({
            "name": "pods",
            "cniVersion": "1.0.0",
            "Type": "vendor",
            "Extra": {"Deep": [null, u64::MAX]},
            "runtimeConfig": {"portMappings": [1]},
        });
        assert_eq!(network.input(&network.plugins[0], values.as_object().unwrap(), &Map::new()), expected);
    }

    #[test]
    fn a_faulty_entry_is_named_by_its_position() {
        let error = Network::from_list(&json!({"name": "a", "plugins": [{"type": "ptp"}, {"type": "../sh"}]}));
        assert!(error.unwrap_err().msg.starts_with(r#"plugins[1]: type: "../sh" is not a valid plugin type"#));
    }
}
