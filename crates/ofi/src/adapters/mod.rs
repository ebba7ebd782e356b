//! Chooses a rank's *rails*: the adapters over which it stripes its transfers.
//!
//! A rank's first rail talks to the other ranks' first rails, and so on. Adapters on different
//! subnets may not reach each other, so the ranks first agree on the subnets that they all have. If
//! there is none, the network must be routed, and any adapter will do.

mod sysfs;
#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::net::IpAddr;

use iccl_core::transport::{Subnet, Subnets};

use self::sysfs::Nearness;
pub(crate) use self::sysfs::{Place, Sysfs};

/// Each rail pins tens of megabytes for each communicator, and one thread polls them all.
pub(crate) const MAX_RAILS: usize = 4;

/// One address of an adapter, as libfabric lists it.
pub(crate) struct Address<'a> {
    pub adapter: &'a str,
    /// The IP address and the length of its prefix, unless the provider has addresses of its own.
    pub ip: Option<(IpAddr, u8)>,
}

#[derive(Clone, Copy)]
struct Candidate<'a> {
    /// Its position among the addresses.
    index: usize,
    adapter: &'a str,
    subnet: Subnet,
    merit: (Nearness, u32),
}

/// The addresses that a rank could use, the best first.
pub(crate) struct Candidates<'a> {
    all: Vec<Candidate<'a>>,
    /// Spreads the ranks of a node over adapters that are equally good.
    turn: usize,
}

impl<'a> Candidates<'a> {
    pub(crate) fn new(addresses: &[Address<'a>], sysfs: Sysfs<'_>, place: &Place) -> Self {
        let candidate = |(index, address): (usize, &Address<'a>)| {
            let adapter = address.adapter;
            let merit = (sysfs.nearness(adapter, place), sysfs.mbit(adapter));
            Candidate { index, adapter, subnet: address.subnet(), merit }
        };
        let mut all = Vec::from_iter(addresses.iter().enumerate().map(candidate));
        // A slow management network must not win by being near, or by being on one subnet.
        let fastest = all.iter().map(|it| it.merit.1).max().unwrap_or(0);
        all.retain(|it| it.merit.1 >= fastest / 2);
        let kind = all.iter().map(|it| addresses[it.index].kind()).min();
        all.retain(|it| Some(addresses[it.index].kind()) == kind);
        all.sort_by_key(|it| (Reverse(it.merit), it.adapter, it.subnet));
        all.dedup_by_key(|it| (it.adapter, it.subnet));
        let by_cpus = || place.cpus.first().map_or(0, |first| first / place.cpus.len());
        Self { all, turn: place.device.as_ref().map_or_else(by_cpus, |&(index, _)| index) }
    }

    /// What this rank tells the others.
    pub(crate) fn subnets(&self) -> Subnets {
        let subnets = Vec::from_iter(self.all.iter().map(|it| it.subnet));
        let best = self.all.iter().take_while(|it| it.merit == self.all[0].merit).count();
        Subnets::new(&subnets[..best], &subnets[best..])
    }

    /// The positions of the rails among the addresses, given the subnets that the ranks `share`.
    pub(crate) fn rails(&self, shared: &[Subnet]) -> Vec<usize> {
        let rails = match *shared {
            [] => self.best(None),
            [subnet] => self.best(Some(subnet)),
            _ => shared.iter().filter_map(|&it| self.best(Some(it)).first().copied()).collect(),
        };
        rails.iter().take(MAX_RAILS).map(|it| it.index).collect()
    }

    /// The adapters on `subnet` that no other is better than.
    fn best(&self, subnet: Option<Subnet>) -> Vec<Candidate<'a>> {
        let mut best = self.all.clone();
        best.retain(|it| subnet.is_none_or(|subnet| it.subnet == subnet));
        let Some(merit) = best.first().map(|it| it.merit) else { return best };
        best.retain(|it| it.merit == merit);
        best.dedup_by_key(|it| it.adapter);
        let first = self.turn % best.len();
        best.rotate_left(first);
        best
    }
}

impl Address<'_> {
    /// Addresses of different kinds cannot talk. The lowest is the likeliest to work.
    fn kind(&self) -> u8 {
        match self.ip {
            Some((IpAddr::V4(_), _)) => 0,
            Some((IpAddr::V6(ip), _)) if !ip.is_unicast_link_local() => 1,
            None => 2,
            Some(_) => 3,
        }
    }

    /// The FNV-1a hash of the network's address, which is the same in every build.
    fn subnet(&self) -> Subnet {
        let (bits, prefix) = match self.ip {
            Some((IpAddr::V4(ip), prefix)) => (u128::from(ip.to_bits()) << 96, prefix),
            Some((IpAddr::V6(ip), prefix)) => (ip.to_bits(), prefix),
            None => (0, 0),
        };
        let network = bits & !u128::MAX.checked_shr(prefix.into()).unwrap_or(0);
        let step = |hash: u32, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193);
        Subnet::new(network.to_be_bytes().into_iter().fold(0x811c_9dc5, step))
            .unwrap_or(Subnet::MIN)
    }
}
