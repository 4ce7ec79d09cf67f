//! The reference's rules in legacy iptables, which only the `iptables` program can change.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::process::{Command, Stdio};

use cni::Code;
use kernel::{IpFamily, xtables};
use store::{Error, Result};

use super::ContainerChains;

/// How long to wait for the xtables lock, in seconds.
const LOCK_WAIT: &str = "20";
/// Where the programs are when the runtime gives its plugins no useful `PATH`.
const FOLDERS: [&str; 3] = ["", "/usr/sbin/", "/sbin/"];

pub fn exists(chains: &ContainerChains<'_>) -> Result<bool> {
    Ok(is_mentioned(IpFamily::V4, chains)? || is_mentioned(IpFamily::V6, chains)?)
}

pub fn remove(chains: &ContainerChains<'_>) -> Result<()> {
    for family in IpFamily::ALL {
        if !is_mentioned(family, chains)? {
            continue;
        }
        let Some(program) = find_program(family) else {
            // Failing would keep the pod in Terminating, and could not succeed later either.
            store::warn(format_args!(
                "legacy {family} nat rules of the reference plugins stay: install iptables to clear them"
            ));
            continue;
        };
        let listing = run(&program, &["-w", LOCK_WAIT, "-t", "nat", "-S"], "")?;
        if let Some(script) = removal_script(&listing, chains) {
            run(&format!("{program}-restore"), &["-w", LOCK_WAIT, "--noflush"], &script)?;
        }
    }
    Ok(())
}

fn is_mentioned(family: IpFamily, chains: &ContainerChains<'_>) -> Result<bool> {
    let mark = chains.only().unwrap_or_else(|| chains.network_mark());
    Ok(xtables::LegacyTable::read(family, "nat")?.is_some_and(|table| table.mentions(&mark)))
}

/// A plain `iptables` may be the nft variant, which cannot see these rules.
fn find_program(family: IpFamily) -> Option<String> {
    let name = family.pick("iptables", "ip6tables");
    let mut candidates =
        ["-legacy", ""].into_iter().flat_map(|variant| FOLDERS.map(|at| format!("{at}{name}{variant}")));
    candidates.find(|program| run(program, &["--version"], "").is_ok_and(|version| !version.contains("nf_tables")))
}

/// One transaction for `iptables-restore`, made from the lines of `iptables -S`, which are in its syntax already.
fn removal_script(listing: &str, wanted: &ContainerChains<'_>) -> Option<String> {
    let only = wanted.only().filter(|chain| listing.lines().any(|line| line.strip_prefix("-N ") == Some(chain)));
    let (mut script, mut chains) = (String::from("*nat\n"), BTreeSet::from_iter(only.as_deref()));
    let jumps = listing.lines().filter_map(|line| line.strip_prefix("-A "));
    for rule in jumps.filter(|rule| rule.split(' ').next() == Some(wanted.entry)) {
        if let Some((matches, chain)) = rule.rsplit_once(" -j ")
            && wanted.includes(chain, &matches.replace("\\\"", "\""))
        {
            script += &format!("-D {rule}\n");
            chains.insert(chain);
        }
    }
    script.extend(chains.iter().map(|chain| format!("-F {chain}\n-X {chain}\n")));
    (!chains.is_empty()).then(|| script + "COMMIT\n")
}

fn run(program: &str, args: &[&str], input: &str) -> Result<String> {
    let exchange = || -> io::Result<_> {
        let mut command = Command::new(program);
        let mut child =
            command.args(args).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
        // If it stops reading, its exit status says why.
        let _ = child.stdin.take().map(|mut stdin| stdin.write_all(input.as_bytes()));
        child.wait_with_output()
    };
    let problem = match exchange() {
        Ok(output) if output.status.success() => return Ok(String::from_utf8_lossy(&output.stdout).into_owned()),
        Ok(output) => String::from_utf8_lossy(&output.stderr).trim().to_owned(),
        Err(cause) => cause.to_string(),
    };
    Err(Error::new(
        Code::TRY_AGAIN_LATER,
        format!("{program} could not remove the reference plugins' rules: {problem}"),
    ))
}

#[cfg(test)]
mod tests {
    use cni::AttachmentId;
    use store::Feature;

    use super::*;
    use crate::system::reference::Whose;

    const LISTING: &str = r#"-N CNI-0ba564a1be8a2622818b1d11
-N CNI-111111111111111111111111
-N CNI-222222222222222222222222
-A POSTROUTING -m comment --comment "CNI portfwd requiring masquerade" -j CNI-HOSTPORT-MASQ
-A POSTROUTING -s 10.80.0.2/32 -m comment --comment "name: \"pods\" id: \"c0ffee01\"" -j CNI-0ba564a1be8a2622818b1d11
-A POSTROUTING -s 10.80.0.3/32 -m comment --comment "name: \"pods\" id: \"dead\"" -j CNI-111111111111111111111111
-A POSTROUTING -s 10.81.0.2/32 -m comment --comment "name: \"pods2\" id: \"other\"" -j CNI-222222222222222222222222
"#;

    #[test]
    fn gc_spares_listed_containers_and_other_networks() {
        let valid = [AttachmentId { container_id: "c0ffee01".parse().unwrap(), ifname: "eth0".parse().unwrap() }];
        let network = "pods".parse().unwrap();
        let chains = ContainerChains::new(&network, Feature::Masquerade, Whose::AllBut(&valid)).unwrap();
        let expected = r#"*nat
-D POSTROUTING -s 10.80.0.3/32 -m comment --comment "name: \"pods\" id: \"dead\"" -j CNI-111111111111111111111111
-F CNI-111111111111111111111111
-X CNI-111111111111111111111111
COMMIT
"#;
        assert_eq!(removal_script(LISTING, &chains).unwrap(), expected);
    }
}
