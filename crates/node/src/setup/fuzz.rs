//! The parsers of the env file, for a fuzzer.

use super::settings::Settings;
use super::{docker_options, env_file};

/// Reads the text as an env file, and as Docker's options.
pub fn env_file(text: &str) {
    drop(env_file::parse(text).map(|variables| Settings::read(&variables)));
    drop(docker_options::add(serde_json::Map::new(), text));
}
