//! What the library adds to a chain of three plugins: `Runtime::add`, beside starting the same programs by hand.
//!
//! This program is its own plugin, and does nothing as one. It prints the two medians in milliseconds, as JSON.

use std::error::Error;
use std::io::{self, Write};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs};

use podwire_runtime::cni::AttachmentId;
use podwire_runtime::{Container, Network, Runtime};
use serde_json::json;

const ROUNDS: usize = 1001;
const RESULT: &str =
    r#"{"cniVersion": "1.0.0", "interfaces": [{"name": "eth0"}], "ips": [{"address": "10.1.0.2/24"}]}"#;

fn main() -> Result<(), Box<dyn Error>> {
    if env::var_os("CNI_COMMAND").is_some() {
        io::copy(&mut io::stdin(), &mut io::sink())?;
        return Ok(io::stdout().write_all(RESULT.as_bytes())?);
    }
    // On the real disk, as a node's cache is.
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
    let plugin = folder.path().join("idle");
    fs::hard_link(env::current_exe()?, &plugin)?;
    let entry = json!({"type": "idle", "ipam": {"type": "host-local", "subnet": "10.1.0.0/24"}});
    let network =
        Network::from_list(&json!({"cniVersion": "1.0.0", "name": "pods", "plugins": [entry, entry, entry]}))?;
    let runtime = Runtime::new([folder.path()]).with_cache_dir(folder.path());

    let (mut by_hand, mut by_library, input) = (Vec::new(), Vec::new(), entry.to_string());
    for round in 0..ROUNDS {
        let start = Instant::now();
        for _ in network.plugins() {
            let mut command = Command::new(&plugin);
            command.env("CNI_COMMAND", "ADD").stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
            let mut child = command.spawn()?;
            child.stdin.take().ok_or("no pipe")?.write_all(input.as_bytes())?;
            child.wait_with_output()?;
        }
        by_hand.push(start.elapsed());

        let id = AttachmentId { container_id: format!("c{round}").parse()?, ifname: "eth0".parse()? };
        let (container, start) = (Container::new(id, "/run/netns/none"), Instant::now());
        runtime.add(&network, &container)?;
        by_library.push(start.elapsed());
        runtime.del(&network, &container)?;
    }
    println!("{}", json!([median_ms(by_hand), median_ms(by_library)]));
    Ok(())
}

fn median_ms(mut times: Vec<Duration>) -> f64 {
    times.sort();
    times[times.len() / 2].as_secs_f64() * 1000.0
}
