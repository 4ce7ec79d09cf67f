//! Values that several flags take.

use std::time::Duration;

use ipnet::IpNet;

pub fn cidr(text: &str) -> Result<IpNet, &'static str> {
    text.trim().parse().map_err(|_| "write a CIDR like 10.244.0.0/16 or fd00:244::/56")
}

pub fn duration(text: &str) -> Result<Duration, &'static str> {
    let duration = text.parse::<jiff::SignedDuration>().ok().and_then(|signed| Duration::try_from(signed).ok());
    let is_sensible = |duration: &Duration| !duration.is_zero() && *duration <= Duration::from_hours(24);
    duration.filter(is_sensible).ok_or("write a time of up to a day, like 15s, 500ms or 1m30s")
}

/// A name that Kubernetes accepts, which is also safe in a URL.
pub fn object_name(text: &str) -> Result<String, &'static str> {
    let is_letter = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    let is_label = |label: &str| {
        label.starts_with(is_letter) && label.ends_with(is_letter) && label.chars().all(|c| is_letter(c) || c == '-')
    };
    let is_valid = text.len() <= 253 && text.split('.').all(is_label);
    is_valid.then(|| text.to_owned()).ok_or("use lower-case letters and digits, with '-' or '.' between them")
}

/// A name that the kernel accepts for a link.
pub fn link_name(text: &str) -> Result<String, &'static str> {
    if cfg!(windows) && !text.is_empty() {
        return Ok(text.to_owned());
    }
    let is_forbidden = |c: char| c.is_whitespace() || matches!(c, '/' | ':');
    let is_valid = (1..16).contains(&text.len()) && !matches!(text, "." | "..") && !text.contains(is_forbidden);
    is_valid.then(|| text.to_owned()).ok_or("write the name of a link, of at most 15 bytes, like eth0")
}
