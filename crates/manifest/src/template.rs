//! Putting values into YAML, in such a way that they stay values.

use std::fmt::Write;

use serde_json::Value;

/// Replaces the `${name}` of each line that has one by that field of `values`. A line whose value is null is left out.
pub fn fill(template: &str, values: &Value) -> String {
    let fill_line = |line: &str| {
        let Some((before, rest)) = line.split_once("${") else { return Some(line.to_owned()) };
        let (name, after) = rest.split_once('}').expect("a placeholder ends on its line");
        let value = values.get(name).expect("every placeholder has a value");
        (!value.is_null()).then(|| format!("{before}{}{after}", flow(value)))
    };
    template.split_inclusive('\n').filter_map(fill_line).collect()
}

/// A value on one line. Keys are ours, and need no quotes.
fn flow(value: &Value) -> String {
    match value {
        Value::String(text) => quote(text),
        Value::Array(items) => format!("[{}]", Vec::from_iter(items.iter().map(flow)).join(", ")),
        Value::Object(fields) => {
            let fields = fields.iter().map(|(key, value)| format!("{key}: {}", flow(value)));
            format!("{{{}}}", Vec::from_iter(fields).join(", "))
        }
        Value::Null | Value::Bool(_) | Value::Number(_) => value.to_string(),
    }
}

/// JSON's quoting would not do: it leaves characters bare that YAML forbids, or takes for the end of a line.
fn quote(text: &str) -> String {
    let mut quoted = String::from('"');
    for c in text.chars() {
        // Writing to a string cannot fail.
        let _ = match c {
            '"' | '\\' => write!(quoted, "\\{c}"),
            ' '..='~' => write!(quoted, "{c}"),
            _ => write!(quoted, "\\U{:08x}", u32::from(c)),
        };
    }
    quoted + "\""
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_value_is_never_read_as_yaml_or_as_a_placeholder() {
        let values = json!({"a": ["${b}", "\"\\\n\u{85}"], "b": null, "c": {"port": 1, "host": "no"}});
        let expected = r#"a: ["${b}", "\"\\\U0000000a\U00000085"]
c: [{host: "no", port: 1}]
"#;
        assert_eq!(fill("a: ${a}\nb: ${b}\nc: [${c}]\n", &values), expected);
    }
}
