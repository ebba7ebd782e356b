//! Chooses the links between this node and another. A *link* is a pair of interfaces, one on each
//! node. Only a connection shows whether a link works, and only its traffic how fast it is.

use std::cmp::Reverse;
use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, UdpSocket};

use bytemuck::{Pod, Zeroable};

use crate::Interface;
use crate::interface_facts::InterfaceFacts;
use crate::interfaces::is_link_local;

/// One address of a peer's interface, as the peer describes it.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct LinkEnd {
    /// An IPv4 address is mapped to IPv6.
    ip: [u8; 16],
    /// The interface's index, which its addresses have in common.
    index: u32,
    mbit: u32,
    name: [u8; 16],
}

impl LinkEnd {
    fn ip(&self) -> IpAddr {
        Ipv6Addr::from(self.ip).to_canonical()
    }

    fn name(&self) -> String {
        String::from_utf8_lossy(&self.name).trim_end_matches('\0').into()
    }
}

/// A way to reach a peer.
#[derive(Clone, Debug)]
pub struct Link {
    /// The peer's address.
    pub remote: IpAddr,
    /// How many connections it takes to fill the link, as far as its interface tells.
    pub connections: usize,
    /// The speed in Mbit/s that the slower interface claims, or 0 if one of them claims none.
    pub mbit: u32,
    /// The interface to bind to, if the routing table would choose another.
    pub(crate) bind_to: Option<Interface>,
    names: [String; 2],
    indices: [Option<u32>; 2],
    is_in_subnet: bool,
}

impl fmt::Display for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} to {}", self.names[0], self.names[1])
    }
}

/// This node's ends of its links.
pub struct LinkEnds(Vec<(Interface, InterfaceFacts)>);

impl LinkEnds {
    /// Those of `interfaces` that may lead to another node over a wire of their own.
    pub fn among(interfaces: &[Interface]) -> Self {
        let leading_out = interfaces.iter().filter(|it| it.leads_out());
        let described = leading_out.map(|it| (it.clone(), InterfaceFacts::of(it)));
        Self(described.filter(|(_, facts)| !facts.is_tunnel).collect())
    }

    /// What a peer needs for [`Self::links`].
    pub fn describe(&self) -> Vec<LinkEnd> {
        let describe = |(interface, facts): &(Interface, InterfaceFacts)| LinkEnd {
            ip: match interface.ip {
                IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
                IpAddr::V6(ip) => ip.octets(),
            },
            index: interface.index,
            mbit: facts.mbit,
            name: std::array::from_fn(|at| *interface.device().as_bytes().get(at).unwrap_or(&0)),
        };
        self.0.iter().map(describe).collect()
    }

    /// Whether this node has more than one interface among them.
    pub fn are_several(&self) -> bool {
        self.0.windows(2).any(|pair| pair[0].0.index != pair[1].0.index)
    }

    /// The links to a peer that has `theirs`. The first is that of an existing connection between
    /// the addresses `local` and `remote`.
    pub fn links(&self, theirs: &[LinkEnd], local: IpAddr, remote: IpAddr) -> Vec<Link> {
        self.links_with(theirs, local, remote, source_address)
    }

    fn links_with(
        &self,
        theirs: &[LinkEnd],
        local: IpAddr,
        remote: IpAddr,
        source_address: impl Fn(IpAddr) -> Option<IpAddr>,
    ) -> Vec<Link> {
        let own = |ip| self.0.iter().find(|(interface, _)| interface.ip == ip);
        let mut candidates = Vec::new();
        for end in theirs.iter().filter(|end| own(end.ip()).is_none()) {
            let routed = source_address(end.ip()).and_then(own);
            candidates.extend(routed.map(|routed| link(Some(routed), end.ip(), Some(end))));
            for other @ (interface, facts) in &self.0 {
                if routed.is_none_or(|(routed, _)| routed.index != interface.index)
                    && interface.has_in_subnet(end.ip())
                    && facts.may_be_bound
                {
                    let bind_to = Some(interface.clone());
                    candidates.push(Link { bind_to, ..link(Some(other), end.ip(), Some(end)) });
                }
            }
        }
        candidates.sort_by_key(|link| (!link.is_in_subnet, Reverse(link.mbit)));

        let mut links = vec![link(own(local), remote, theirs.iter().find(|it| it.ip() == remote))];
        // Links that share no interface come first. Then each interface that is left gets a link
        // too, since a node with one fast interface may face a node with a slow and a fast one.
        for may_share in [false, true] {
            for candidate in &candidates {
                let is_new = |end: usize| {
                    links.iter().all(|link| link.indices[end] != candidate.indices[end])
                };
                // Within a subnet, any of a node's interfaces may answer for all its addresses.
                let is_distinct = !candidate.is_in_subnet || candidate.bind_to.is_some();
                if (is_new(0) && is_new(1))
                    || (may_share && is_distinct && (is_new(0) || is_new(1)))
                {
                    links.push(candidate.clone());
                }
            }
        }
        links
    }
}

