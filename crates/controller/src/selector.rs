//! Kubernetes' `NodeSelector`.

use serde::Deserialize;

use crate::node::Node;

/// A node matches if it meets every requirement of any one term.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Selector {
    node_selector_terms: Vec<Term>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Term {
    match_expressions: Vec<Requirement>,
    match_fields: Vec<Requirement>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
struct Requirement {
    key: String,
    operator: Operator,
    #[serde(default)]
    values: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
enum Operator {
    DoesNotExist,
    Exists,
    Gt,
    In,
    Lt,
    NotIn,
}

impl Selector {
    /// Says what is wrong with it, if anything is.
    pub fn check(&self) -> Result<(), String> {
        if self.node_selector_terms.iter().all(|term| term.len() == 0) {
            return Err("it has no requirement, and so matches no node; leave it out to match all".into());
        }
        for term in &self.node_selector_terms {
            if let Some(field) = term.match_fields.iter().find(|field| field.key != "metadata.name") {
                return Err(format!("matchFields knows only metadata.name, not {:?}", field.key));
            }
            term.match_expressions.iter().chain(&term.match_fields).try_for_each(Requirement::check)?;
        }
        Ok(())
    }

    /// How many requirements the node's best term has. `None` if it does not match.
    pub fn specificity(&self, node: &Node) -> Option<usize> {
        let matches = |term: &&Term| {
            term.match_expressions.iter().all(|it| it.is_met_by(node.labels.get(&it.key)))
                && term.match_fields.iter().all(|it| it.is_met_by(Some(&node.name)))
        };
        self.node_selector_terms.iter().filter(matches).map(Term::len).max().filter(|count| *count > 0)
    }
}

impl Term {
    fn len(&self) -> usize {
        self.match_expressions.len() + self.match_fields.len()
    }
}

impl Requirement {
    fn check(&self) -> Result<(), String> {
        let (is_sound, wanted) = match self.operator {
            Operator::In | Operator::NotIn => (!self.values.is_empty(), "at least one value"),
            Operator::Exists | Operator::DoesNotExist => (self.values.is_empty(), "no values"),
            Operator::Gt | Operator::Lt => (self.bound().is_some(), "one whole number"),
        };
        if is_sound { Ok(()) } else { Err(format!("{:?} on {:?} takes {wanted}", self.operator, self.key)) }
    }

    fn bound(&self) -> Option<i64> {
        if let [bound] = self.values.as_slice() { bound.parse().ok() } else { None }
    }

    fn is_met_by(&self, value: Option<&String>) -> bool {
        let numbers = || value?.parse::<i64>().ok().zip(self.bound());
        match self.operator {
            Operator::In => value.is_some_and(|value| self.values.contains(value)),
            Operator::NotIn => value.is_none_or(|value| !self.values.contains(value)),
            Operator::Exists => value.is_some(),
            Operator::DoesNotExist => value.is_none(),
            Operator::Gt => numbers().is_some_and(|(value, bound)| value > bound),
            Operator::Lt => numbers().is_some_and(|(value, bound)| value < bound),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn selector(terms: Value) -> Selector {
        serde_json::from_value(json!({"nodeSelectorTerms": terms})).unwrap()
    }

    fn term(key: &str, operator: &str, values: &[&str]) -> Value {
        json!({"matchExpressions": [{"key": key, "operator": operator, "values": values}]})
    }

    fn node() -> Node {
        let labels = [("zone", "a"), ("cores", "8")].map(|(key, value)| (key.into(), value.into()));
        Node { name: "n1".into(), labels: labels.into(), ..Node::default() }
    }

    #[test]
    fn each_operator_has_its_kubernetes_meaning() {
        let cases: [(_, _, &[_], _); 12] = [
            ("zone", "In", &["b", "a"], true),
            ("rack", "In", &["a"], false),
            ("zone", "NotIn", &["a"], false),
            ("rack", "NotIn", &["a"], true),
            ("zone", "Exists", &[], true),
            ("rack", "Exists", &[], false),
            ("zone", "DoesNotExist", &[], false),
            ("rack", "DoesNotExist", &[], true),
            ("cores", "Gt", &["7"], true),
            ("cores", "Gt", &["8"], false),
            ("cores", "Lt", &["10"], true),
            ("zone", "Lt", &["10"], false),
        ];
        for (key, operator, values, matches) in cases {
            let selector = selector(json!([term(key, operator, values)]));
            assert_eq!(selector.check(), Ok(()));
            assert_eq!(selector.specificity(&node()).is_some(), matches, "{key} {operator} {values:?}");
        }
    }

    #[test]
    fn terms_are_alternatives_and_an_empty_one_matches_nothing() {
        let mut named = term("zone", "Exists", &[]);
        named["matchFields"] = json!([{"key": "metadata.name", "operator": "In", "values": ["n1"]}]);
        assert_eq!(selector(json!([term("rack", "Exists", &[]), named])).specificity(&node()), Some(2));
        assert_eq!(selector(json!([term("rack", "Exists", &[]), {}])).specificity(&node()), None);
    }

    #[test]
    fn senseless_requirements_are_refused() {
        for term in [term("a", "In", &[]), term("a", "Exists", &["x"]), term("a", "Gt", &["x"]), json!({})] {
            assert!(selector(json!([term])).check().is_err(), "{term}");
        }
    }
}
