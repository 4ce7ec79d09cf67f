//! Refusing a command that is about one node, on a machine that is none.

use std::io;
use std::path::Path;

use agent::Folders;
use host::state::Store;

use crate::commands::WrongUsage;

const KUBELET_STATE: &str = "/var/lib/kubelet";

/// Fails unless podwire has left state here, or with `folders`, unless anything of CNI or a kubelet is here.
pub fn refuse(command: &str, folders: Option<&Folders>) -> Result<(), WrongUsage> {
    // A folder that may not be read is a node's.
    let is_used = |folder: &Path| match folder.read_dir() {
        Ok(mut entries) => entries.next().is_some(),
        Err(error) => error.kind() != io::ErrorKind::NotFound,
    };
    let others = folders.map(|it| [&it.bin, &it.conf, Path::new(KUBELET_STATE)]);
    if is_used(Store::from_env().root()) || others.into_iter().flatten().any(is_used) {
        return Ok(());
    }
    Err(WrongUsage(format!(
        "this machine is not a node of podwire's; name one, as in `podwire {command} NODE`, or see them all with \
         `podwire status --cluster`"
    )))
}
