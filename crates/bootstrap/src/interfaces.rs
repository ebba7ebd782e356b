//! This node's network interfaces, and which of them the user lets us use.

use std::fmt;
use std::net::{IpAddr, SocketAddr, SocketAddrV6};

use iccl_core::nccl_variables::NcclVariables;
use iccl_core::settings::Env;
use iccl_core::{Context, NameList, Result};
use iccl_os::SocketAddress;
use if_addrs::IfAddr;

/// Bridges to containers and virtual machines have the same address on every node.
const PRIVATE_BRIDGES: [&str; 6] = ["docker", "br-", "virbr", "lxcbr", "lxdbr", "podman"];

const NAME_SYNTAX: &str = "the beginnings of interface names, separated by commas (after `=` whole \
                           names, after `^` those to avoid)";

/// One address of a network interface.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Interface {
    /// Such as `eth0`.
    pub name: String,
    /// If it is link-local, it means something only together with the interface.
    pub ip: IpAddr,
    prefix_len: u8,
    pub(crate) index: u32,
    is_up: bool,
}

impl Interface {
    /// The interfaces that are up, the likeliest to reach another node first.
    pub fn all() -> Result<Vec<Self>> {
        Ok(Self::up_or_not()?.into_iter().filter(|it| it.is_up).collect())
    }

    /// All interfaces, since the kernel takes up to a second to list a new one as up.
    pub(crate) fn up_or_not() -> Result<Vec<Self>> {
        let convert = |found: if_addrs::Interface| Self {
            ip: found.ip(),
            prefix_len: match &found.addr {
                IfAddr::V4(address) => address.prefixlen,
                IfAddr::V6(address) => address.prefixlen,
            },
            index: found.index.unwrap_or(0),
            is_up: found.is_oper_up(),
            name: found.name,
        };
        let all = if_addrs::get_if_addrs().context("list the network interfaces")?;
        let mut all = Vec::from_iter(all.into_iter().map(convert));
        all.sort_by_key(|it| (it.ip.is_loopback(), it.is_private_bridge(), it.ip.is_ipv6()));
        Ok(all)
    }

    /// The interfaces that the user allows, including those that are not up yet.
    pub fn allowed() -> Result<Vec<Self>> {
        Self::chosen()?.map_or_else(Self::up_or_not, Ok)
    }

    /// The name without the label of an alias, as in `eth0:1`.
    pub(crate) fn device(&self) -> &str {
        self.name.split(':').next().unwrap_or_default()
    }

    pub(crate) fn has_in_subnet(&self, other: IpAddr) -> bool {
        let common_bits = match (self.ip, other) {
            (IpAddr::V4(own), IpAddr::V4(other)) => {
                (own.to_bits() ^ other.to_bits()).leading_zeros()
            }
            (IpAddr::V6(own), IpAddr::V6(other)) => {
                (own.to_bits() ^ other.to_bits()).leading_zeros()
            }
            _ => return false,
        };
        common_bits >= self.prefix_len.into()
    }

    /// Whether the address may identify this node to another.
    pub(crate) fn leads_out(&self) -> bool {
        !(self.ip.is_loopback() || self.is_private_bridge() || is_link_local(self.ip))
    }

    fn is_private_bridge(&self) -> bool {
        PRIVATE_BRIDGES.iter().any(|prefix| self.name.starts_with(prefix))
    }

    /// Those of `interfaces` that a peer should try. Every interface has a link-local IPv6 address,
    /// so those count only if one is the `route`, or if no other address leaves the node.
    pub(crate) fn usable(
        interfaces: Vec<Self>,
        route: Option<IpAddr>,
    ) -> impl Iterator<Item = Self> {
        let has_better = interfaces.iter().any(Self::leads_out);
        let is_usable = move |ip| !(has_better && is_link_local(ip)) || Some(ip) == route;
        interfaces.into_iter().filter(move |it| is_usable(it.ip))
    }

    /// The socket address of `port` on this interface.
    pub(crate) fn at(&self, port: u16) -> SocketAddr {
        self.scope(self.ip, port)
    }

    fn scope(&self, ip: IpAddr, port: u16) -> SocketAddr {
        match ip {
            IpAddr::V6(v6) if is_link_local(ip) => {
                SocketAddrV6::new(v6, port, 0, self.index).into()
            }
            _ => SocketAddr::new(ip, port),
        }
    }

    /// The interfaces that `INFINICCL_SOCKET_IFNAME` or NCCL's variables name, if any is set. It is
    /// an error if they name none.
    pub fn chosen() -> Result<Option<Vec<Self>>> {
        Self::chosen_among(Self::up_or_not, &Env::process(), &NcclVariables::followed())
    }

