//! The bill of materials: every crate that goes into the programs on any system, in CycloneDX.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use crate::{cargo, shell};

pub fn build() -> Result<Value> {
    let mut tree = cargo::command("tree");
    tree.args([
        "--locked",
        "--package=podwire",
        "--edges=normal",
        "--target=all",
        "--prefix=none",
        "--format={p}|{l}|",
    ]);
    from_tree(&shell::read(&mut tree)?)
}

fn from_tree(tree: &str) -> Result<Value> {
    let mut crates = BTreeSet::new();
    for line in tree.lines() {
        let parse = || {
            let (package, rest) = line.split_once('|')?;
            let (name, version) = package.split_once(" v")?;
            Some((name, version.split(' ').next()?, rest.split('|').next()?))
        };
        crates.insert(parse().with_context(|| format!("`cargo tree` printed {line:?}"))?);
    }
    let component = |(name, version, licence): (&str, &str, &str)| {
        // Older crates write a choice of licences with a slash.
        let expression = Vec::from_iter(licence.split('/').map(str::trim)).join(" OR ");
        let purl = format!("pkg:cargo/{name}@{}", version.replace('+', "%2B"));
        json!({"type": "library", "name": name, "version": version, "purl": purl, "licenses": [{"expression": expression}]})
    };
    Ok(json!({
        "bomFormat": "CycloneDX", "specVersion": "1.5", "version": 1,
        "metadata": {"component": {"type": "application", "name": "podwire", "version": env!("CARGO_PKG_VERSION")}},
        "components": Vec::from_iter(crates.into_iter().map(component)),
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_crate_is_listed_once_with_its_licence() {
        let bill =
            from_tree("b v1.0.0+x (proc-macro)|MIT/Apache-2.0|\na v0.1.0 (/src/a)|MIT|\na v0.1.0 (/src/a)|MIT| (*)")
                .unwrap();
        let components = bill["components"].as_array().unwrap();
        let lines = components.iter().map(|it| json!([it["purl"], it["licenses"][0]["expression"]]));
        assert_eq!(
            Value::from_iter(lines),
            json!([["pkg:cargo/a@0.1.0", "MIT"], ["pkg:cargo/b@1.0.0%2Bx", "MIT OR Apache-2.0"]])
        );
    }
}
