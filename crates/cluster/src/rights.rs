//! Asking the API server what the caller may do.

use std::fmt;

use futures_util::future::try_join_all;
use serde_json::json;

use crate::{Api, Result};

const REVIEWS: &str = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews";

/// One verb on one resource.
#[derive(Clone, Debug)]
pub struct Right {
    /// Such as `list`.
    pub verb: &'static str,
    /// As kubectl writes it, such as `pods/exec` or `networkpolicies.networking.k8s.io`.
    pub resource: &'static str,
    /// `None` for all.
    pub namespace: Option<String>,
}

impl Right {
    /// One that holds in the whole cluster.
    pub fn everywhere(verb: &'static str, resource: &'static str) -> Self {
        Self { verb, resource, namespace: None }
    }
}

impl fmt::Display for Right {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.verb, self.resource)?;
        self.namespace.iter().try_for_each(|namespace| write!(f, " in namespace {namespace}"))
    }
}

impl Api {
    /// Those of these rights that the caller lacks.
    pub async fn missing(&self, rights: Vec<Right>) -> Result<Vec<Right>> {
        let review = async |right: Right| {
            let (resource, group) = right.resource.split_once('.').unwrap_or((right.resource, ""));
            let (resource, subresource) = resource.split_once('/').unwrap_or((resource, ""));
            let attributes = json!({
                "verb": right.verb, "group": group, "resource": resource, "subresource": subresource,
                "namespace": right.namespace,
            });
            let answer = self.create_and_read(REVIEWS, &json!({"spec": {"resourceAttributes": attributes}})).await?;
            Ok((answer["status"]["allowed"] != true).then_some(right))
        };
        try_join_all(rights.into_iter().map(review)).await.map(|all| all.into_iter().flatten().collect())
    }
}