    fn chosen_among(
        list_all: impl FnOnce() -> Result<Vec<Self>>,
        env: &Env<'_>,
        nccl: &NcclVariables<'_>,
    ) -> Result<Option<Vec<Self>>> {
        let by_name = [(env, "INFINICCL_SOCKET_IFNAME"), (&nccl.0, "NCCL_SOCKET_IFNAME")];
        let by_name = by_name.into_iter().find(|(env, name)| env.get(name).is_some());
        let family = nccl.socket_family();
        let Some((env, name)) = by_name.or(family.map(|_| (&nccl.0, "NCCL_SOCKET_FAMILY"))) else {
            return Ok(None);
        };
        let mut all = list_all()?;
        let listed = Vec::from_iter(Self::usable(all.clone(), None).map(|it| it.to_string()));
        let accepts = format!(
            "{}{}, and this host has {}",
            by_name.map_or("the family of some interface's address", |_| NAME_SYNTAX),
            by_name.and(family).map_or("", |_| " with an address of NCCL_SOCKET_FAMILY"),
            if listed.is_empty() { "none".into() } else { listed.join(", ") }
        );
        all.retain(|it| family.is_none_or(|family| family.includes(it.ip)));
        env.parse(name, &accepts, |text| {
            let mut chosen = if by_name.is_some() { choose(&all, text) } else { all };
            let is_any_up = chosen.iter().any(|it| it.is_up && !it.ip.is_loopback());
            chosen.retain(|it| it.is_up || !is_any_up);
            Some(chosen).filter(|chosen| !chosen.is_empty())
        })
    }
}

impl fmt::Display for Interface {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.name, self.ip)
    }
}

/// Whether `ip` needs an interface to go with it. IPv4's link-local addresses have a route instead.
pub(crate) fn is_link_local(ip: IpAddr) -> bool {
    matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
}

/// Where to try connecting, for a listener that is at one of `addresses`.
pub(crate) fn tcp_candidates(
    addresses: impl Iterator<Item = SocketAddr>,
) -> impl Iterator<Item = SocketAddress> {
    addresses.flat_map(on_every_link).map(SocketAddress::Tcp)
}

/// The addresses to try for `address`: itself, or if it is link-local, one for each link of this
/// node.
fn on_every_link(address: SocketAddr) -> Vec<SocketAddr> {
    if !is_link_local(address.ip()) {
        return vec![address];
    }
    let links =
        Interface::up_or_not().unwrap_or_default().into_iter().filter(|it| is_link_local(it.ip));
    let mut scoped = Vec::from_iter(links.map(|link| link.scope(address.ip(), address.port())));
    scoped.dedup();
    scoped
}

/// The interfaces that `pattern`, in the syntax of `NCCL_SOCKET_IFNAME`, names, in its order.
fn choose(all: &[Interface], pattern: &str) -> Vec<Interface> {
    let list = NameList::new(pattern);
    let position = |it: &Interface| list.entries().position(|entry| list.matches(entry, &it.name));
    let mut chosen: Vec<_> =
        all.iter().filter(|it| position(it).is_none() == list.excludes).cloned().collect();
    chosen.sort_by_key(position);
    chosen
}

#[cfg(test)]
impl Interface {
    pub(crate) fn for_test(name: &str, ip: IpAddr, index: u32) -> Self {
        Self { name: name.into(), ip, prefix_len: 24, index, is_up: true }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_pick_by_beginning_whole_name_or_exclusion() {
        let ip = [10, 0, 0, 1].into();
        let interface = |name: &str| Interface::for_test(name, ip, 1);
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

    #[test]
    fn nccls_variables_choose_unless_ours_does() {
        let chosen = |variables: &[(&str, &str)]| {
            let all = [("eth0", "10.0.0.1"), ("eth0", "fd00::1"), ("ib0", "10.1.0.1")];
            let all = all.map(|(name, ip)| Interface::for_test(name, ip.parse().unwrap(), 1));
            let nccl = NcclVariables(Env::of(variables));
            let chosen = Interface::chosen_among(|| Ok(all.into()), &Env::of(variables), &nccl);
            chosen.map(|it| Vec::from_iter(it.iter().flatten().map(|it| it.ip.to_string())))
        };
        let (name, family) = ("NCCL_SOCKET_IFNAME", "NCCL_SOCKET_FAMILY");
        assert_eq!(chosen(&[(name, "^eth")]).unwrap(), ["10.1.0.1"]);
        let both = [(name, "eth"), ("INFINICCL_SOCKET_IFNAME", "ib")];
        assert_eq!(chosen(&both).unwrap(), ["10.1.0.1"]);
        assert_eq!(chosen(&[(family, "AF_INET6")]).unwrap(), ["fd00::1"]);
        assert_eq!(chosen(&[(name, "eth"), (family, "AF_INET")]).unwrap(), ["10.0.0.1"]);
        let error = chosen(&[(name, "ib"), (family, "AF_INET6")]).unwrap_err().to_string();
        assert!([name, family, "ib0 (10.1.0.1)"].iter().all(|it| error.contains(it)), "{error}");
    }
}