fn link(own: Option<&(Interface, InterfaceFacts)>, remote: IpAddr, end: Option<&LinkEnd>) -> Link {
    Link {
        remote,
        connections: own.map_or(1, |(_, facts)| facts.connections),
        mbit: own.zip(end).map_or(0, |((_, facts), end)| facts.mbit.min(end.mbit)),
        bind_to: None,
        names: [
            own.map_or("this host", |(interface, _)| interface.device()).into(),
            end.map_or_else(|| remote.to_string(), LinkEnd::name),
        ],
        indices: [own.map(|(interface, _)| interface.index), end.map(|end| end.index)],
        is_in_subnet: own.is_some_and(|(interface, _)| interface.has_in_subnet(remote)),
    }
}

/// The address from which the routing table sends to `remote`. Connecting a UDP socket sends nothing.
fn source_address(remote: IpAddr) -> Option<IpAddr> {
    const DISCARD_PORT: u16 = 9;
    let any: IpAddr =
        if remote.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0)).ok()?;
    socket.connect((remote, DISCARD_PORT)).ok()?;
    Some(socket.local_addr().ok()?.ip()).filter(|&ip| !is_link_local(ip))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A node from words such as `eth0=10.0.0.1`. A name with `ib` in it may be bound.
    fn node(text: &str) -> LinkEnds {
        let end = |word: &str| {
            let (name, ip) = word.split_once('=').unwrap();
            let index = name.bytes().map(u32::from).sum();
            let interface = Interface::for_test(name, ip.parse().unwrap(), index);
            (interface, InterfaceFacts { may_be_bound: name.contains("ib"), ..Default::default() })
        };
        LinkEnds(text.split(' ').map(end).collect())
    }

    /// The links between two nodes that are connected at their first addresses. The default route
    /// leads through the first interface.
    fn links(own: &str, theirs: &str) -> String {
        let (own, theirs) = (node(own), node(theirs).describe());
        let first = own.0[0].0.ip;
        let source = |remote| {
            let mut interfaces = own.0.iter().map(|(interface, _)| interface);
            Some(interfaces.find(|it| it.has_in_subnet(remote)).map_or(first, |it| it.ip))
        };
        let show =
            |link: &Link| format!("{link}{}", link.bind_to.as_ref().map_or("", |_| " bound"));
        let links = own.links_with(&theirs, first, theirs[0].ip(), source);
        Vec::from_iter(links.iter().map(show)).join(", ")
    }

    #[test]
    fn interfaces_pair_by_subnet_and_count_once() {
        let own = "eth0=10.0.0.1 eth0=10.9.0.1 eth1=10.1.0.1 eth0=fd00::1 eth1=fd01::1";
        let theirs = "eth0=10.0.0.2 eth0=10.9.0.2 eth7=10.1.0.2 eth0=fd00::2 eth7=fd01::2";
        assert_eq!(links(own, theirs), "eth0 to eth0, eth1 to eth7");
    }

    #[test]
    fn interfaces_of_one_subnet_count_as_one_unless_they_may_be_bound() {
        let shared = links("eth0=10.0.0.1 eth1=10.0.0.11", "eth0=10.0.0.2 eth1=10.0.0.12");
        assert_eq!(shared, "eth0 to eth0");
        let bound = links("ib0=10.0.0.1 ib1=10.0.0.11", "ib0=10.0.0.2 ib1=10.0.0.12");
        assert_eq!(bound, "ib0 to ib0, ib1 to ib1 bound");
    }

    #[test]
    fn one_interface_is_routed_to_several_but_never_to_an_address_of_its_own_node() {
        let theirs = "eth0=10.2.0.2 eth1=10.3.0.2 cni0=10.42.0.1";
        assert_eq!(links("eth0=10.0.0.1 cni0=10.42.0.1", theirs), "eth0 to eth0, eth0 to eth1");
    }
}
