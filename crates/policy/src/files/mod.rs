//! Objects in files: YAML or JSON, one or many, as people write them and as `kubectl get` prints them.

mod tree;

use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use serde_saphyr::Spanned;

use crate::policy::Spec;
use crate::{Namespace, Object, Policy};
use tree::Tree;

/// What is wrong with a file, and where.
#[derive(Debug, thiserror::Error)]
#[error("{file}:{line}: {problem}")]
pub struct FileError {
    file: String,
    line: u64,
    problem: String,
}

/// A path in an object, and what is wrong there.
type Fault = (String, String);

/// Reads the pods, namespaces and policies, and passes over other kinds. A workload stands for one pod of its name.
pub fn read(file: &str, bytes: &[u8]) -> Result<Vec<Object>, FileError> {
    let fail = |(line, problem)| FileError { file: file.escape_debug().to_string(), line, problem };
    let text = decode_text(bytes).map_err(fail)?;
    // A dump of a large cluster is no attack. Aliases stay limited.
    let options = serde_saphyr::options! { budget: serde_saphyr::budget! {
        max_events: usize::MAX, max_nodes: usize::MAX, max_documents: usize::MAX, max_total_scalar_bytes: usize::MAX,
    } };
    let documents = serde_saphyr::from_multiple_with_options(&text, options).map_err(|error| {
        fail((error.location().map_or(1, |place| place.line()), format!("not valid YAML: {}", error.without_snippet())))
    })?;
    let mut objects = Vec::new();
    documents.iter().try_for_each(|document| collect(document, None, &mut objects)).map_err(fail)?;
    Ok(objects)
}

/// PowerShell's `>` writes UTF-16.
fn decode_text(bytes: &[u8]) -> Result<String, (u64, String)> {
    let utf16 = |unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&Vec::from_iter(bytes.as_chunks().0.iter().copied().map(unit)))
    };
    let text = match bytes {
        [0xff, 0xfe, ..] => utf16(u16::from_le_bytes),
        [0xfe, 0xff, ..] => utf16(u16::from_be_bytes),
        _ if bytes.contains(&0) => return Err((1, "this is not text; save it as UTF-8".into())),
        // Names and labels are ASCII, so another encoding can only spoil a comment or an annotation.
        _ => String::from_utf8_lossy(bytes).into_owned(),
    };
    Ok(text.replace('\u{feff}', ""))
}

/// The items of a list from the API server itself have their kind only in the list's.
fn collect(document: &Spanned<Tree>, implied: Option<&str>, objects: &mut Vec<Object>) -> Result<(), (u64, String)> {
    let (tree, line) = (&document.value, document.referenced.line());
    let (items, implied) = match (tree, tree.text("kind").or(implied)) {
        (Tree::Scalar(Value::Null), _) => return Ok(()),
        (Tree::List(items), _) => (&items[..], None),
        (_, Some(kind)) => match (kind.strip_suffix("List"), tree.get("items")) {
            (Some(item), Some(Tree::List(items))) => (&items[..], Some(item).filter(|item| !item.is_empty())),
            _ => {
                let locate =
                    |(path, problem): Fault| (tree.line_of(&path).unwrap_or(line), format!("{path}: {problem}"));
                return object(kind, tree).map(|object| objects.extend(object)).map_err(locate);
            }
        },
        (_, None) => return Err((line, "this is not a Kubernetes object: it has no kind".into())),
    };
    items.iter().try_for_each(|item| collect(item, implied, objects))
}

fn object(kind: &str, tree: &Tree) -> Result<Option<Object>, Fault> {
    let template = match kind {
        "Namespace" | "NetworkPolicy" | "Pod" => "",
        "Deployment" | "StatefulSet" | "DaemonSet" | "ReplicaSet" | "ReplicationController" | "Job" => "spec.template.",
        "CronJob" => "spec.jobTemplate.spec.template.",
        _ if kind.eq_ignore_ascii_case("NetworkPolicy") => return Err(("kind".into(), "write NetworkPolicy".into())),
        // To pass over its items would drop policies unseen.
        _ if matches!(tree.get("items"), Some(Tree::List(_))) => return Err(("kind".into(), "write List".into())),
        _ => return Ok(None),
    };
    if kind == "NetworkPolicy" && tree.text("apiVersion").is_some_and(|version| version != "networking.k8s.io/v1") {
        return Err(("apiVersion".into(), "only the policies of networking.k8s.io/v1 are enforced".into()));
    }
    let given = |key| tree.get("metadata").and_then(|metadata| metadata.text(key)).filter(|text| !text.is_empty());
    let name = given("name").ok_or(("metadata.name".into(), "the object needs a name".into()))?;
    let mut document = template.split_terminator('.').try_fold(tree, Tree::get).map_or(json!({}), Tree::to_json);
    if !document.is_object() || !matches!(document["metadata"], Value::Object(_) | Value::Null) {
        return Err((template.trim_end_matches('.').into(), "this is not a pod's template".into()));
    }
    document["metadata"]["name"] = name.into();
    document["metadata"]["namespace"] = given("namespace").unwrap_or("default").into();
    Ok(Some(match kind {
        "Namespace" => Object::Namespace(Namespace::completed(name, decode::<Namespace>("", &document)?.meta)),
        "NetworkPolicy" => Object::Policy(policy(&document)?),
        _ => Object::Pod(decode(template, &document)?),
    }))
}

