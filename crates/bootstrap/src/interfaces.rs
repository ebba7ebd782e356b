//! This host's network interfaces, and which of them the user lets us use.

use std::fmt;
use std::net::IpAddr;

use iccl_core::settings::Env;
use iccl_core::{Context, Result};

/// Bridges to containers and virtual machines have the same address on every host.
const PRIVATE_BRIDGES: [&str; 6] = ["docker", "br-", "virbr", "lxcbr", "lxdbr", "podman"];

/// One address of a network interface that is up.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Interface {
    /// Such as `eth0`.
    pub name: String,
    /// Never a link-local IPv6 address, which means nothing without its interface.
    pub ip: IpAddr,
}

impl Interface {
    /// All of them, the likeliest to reach another host first.
    pub fn all() -> Result<Vec<Self>> {
        let all = if_addrs::get_if_addrs().context("list the network interfaces")?;
        let up = all.into_iter().filter(if_addrs::Interface::is_oper_up);
        let mut up: Vec<_> = up.map(|found| Self { ip: found.ip(), name: found.name }).collect();
        up.sort_by_key(|Self { name, ip }| {
            let is_private = PRIVATE_BRIDGES.iter().any(|prefix| name.starts_with(prefix));
            (ip.is_loopback(), is_private, ip.is_ipv6())
        });
        Ok(up)
    }

    /// Those that `INFINICCL_SOCKET_IFNAME` names, if it is set. Naming none is an error.
    pub fn chosen() -> Result<Option<Vec<Self>>> {
        const NAME: &str = "INFINICCL_SOCKET_IFNAME";
        let env = Env::process();
        if env.get(NAME).is_none() {
            return Ok(None);
        }
        let all = Self::all()?;
        let listed: Vec<_> = all.iter().map(Self::to_string).collect();
        let accepts = format!(
            "the beginnings of interface names, separated by commas (after `=` whole names, after \
             `^` those to avoid), and this host has {}",
            if listed.is_empty() { "none that is up".into() } else { listed.join(", ") }
        );
        env.parse(NAME, &accepts, |text| Some(choose(&all, text)).filter(|some| !some.is_empty()))
    }
}

impl fmt::Display for Interface {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.name, self.ip)
    }
}

/// The interfaces that `pattern`, in the syntax of `NCCL_SOCKET_IFNAME`, names, in its order.
fn choose(all: &[Interface], pattern: &str) -> Vec<Interface> {
    let (avoid, pattern) = pattern.strip_prefix('^').map_or((false, pattern), |rest| (true, rest));
    let (whole, pattern) = pattern.strip_prefix('=').map_or((false, pattern), |rest| (true, rest));
    let place = |Interface { name, .. }: &Interface| {
        let mut words = pattern.split(',').map(str::trim).filter(|word| !word.is_empty());
        words.position(|word| if whole { name == word } else { name.starts_with(word) })
    };
    let mut chosen: Vec<_> =
        all.iter().filter(|it| place(it).is_none() == avoid).cloned().collect();
    chosen.sort_by_key(place);
    chosen
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_pick_by_beginning_whole_name_or_exclusion() {
        let interface = |name: &str| Interface { name: name.into(), ip: [10, 0, 0, 1].into() };
        let all = ["eth1", "eth10", "ib0", "lo"].map(interface);
        for (pattern, expected) in [
            ("eth1", "eth1 eth10"),
            ("=eth1", "eth1"),
            ("ib, eth,", "ib0 eth1 eth10"),
            ("^lo,eth", "ib0"),
            ("^=eth1,lo", "eth10 ib0"),
            ("wlan", ""),
            (",", ""),
        ] {
            let names: Vec<_> = choose(&all, pattern).into_iter().map(|it| it.name).collect();
            assert_eq!(names.join(" "), expected, "{pattern}");
        }
    }
}
