//! Finding a value in the text that it was read from.

use std::collections::BTreeMap;

use serde_json::value::RawValue;

/// The line and column, from 1, of the value at a path such as `plugins[0].ipam.type`, or of as much as exists of it.
pub fn of(text: &str, path: &str) -> (usize, usize) {
    let mut value = text.trim_start();
    for step in path.split(['.', '[', ']']).filter(|step| !step.is_empty()) {
        let item = || serde_json::from_str::<Vec<&RawValue>>(value).ok()?.get(step.parse::<usize>().ok()?).copied();
        let member = || {
            let members = serde_json::from_str::<BTreeMap<String, &RawValue>>(value).ok()?;
            members.into_iter().find(|(key, _)| key.eq_ignore_ascii_case(step)).map(|(_, value)| value)
        };
        match item().or_else(member) {
            Some(inner) => value = inner.get(),
            None => break,
        }
    }
    // A raw value is a slice of the text itself.
    let before = &text[..value.as_ptr().addr() - text.as_ptr().addr()];
    (before.matches('\n').count() + 1, before.rsplit('\n').next().unwrap_or_default().chars().count() + 1)
}

/// The path that a message such as `plugins[1]: type: not valid` starts with.
pub fn path_in(message: &str) -> String {
    let is_path = |part: &&str| part.chars().all(|c| c.is_ascii_alphanumeric() || ".[]".contains(c));
    message.split(": ").take_while(is_path).collect::<Vec<_>>().join(".")
}
