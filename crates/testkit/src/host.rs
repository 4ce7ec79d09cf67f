//! A throwaway node.

use std::ffi::OsStr;
use std::fs;
use std::io::{BufRead, BufReader};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};

use crate::harness::{eventually, find_program, reference_dir};
use crate::netns::{sorted, stdout_of};
use crate::{Family, Netns, Pod, items};

/// A node with its own network, `/run`, `/var/lib` and `/sys`, which vanishes when dropped.
///
/// Its link `uplink` holds its default routes and leads to [`outside`](Self::outside), and from there nowhere.
/// Forwarding and `br_netfilter` start off. It dereferences to its [`Netns`].
pub struct Host {
    /// The rest of the world, behind the link `downlink`. It has no route to any pod.
    pub outside: Netns,
    netns: Netns,
    holder: Child,
    serial: AtomicU32,
    pub(crate) own_links: Vec<String>,
}

impl Host {
    /// The folder that plugins are installed in, and their `CNI_PATH`.
    pub const PLUGIN_DIR: &str = "/run/plugins";
    /// The whole `PATH` of our plugins. It is empty unless a test [provides](Self::provide) a program.
    pub const TOOL_DIR: &str = "/run/tools";
    /// The names that podwire's multi-call plugin answers to.
    pub const PLUGINS: [&str; 20] = [
        "loopback",
        "host-local",
        "bridge",
        "ptp",
        "portmap",
        "bandwidth",
        "podwire",
        "dhcp",
        "dummy",
        "firewall",
        "flannel",
        "host-device",
        "ipvlan",
        "macvlan",
        "sbr",
        "static",
        "tap",
        "tuning",
        "vlan",
        "vrf",
    ];

    /// Starts a node with no plugins.
    pub fn start() -> Self {
        let mut holder = Command::new("unshare")
            .args(["--net", "--mount", "sh", "-ec", include_str!("host.sh")])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .expect("util-linux is installed");
        let greeting = BufReader::new(holder.stdout.take().expect("stdout is piped")).lines().next();
        assert!(matches!(greeting, Some(Ok(line)) if line == "ready"), "the host did not start");

        let netns = Netns::at(format!("/proc/{}/ns/net", holder.id()));
        let outside = Netns::at(format!("/proc/{}/root/run/netns/outside", holder.id()));
        Self { outside, own_links: netns.link_names(), netns, holder, serial: AtomicU32::new(1) }
    }

    /// The host's address on its uplink.
    pub fn address(&self, family: Family) -> IpAddr {
        uplink_address(family, 2)
    }

    /// The address of [`outside`](Self::outside).
    pub fn outside_address(&self, family: Family) -> IpAddr {
        uplink_address(family, 1)
    }

    /// Makes a pod with an empty network namespace, as a runtime does before it calls ADD.
    pub fn pod(&self, id: &str) -> Pod {
        let name = format!("pod-{}", self.serial.fetch_add(1, Ordering::Relaxed));
        stdout_of(self.command("ip").args(["netns", "add", &name]));
        let path = format!("/run/netns/{name}");
        Pod::new(id, &path, Netns::at(self.path(&path)))
    }

    /// Destroys a pod's namespace with no DEL, and waits for the kernel to remove the links that led into it.
    pub fn destroy(&self, pod: &Pod) {
        let links = pod.json("ip -j link");
        let peers: Vec<_> = items(&links).iter().filter_map(|link| link["link_index"].as_u64()).collect();
        let is_peer = |link: &String| {
            let index = fs::read_to_string(self.path(format!("/sys/class/net/{link}/ifindex")));
            index.map_or(true, |index| index.trim().parse().is_ok_and(|index| peers.contains(&index)))
        };
        stdout_of(self.command("umount").args(["--lazy", &pod.netns_path]));
        fs::remove_file(self.path(&pod.netns_path)).expect("the mount point is a plain file again");
        eventually("the pod's links are gone", || !self.link_names().iter().any(is_peer));
    }

