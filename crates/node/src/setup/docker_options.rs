//! dockerd's flags as keys of its `daemon.json`. It refuses to start if an option is in both, so all go in the file.

use serde_json::{Map, Value};

const SHORT: [(&str, &str); 8] = [
    ("-D", "debug"),
    ("-G", "group"),
    ("-H", "host"),
    ("-b", "bridge"),
    ("-g", "data-root"),
    ("-l", "log-level"),
    ("-p", "pidfile"),
    ("-s", "storage-driver"),
];
/// Flags that may be repeated, and their keys.
const LISTS: [(&str, &str); 11] = [
    ("authorization-plugin", "authorization-plugins"),
    ("dns", "dns"),
    ("dns-opt", "dns-opts"),
    ("dns-search", "dns-search"),
    ("exec-opt", "exec-opts"),
    ("host", "hosts"),
    ("insecure-registry", "insecure-registries"),
    ("label", "labels"),
    ("node-generic-resource", "node-generic-resources"),
    ("registry-mirror", "registry-mirrors"),
    ("storage-opt", "storage-opts"),
];
const NUMBERS: [&str; 5] =
    ["max-concurrent-downloads", "max-concurrent-uploads", "max-download-attempts", "mtu", "shutdown-timeout"];
/// Their keys have a structure that a flag does not show.
const STRUCTURED: [&str; 6] =
    ["add-runtime", "config-file", "default-address-pool", "default-network-opt", "default-ulimit", "feature"];

/// The options on a command line: each one's long name, and its value.
pub fn split(line: &str) -> Result<Vec<(String, Option<String>)>, String> {
    let (mut words, mut options) =
        (shlex::split(line).ok_or("a quote is never closed")?.into_iter().peekable(), Vec::new());
    while let Some(word) = words.next() {
        let (flag, value) = word.split_once('=').map_or((&*word, None), |(flag, value)| (flag, Some(value.to_owned())));
        let name = SHORT.iter().find(|(short, _)| *short == flag).map(|it| it.1).or(flag.strip_prefix("--"));
        let name =
            name.filter(|name| !name.is_empty()).ok_or_else(|| format!("{flag:.60?} is no flag of dockerd's"))?;
        options.push((name.to_owned(), value.or_else(|| words.next_if(|next| !next.starts_with('-')))));
    }
    Ok(options)
}

pub fn key_of(name: &str) -> &str {
    LISTS.iter().chain(&[("log-opt", "log-opts")]).find(|(flag, _)| *flag == name).map_or(name, |it| it.1)
}

/// Adds the options to `keys`. Each may have one value.
pub fn add(mut keys: Map<String, Value>, line: &str) -> Result<Map<String, Value>, String> {
    for (name, value) in split(line)? {
        let (key, needed) = (key_of(&name), || value.clone().ok_or_else(|| format!("--{name} needs a value")));
        let single = match name.as_str() {
            name if STRUCTURED.contains(&name) => {
                return Err(format!("write --{name} in daemon.json itself, where it is kept"));
            }
            "log-opt" => {
                let pair = needed()?;
                let (option, value) = pair.split_once('=').ok_or("write --log-opt KEY=VALUE")?;
                let options =
                    keys.entry(key).or_insert(Map::new().into()).as_object_mut().ok_or("--log-opts is no flag")?;
                set(options, option, value.into())?;
                continue;
            }
            name if LISTS.iter().any(|(flag, _)| *flag == name) => {
                let list = keys.entry(key).or_insert(Value::Array(Vec::new())).as_array_mut();
                list.ok_or_else(|| format!("--{key} is no flag"))?.push(needed()?.into());
                continue;
            }
            name if NUMBERS.contains(&name) => {
                needed()?.parse::<u32>().map_err(|_| format!("--{name} needs a number"))?.into()
            }
            _ => value.map_or(true.into(), |text| text.parse::<bool>().map_or(text.into(), Value::from)),
        };
        set(&mut keys, key, single)?;
    }
    if keys.contains_key("bip") && keys.contains_key("bridge") {
        return Err("Docker takes --bip or --bridge, and NETWORK_PROVIDER has chosen the other".into());
    }
    Ok(keys)
}

fn set(keys: &mut Map<String, Value>, key: &str, value: Value) -> Result<(), String> {
    match keys.insert(key.to_owned(), value.clone()) {
        Some(earlier) if earlier != value => {
            Err(format!("{key} would be both {earlier} and {value}; remove the option"))
        }
        _ => Ok(()),
    }
}
