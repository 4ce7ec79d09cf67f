//! `static`: the addresses that the config or the runtime names. It keeps no state.

use std::net::IpAddr;

use cni::{AddResult, Args, Attachment, Code, Dns, IpConfig, Route};
use ipnet::IpNet;
use serde::Deserialize;
use store::{Error, Result};

use crate::call::{Call, KNOWN_ARGS, Verbs, expect, invalid};
use crate::system::keys::ArgsKeys;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Keys {
    ipam: IpamKeys,
    args: ArgsKeys<Overrides>,
    runtime_config: Overrides,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct IpamKeys {
    addresses: Vec<AddressKeys>,
    routes: Vec<Route>,
    dns: Dns,
}

#[derive(Deserialize)]
struct AddressKeys {
    address: IpNet,
    gateway: Option<IpAddr>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Overrides {
    ips: Vec<IpNet>,
}

pub struct Static;

fn assign(call: &Call<'_>, args: &Args) -> Result<AddResult> {
    args.allow_only(KNOWN_ARGS)?;
    let Keys { ipam, args: ArgsKeys { cni: overrides }, runtime_config } = call.config.decode()?;
    let plain = |address| IpConfig { address, gateway: None, interface: None };
    let mut ips = Vec::from_iter(ipam.addresses.iter().map(|it| IpConfig { gateway: it.gateway, ..plain(it.address) }));
    ips.extend(list(args, "IP", "10.1.0.5/24")?.into_iter().map(plain));
    for gateway in list::<IpAddr>(args, "GATEWAY", "10.1.0.1")? {
        ips.iter_mut().filter(|ip| ip.address.contains(&gateway)).for_each(|ip| ip.gateway = Some(gateway));
    }
    if let Some(replacement) = [runtime_config.ips, overrides.ips].into_iter().find(|list| !list.is_empty()) {
        ips = replacement.into_iter().map(plain).collect();
    }
    Ok(AddResult { ips, routes: ipam.routes, dns: ipam.dns, ..AddResult::default() })
}

fn list<T: std::str::FromStr>(args: &Args, key: &str, example: &str) -> Result<Vec<T>> {
    let fault =
        |text| Error::new(Code::INVALID_ENVIRONMENT, format!("CNI_ARGS {key}: {text:.80?} is not like {example}"));
    let items = args.get(key).into_iter().flat_map(|list| list.split(','));
    items.map(|text| text.trim().parse().map_err(|_| fault(text))).collect()
}

impl Verbs for Static {
    fn validate(&self, call: &Call<'_>, args: &Args) -> Result<()> {
        assign(call, args).map(drop)
    }

    fn add(&self, call: &Call<'_>, attachment: &Attachment) -> Result<AddResult> {
        let result = Some(assign(call, &attachment.args()?)?).filter(|result| !result.ips.is_empty());
        result.ok_or_else(|| invalid("no address is given; set ipam.addresses, or have the runtime pass `ips`"))
    }

    fn del(&self, _: &Call<'_>, _: &Attachment) -> Result<()> {
        Ok(())
    }

    fn check(&self, call: &Call<'_>, attachment: &Attachment) -> Result<()> {
        let held = call.prev_result()?.ips;
        assign(call, &attachment.args()?)?.ips.iter().try_for_each(|IpConfig { address, .. }| {
            expect(held.iter().any(|ip| ip.address == *address), || format!("prevResult lacks the address {address}"))
        })
    }

    fn gc(&self, _: &Call<'_>) -> Result<()> {
        Ok(())
    }
}