    /// Gives the host a new boot id. Links, rules and files stay as they are.
    pub fn change_boot_id(&self) {
        let id = format!("00000000-0000-4000-8000-{:012}", self.serial.fetch_add(1, Ordering::Relaxed));
        self.sh(&format!("echo {id} >/run/{id}; mount --bind /run/{id} /proc/sys/kernel/random/boot_id"));
    }

    /// Installs podwire's multi-call plugin under all its names, in place of whatever had them.
    pub fn install(&self, binary: &Path) {
        for name in Self::PLUGINS {
            self.symlink(binary, Self::PLUGIN_DIR, name);
        }
    }

    /// Installs some of the reference plugins, in place of whatever had their names.
    pub fn install_reference(&self, names: &[&str]) {
        for name in names {
            self.symlink(&reference_dir().join(name), Self::PLUGIN_DIR, name);
        }
    }

    /// Installs a shell script as a plugin. It can count on the shell's built-in commands only.
    pub fn install_script(&self, name: &str, body: &str) {
        let script = format!("/run/scripts/{name}");
        self.write(&script, format!("#!/bin/sh\n{body}\n"));
        fs::set_permissions(self.path(&script), fs::Permissions::from_mode(0o755)).expect("the script was written");
        self.symlink(script.as_ref(), Self::PLUGIN_DIR, name);
    }

    /// Puts one of the machine's programs on the plugins' `PATH`, under the name `alias`.
    pub fn provide(&self, program: &str, alias: &str) {
        self.symlink(&find_program(program).expect("the test needs this program"), Self::TOOL_DIR, alias);
    }

    fn symlink(&self, target: &Path, dir: &str, name: &str) {
        let link = self.path(dir).join(name);
        fs::create_dir_all(self.path(dir)).expect("/run is writable");
        fs::remove_file(&link).ok();
        symlink(target, link).expect("the name is free");
    }

    /// A command that will run on the host, in `/`, and see its network and its files.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(find_program("nsenter").expect("util-linux is installed"));
        command.args(["--net", "--mount", "--target", &self.holder.id().to_string(), "--"]).arg(program);
        command
    }

    /// Runs a shell script on the host that must succeed, and returns what it printed.
    pub fn sh(&self, script: &str) -> String {
        stdout_of(self.command("sh").args(["-ec", script]))
    }

    /// Where the test finds one of the host's files. The path must not lead through an absolute symbolic link,
    /// such as `/var/run`, which would resolve on the machine.
    pub fn path(&self, path: impl AsRef<Path>) -> PathBuf {
        format!("/proc/{}/root/{}", self.holder.id(), path.as_ref().display()).into()
    }

    /// Reads one of the host's files.
    #[track_caller]
    pub fn read(&self, path: &str) -> String {
        fs::read_to_string(self.path(path)).unwrap_or_else(|error| panic!("{path}: {error}"))
    }

    /// Writes a file under the host's `/run` or `/var/lib`, making its folders.
    pub fn write(&self, path: &str, content: impl AsRef<[u8]>) {
        assert!(path.starts_with("/run/") || path.starts_with("/var/lib/"), "{path} belongs to the machine");
        let file = self.path(path);
        fs::create_dir_all(file.parent().expect("it is in a folder"))
            .and_then(|()| fs::write(&file, content))
            .unwrap_or_else(|error| panic!("{path}: {error}"));
    }

    /// The names in one of the host's folders, sorted. A missing folder has none.
    pub fn list(&self, dir: &str) -> Vec<String> {
        let entries = fs::read_dir(self.path(dir)).into_iter().flatten().flatten();
        sorted(entries.map(|entry| entry.file_name().to_string_lossy().into_owned()))
    }
}

fn uplink_address(family: Family, last: u8) -> IpAddr {
    match family {
        Family::V4 => Ipv4Addr::new(192, 0, 2, last).into(),
        Family::V6 => Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, last.into()).into(),
    }
}

impl std::ops::Deref for Host {
    type Target = Netns;

    fn deref(&self) -> &Netns {
        &self.netns
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        // Waiting closes the holder's stdin, which is its cue to exit.
        self.holder.wait().ok();
    }
}