/// A misspelt key would silently widen a policy, and `kubectl` refuses one too.
fn policy(document: &Value) -> Result<Policy, Fault> {
    const KEYS: [&str; 5] = ["apiVersion", "kind", "metadata", "spec", "status"];
    let mut unknown = Vec::from_iter(
        document.as_object().into_iter().flatten().map(|it| it.0.clone()).filter(|key| !KEYS.contains(&&**key)),
    );
    let mut note = |path: serde_ignored::Path<'_>| unknown.push(format!("spec.{path}").replace(".?", ""));
    let spec = serde_path_to_error::deserialize::<_, Option<Spec>>(serde_ignored::Deserializer::new(
        &document["spec"],
        &mut note,
    ));
    match (unknown.first(), spec) {
        (Some(path), _) => Err((path.escape_debug().to_string(), "a NetworkPolicy has no such key".into())),
        (None, Err(error)) => Err((format!("spec.{}", error.path()), error.inner().to_string())),
        (None, Ok(_)) => decode("", document),
    }
}

fn decode<T: DeserializeOwned>(prefix: &str, document: &Value) -> Result<T, Fault> {
    serde_path_to_error::deserialize(document)
        .map_err(|error| (format!("{prefix}{}", error.path()), error.inner().to_string()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(bytes: &[u8]) -> Vec<String> {
        read("a.yaml", bytes).unwrap().iter().map(|object| format!("{:?} {}", object.kind(), object.meta())).collect()
    }

    #[test]
    fn lists_documents_and_workloads_are_read_in_any_encoding() {
        let text = "\u{feff}---\r\n# nothing\r\n---\r\nkind: List\r\nitems:\r\n- {kind: Service, metadata: {name: s}}\r\n\
            - {kind: Pod, metadata: {name: p, creationTimestamp: null}}\r\n---\r\n\
            {\"kind\": \"NetworkPolicyList\", \"items\": [{\"metadata\": {\"name\": \"n\", \"namespace\": \"a\"}}]}\r\n---\r\n\
            kind: Deployment\r\nmetadata: {name: d}\r\nspec: {template: {metadata: {labels: {app: d}}}}\r\n";
        let utf16 = Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes));
        for bytes in [text.as_bytes(), &utf16] {
            assert_eq!(names(bytes), ["Pod default/p", "Policy a/n", "Pod default/d"]);
        }
    }

    #[test]
    fn a_fault_has_its_file_and_line() {
        let policy = |rule: &str| {
            format!(
                "kind: Pod\nmetadata: {{name: a}}\n---\nkind: NetworkPolicy\nmetadata: {{name: a}}\nspec:\n  ingress:\n{rule}"
            )
        };
        for (text, start) in [
            (
                policy("  - from:\n    - podSelecter: {}"),
                "a.yaml:9: spec.ingress.0.from.0.podSelecter: a NetworkPolicy has no",
            ),
            (policy("  - form: []"), "a.yaml:8: spec.ingress.0.form:"),
            (
                policy("  - ports:\n    - port: 80\n    - port: 70000"),
                "a.yaml:10: spec.ingress[0].ports[1].port: a port is",
            ),
            (
                policy("  - from:\n    - ipBlock:\n        cidr: 10.0.0.0"),
                "a.yaml:10: spec.ingress[0].from[0].ipBlock.cidr:",
            ),
            (policy("  - from: [\n"), "a.yaml:8: not valid YAML"),
            ("kind: Pod\nmetadata:\n  name: a\n  labels: {v: 1}".into(), "a.yaml:4: metadata.labels.v: invalid type"),
            ("kind: list\nitems: []".into(), "a.yaml:1: kind: write List"),
            ("hello".into(), "a.yaml:1: this is not a Kubernetes object"),
        ] {
            let error = read("a.yaml", text.as_bytes()).unwrap_err().to_string();
            assert!(error.starts_with(start), "{error}");
        }
    }
}
