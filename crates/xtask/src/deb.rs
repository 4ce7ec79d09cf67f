//! The Debian package. It has no scripts, so installing it starts nothing and changes no network.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::platform::Platform;
use crate::shell;

const VERSION: &str = env!("CARGO_PKG_VERSION");
/// Not `/usr/lib/cni`, which belongs to Debian's package of the reference plugins.
pub const PLUGIN_DIR: &str = "usr/lib/podwire/cni";
const COMPLETIONS: [(&str, &str); 3] = [
    ("bash", "usr/share/bash-completion/completions/podwire"),
    ("fish", "usr/share/fish/vendor_completions.d/podwire.fish"),
    ("zsh", "usr/share/zsh/vendor-completions/_podwire"),
];

/// Packs the binaries that have been built for a platform, and returns the package.
pub fn build(platform: Platform) -> Result<PathBuf> {
    let (dist, architecture) = (platform.dist_dir(), platform.architecture()?);
    let root = dist.join(".deb");
    shell::empty_folder(&root)?;
    let put = |path: &str, content: &[u8]| -> Result<()> {
        let path = root.join(path);
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        Ok(fs::write(path, content)?)
    };
    // This machine's own build says what every build has.
    let podwire = || Command::new(Platform::Native.dist_dir().join("podwire"));

    for name in ["podwire", "podwire-cni"] {
        put(&format!("usr/bin/{name}"), &fs::read(dist.join(name))?)?;
    }
    link_plugins(podwire(), &root.join(PLUGIN_DIR))?;
    for unit in fs::read_dir(shell::repository("deploy/systemd"))?.flatten() {
        let text = fs::read_to_string(unit.path())?.replace("/opt/cni/bin", &format!("/{PLUGIN_DIR}"));
        put(&format!("lib/systemd/system/{}", unit.file_name().display()), text.as_bytes())?;
    }
    for (name, path) in COMPLETIONS {
        put(path, (shell::read(podwire().args(["completions", name]))? + "\n").as_bytes())?;
    }
    shell::run(podwire().arg("man-pages").arg(root.join("usr/share/man/man1")))?;
    put("usr/share/doc/podwire/copyright", &fs::read(shell::repository("LICENSE"))?)?;
    let control = format!(
        "Package: podwire\nVersion: {VERSION}\nArchitecture: {architecture}\nMaintainer: The podwire project\n\
         Section: net\nPriority: optional\n\
         Description: pod network of a Kubernetes cluster, and CNI plugins\n \
         The range controller, the node agent, the tools that set up and diagnose\n \
         nodes, and replacements for the reference CNI plugins in /{PLUGIN_DIR}.\n"
    );
    put("DEBIAN/control", control.as_bytes())?;

    let package = dist.join(format!("podwire_{VERSION}_{architecture}.deb"));
    let pack = r#"gzip -9n usr/share/man/man1/*; chmod -R u=rwX,go=rX .; chmod 755 usr/bin/*
        dpkg-deb --root-owner-group -Zxz -z3 --build . "$0" >&2"#;
    shell::run(Command::new("sh").args(["-ec", pack]).arg(&package).current_dir(&root))?;
    fs::remove_dir_all(root)?;
    Ok(package)
}

/// Gives `folder` the names that `install-cni` would, each leading to the packaged program.
fn link_plugins(mut podwire: Command, folder: &Path) -> Result<()> {
    fs::create_dir_all(folder)?;
    shell::read(podwire.args(["install-cni", "--bin-dir"]).arg(folder))?;
    fs::remove_dir_all(folder.join(".podwire"))?;
    fs::remove_file(folder.join("podwire-cni"))?;
    Ok(std::os::unix::fs::symlink("../../../bin/podwire-cni", folder.join("podwire-cni"))?)
}
