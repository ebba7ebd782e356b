//! What the kernel says about a network interface in `/sys` and `/proc/sys`.

use std::fs;
use std::path::Path;

use crate::Interface;

/// A bond puts each connection on one of its members at random, so it gets this many for each.
const CONNECTIONS_PER_BOND_MEMBER: usize = 3;
const MAX_BOND_CONNECTIONS: usize = 8;

/// The default is what is assumed if the files cannot be read.
#[derive(Debug, PartialEq)]
pub(crate) struct InterfaceFacts {
    /// Whether its packets leave through another interface.
    pub is_tunnel: bool,
    /// The speed in Mbit/s that it claims, or 0.
    pub mbit: u32,
    /// How many connections it takes to fill it.
    pub connections: usize,
    /// Whether a socket may be bound to it though its subnet has other interfaces of this node. By
    /// default those name its address in their ARP replies and requests too, and a packet that then
    /// arrives at one of them resets a bound connection.
    pub may_be_bound: bool,
}

impl Default for InterfaceFacts {
    fn default() -> Self {
        Self { is_tunnel: false, mbit: 0, connections: 1, may_be_bound: false }
    }
}

impl InterfaceFacts {
    pub(crate) fn of(interface: &Interface) -> Self {
        let device = interface.device();
        let setting = |name: &str| {
            let read =
                |scope| fs::read_to_string(format!("/proc/sys/net/ipv4/conf/{scope}/{name}"));
            ["all", device]
                .map(|scope| read(scope).ok()?.trim().parse::<u8>().ok())
                .into_iter()
                .max()?
        };
        let may_be_bound = interface.ip.is_ipv6()
            || (matches!(setting("arp_ignore"), Some(1 | 2)) && setting("arp_announce") == Some(2));
        let directory = Path::new("/sys/class/net").join(device);
        Self { may_be_bound, ..Self::read(&directory, interface.index) }
    }

    fn read(directory: &Path, index: u32) -> Self {
        let text = |name| fs::read_to_string(directory.join(name)).unwrap_or_default();
        // `/sys` shows the network namespace in which it was mounted, which may be another.
        if text("ifindex").trim().parse() != Ok(index) {
            return Self::default();
        }
        let has_word =
            |name, words: &[&str]| text(name).split_whitespace().any(|it| words.contains(&it));
        let is_wire = text("type")
            .trim()
            .parse()
            .is_ok_and(|kind| matches!(kind, libc::ARPHRD_ETHER | libc::ARPHRD_INFINIBAND));
        let is_hashed = has_word("bonding/mode", &["802.3ad", "balance-xor"])
            && has_word("bonding/xmit_hash_policy", &["layer3+4", "encap3+4"]);
        let members = text("bonding/slaves").split_whitespace().count();
        Self {
            is_tunnel: !is_wire
                || has_word("uevent", &["DEVTYPE=vxlan", "DEVTYPE=geneve"])
                || directory.join("tun_flags").exists(),
            mbit: text("speed").trim().parse().unwrap_or(0),
            connections: if is_hashed && members > 1 {
                (members * CONNECTIONS_PER_BOND_MEMBER).min(MAX_BOND_CONNECTIONS)
            } else {
                1
            },
            may_be_bound: false,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The facts of an Ethernet interface, from a stand-in for its directory that also has `files`.
    fn facts(files: &[(&str, &str)]) -> InterfaceFacts {
        let directory = tempfile::tempdir().unwrap();
        fs::create_dir(directory.path().join("bonding")).unwrap();
        for (name, text) in [("ifindex", "7"), ("type", "1"), ("speed", "-1")].iter().chain(files) {
            fs::write(directory.path().join(name), format!("{text}\n")).unwrap();
        }
        InterfaceFacts::read(directory.path(), 7)
    }

    #[test]
    fn only_a_bond_that_hashes_ports_takes_several_connections() {
        let members = ("bonding/slaves", "eth0 eth1");
        let bond = |mode, policy| {
            facts(&[members, ("bonding/mode", mode), ("bonding/xmit_hash_policy", policy)])
        };
        assert_eq!(bond("802.3ad 4", "layer3+4 1").connections, 6);
        assert_eq!(bond("802.3ad 4", "layer2 0").connections, 1);
        assert_eq!(bond("active-backup 1", "layer3+4 1").connections, 1);
    }

    #[test]
    fn tunnels_are_known_unless_the_files_describe_another_interface() {
        assert_eq!(facts(&[]), InterfaceFacts::default());
        assert_eq!(facts(&[("speed", "25000")]).mbit, 25000);
        for file in [("type", "65534"), ("uevent", "DEVTYPE=vxlan\nIFINDEX=7"), ("tun_flags", "2")]
        {
            assert!(facts(&[file]).is_tunnel, "{file:?}");
            assert!(!facts(&[file, ("ifindex", "8")]).is_tunnel, "{file:?}");
        }
    }
}
