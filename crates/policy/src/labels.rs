//! Labels, and selectors of them.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::Deserialize;

/// Sorted, and a third of the size of a map: a node holds those of every pod in the cluster.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(from = "Option<BTreeMap<Box<str>, Box<str>>>")]
pub struct Labels(Box<[(Box<str>, Box<str>)]>);

impl From<Option<BTreeMap<Box<str>, Box<str>>>> for Labels {
    fn from(map: Option<BTreeMap<Box<str>, Box<str>>>) -> Self {
        Self(map.into_iter().flatten().collect())
    }
}

impl Labels {
    pub fn get(&self, key: &str) -> Option<&str> {
        self.0.binary_search_by(|(other, _)| (**other).cmp(key)).ok().map(|position| &*self.0[position].1)
    }

    pub fn with(self, key: &str, value: &str) -> Self {
        Some(self.0.into_iter().chain([(key.into(), value.into())]).collect::<BTreeMap<_, _>>()).into()
    }
}

/// Requirements that must all hold. With none, it selects everything.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(from = "Document")]
pub struct Selector(Vec<Requirement>);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize)]
#[serde(try_from = "Expression")]
pub struct Requirement {
    key: String,
    /// `None` stands for any value.
    values: Option<BTreeSet<String>>,
    is_negated: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Document {
    match_labels: Option<BTreeMap<String, String>>,
    match_expressions: Option<Vec<Requirement>>,
}

#[derive(Deserialize)]
struct Expression {
    key: String,
    operator: Operator,
    values: Option<BTreeSet<String>>,
}

#[derive(Clone, Copy, Debug, Deserialize)]
enum Operator {
    In,
    NotIn,
    Exists,
    DoesNotExist,
}

impl From<Document> for Selector {
    fn from(Document { match_labels, match_expressions }: Document) -> Self {
        let equals = |(key, value)| Requirement { key, values: Some([value].into()), is_negated: false };
        let all = match_labels.into_iter().flatten().map(equals).chain(match_expressions.into_iter().flatten());
        // In one order, selectors that say the same share their sets.
        Self(all.collect::<BTreeSet<_>>().into_iter().collect())
    }
}

impl TryFrom<Expression> for Requirement {
    type Error = String;

    fn try_from(Expression { key, operator, values }: Expression) -> Result<Self, String> {
        let values = values.filter(|values| !values.is_empty());
        match (operator, &values) {
            (Operator::In | Operator::NotIn, None) => Err(format!("the operator {operator:?} needs values")),
            (Operator::Exists | Operator::DoesNotExist, Some(_)) => {
                Err(format!("the operator {operator:?} takes no values"))
            }
            _ => Ok(Self { key, values, is_negated: matches!(operator, Operator::NotIn | Operator::DoesNotExist) }),
        }
    }
}

impl Selector {
    pub fn selects(&self, labels: &Labels) -> bool {
        self.unmet(labels).next().is_none()
    }

    pub fn unmet<'a>(&'a self, labels: &'a Labels) -> impl Iterator<Item = &'a Requirement> {
        self.0.iter().filter(|Requirement { key, values, is_negated }| {
            let has = labels.get(key).is_some_and(|value| values.as_ref().is_none_or(|values| values.contains(value)));
            has == *is_negated
        })
    }
}

/// As `kubectl --selector` takes it.
impl fmt::Display for Requirement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let key = self.key.escape_debug();
        let values = Vec::from_iter(self.values.iter().flatten().map(|value| value.escape_debug().to_string()));
        match (&values[..], self.is_negated) {
            ([], false) => write!(f, "{key}"),
            ([], true) => write!(f, "!{key}"),
            ([value], false) => write!(f, "{key}={value}"),
            ([value], true) => write!(f, "{key}!={value}"),
            (_, false) => write!(f, "{key} in ({})", values.join(",")),
            (_, true) => write!(f, "{key} notin ({})", values.join(",")),
        }
    }
}
