//! containerd's `config.toml`, whose versions each keep the CNI settings in another table.

use serde_json::Value;
use toml_edit::{Array, DocumentMut, Item, Table, TableLike};

use super::Wishes;

pub fn merge(text: &str, wishes: Wishes<'_>) -> Result<String, String> {
    let mut document: DocumentMut = text.parse().map_err(|cause: toml_edit::TomlError| cause.message().to_owned())?;
    if document.is_empty() && !wishes.present.is_empty() {
        // Both containerd 1 and 2 read this version.
        document["version"] = toml_edit::value(2);
    }
    let plugin = match document.get("version").and_then(Item::as_integer) {
        None | Some(1) => "cri",
        Some(2) => "io.containerd.grpc.v1.cri",
        Some(_) => "io.containerd.cri.v1.runtime",
    };
    let mut table: &mut dyn TableLike = document.as_table_mut();
    for name in ["plugins", plugin, "cni"] {
        let mut unwritten = Table::new();
        unwritten.set_implicit(true);
        table = table
            .entry(name)
            .or_insert(unwritten.into())
            .as_table_like_mut()
            .ok_or(format!("{name} is not a table"))?;
    }
    let mut changes = wishes.changes(|key| table.get(key).and_then(Item::as_str).map_or(Value::Null, Value::from))?;
    // From 2.1 on there may be a list of folders, and then there must be no single one.
    if let Some(folders) = table.get_mut("bin_dirs").and_then(Item::as_array_mut).filter(|folders| !folders.is_empty())
        && let Some(Value::String(ours)) = changes.remove("bin_dir")
    {
        put_first(folders, &ours);
    }
    for (key, value) in changes {
        match (value.as_str(), table.get_mut(&key).and_then(Item::as_value_mut)) {
            (None, _) => _ = table.remove(&key),
            (Some(text), None) => _ = table.insert(&key, toml_edit::value(text)),
            (Some(text), Some(present)) => {
                let comments = present.decor().clone();
                *present = text.into();
                *present.decor_mut() = comments;
            }
        }
    }
    Ok(document.to_string())
}

fn put_first(folders: &mut Array, ours: &str) {
    if !folders.iter().any(|folder| folder.as_str() == Some(ours)) {
        folders.insert(0, ours);
        folders.fmt();
    }
}
