//! Telling a newcomer what keeps a sandbox from working, and what to do.

use std::fs;

use cni::Code;

use crate::Error;

/// A setting by which a distribution withholds user namespaces.
struct Switch {
    name: &'static str,
    withheld: &'static str,
    allowed: &'static str,
    meaning: &'static str,
}

const SWITCHES: [Switch; 3] = [
    Switch {
        name: "user.max_user_namespaces",
        withheld: "0",
        allowed: "10000",
        meaning: "user namespaces are turned off here",
    },
    Switch {
        name: "kernel.unprivileged_userns_clone",
        withheld: "0",
        allowed: "1",
        meaning: "only root may make user namespaces here",
    },
    Switch {
        name: "kernel.apparmor_restrict_unprivileged_userns",
        withheld: "1",
        allowed: "0",
        meaning: "AppArmor restricts user namespaces here, as it does on Ubuntu 23.10 and later",
    },
];

const MODULES: &str = "bridge veth vxlan nf_tables nft_chain_nat nft_nat nft_masq nft_ct nft_fib_inet sch_tbf";

/// What to say should a user namespace fail. Ask beforehand: inside one, the settings read differently.
pub(crate) fn user_namespace_advice() -> String {
    advice(|name| fs::read_to_string(format!("/proc/sys/{}", name.replace('.', "/"))).ok())
}

fn advice(sysctl: impl Fn(&str) -> Option<String>) -> String {
    match SWITCHES.iter().find(|switch| sysctl(switch.name).is_some_and(|value| value.trim() == switch.withheld)) {
        Some(Switch { name, allowed, meaning, .. }) => {
            format!("{meaning}. Run this command with sudo, or allow them: sudo sysctl -w {name}={allowed}")
        }
        None => "this system does not allow a user namespace. Run this command with sudo; in a container, \
                 start that with --privileged"
            .to_owned(),
    }
}

/// Adds a cure to a refusal by the kernel, which does not load modules on demand for everyone.
pub(crate) fn suspect_modules(error: Error) -> Error {
    match &error {
        Error::Network(cause) if cause.code == Code::KERNEL => {}
        Error::Kernel(cause) | Error::Agent(agent::Error::Kernel(cause)) if cause.is_unsupported() => {}
        _ => return error,
    }
    Error::Obstacle(format!(
        "{error}. A kernel module may be missing: run `sudo modprobe -a {MODULES}`, or reboot if the kernel has \
         been upgraded"
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_setting_that_is_in_the_way_is_named() {
        let ubuntu = |name: &str| Some(if name.starts_with("user.") { "63000\n" } else { "1\n" }.to_owned());
        assert!(advice(ubuntu).ends_with("sysctl -w kernel.apparmor_restrict_unprivileged_userns=0"));
        assert!(advice(|_| None).contains("--privileged"));
    }

    #[test]
    fn modules_are_suspected_only_when_the_kernel_refused() {
        let is_suspected = |code| suspect_modules(cni::Error::new(code, "no").into()).to_string().contains("modprobe");
        assert!(is_suspected(Code::KERNEL));
        assert!(!is_suspected(Code::INVALID_CONFIG));
    }
}
