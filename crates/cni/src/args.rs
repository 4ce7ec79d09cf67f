//! The `CNI_ARGS` variable.

use std::fmt;
use std::str::FromStr;

use crate::error::{Code, Error, Result, excerpt};

/// The pairs of `CNI_ARGS`, in order.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Args(Vec<(String, String)>);

impl Args {
    /// The last value given for `key`, unless it is empty.
    pub fn get(&self, key: &str) -> Option<&str> {
        self.iter().rfind(|(name, _)| *name == key).map(|(_, value)| value).filter(|value| !value.is_empty())
    }

    /// Every pair.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = (&str, &str)> {
        self.0.iter().map(|(key, value)| (key.as_str(), value.as_str()))
    }

    /// Appends a pair. The format has no escapes, so a separator in either part is an error.
    pub fn push(&mut self, key: &str, value: &str) -> Result<()> {
        if key.is_empty() || key.contains([';', '=', '\0']) || value.contains([';', '\0']) {
            return Err(invalid_pair(&format!("{key}={value}")));
        }
        self.0.push((key.to_owned(), value.to_owned()));
        Ok(())
    }

    /// Refuses keys outside `known`, unless the caller passed `IgnoreUnknown`.
    pub fn allow_only(&self, known: &[&str]) -> Result<()> {
        if self.get("IgnoreUnknown").is_some_and(is_true) {
            return Ok(());
        }
        match self.iter().find(|(key, _)| *key != "IgnoreUnknown" && !known.contains(key)) {
            None => Ok(()),
            Some((key, _)) => Err(Error::new(
                Code::INVALID_ENVIRONMENT,
                format!("CNI_ARGS has the unknown key {:?}; remove it or add IgnoreUnknown=1", excerpt(key, 80)),
            )),
        }
    }
}

/// How the protocol's variables spell "yes".
pub(crate) fn is_true(value: &str) -> bool {
    value == "1" || value.eq_ignore_ascii_case("true")
}

fn invalid_pair(pair: &str) -> Error {
    let msg = format!("CNI_ARGS has the invalid pair {:?}; write KEY=VALUE;KEY=VALUE", excerpt(pair, 80));
    Error::new(Code::INVALID_ENVIRONMENT, msg)
}

impl FromStr for Args {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut args = Self::default();
        for pair in text.split(';').filter(|pair| !pair.is_empty()) {
            let (key, value) = pair.split_once('=').ok_or_else(|| invalid_pair(pair))?;
            args.push(key, value)?;
        }
        Ok(args)
    }
}

impl fmt::Display for Args {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (position, (key, value)) in self.iter().enumerate() {
            write!(f, "{}{key}={value}", if position == 0 { "" } else { ";" })?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unknown_keys_need_the_callers_consent_wherever_it_stands() {
        let allows = |text: &str| text.parse::<Args>().unwrap().allow_only(&["IP"]).is_ok();
        assert!(allows("IP=10.0.0.2"));
        assert!(allows("K8S_POD_NAME=web;IgnoreUnknown=1"));
        assert!(allows("IgnoreUnknown=True;K8S_POD_NAME=web;"));
        assert!(!allows("K8S_POD_NAME=web"));
        assert!(!allows("IgnoreUnknown=0;K8S_POD_NAME=web"));
    }

    #[test]
    fn a_value_cannot_smuggle_a_second_pair() {
        assert!(Args::default().push("K8S_POD_NAME", "web;IP=10.0.0.9").is_err());
    }

    #[test]
    fn a_word_without_a_value_is_named() {
        assert!("A=1;oops".parse::<Args>().unwrap_err().msg.contains("\"oops\""));
    }
}
