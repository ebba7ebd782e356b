//! The subnets of a rank's adapters, from which all ranks derive the same ones to use.

use std::num::NonZeroU32;

use bytemuck::{Pod, Zeroable};

/// A hash that is equal for the adapters of one subnet.
pub type Subnet = NonZeroU32;

const MAX_SUBNETS: usize = 30;

/// What a rank tells the others about its adapters.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Subnets {
    subnets: [Option<Subnet>; MAX_SUBNETS],
    /// How many of the first `subnets` are those of the adapters that are nearest to the rank.
    nearest: u32,
}

impl Subnets {
    /// The subnets of a rank's `nearest` adapters, and of its `others`.
    pub fn new(nearest: &[Subnet], others: &[Subnet]) -> Self {
        let mut all = nearest.iter().chain(others).copied();
        Self { subnets: std::array::from_fn(|_| all.next()), nearest: nearest.len() as u32 }
    }

    /// The subnets on which every rank has an adapter, less those that are nearest to no rank if
    /// that leaves any. Those that are nearest to more ranks come first.
    pub fn shared(ranks: &[Self]) -> Vec<Subnet> {
        let place = |rank: &Self, subnet| rank.subnets.iter().position(|&it| it == Some(subnet));
        let votes = |subnet| {
            let is_nearest = |rank: &Self| Some(place(rank, subnet)? < rank.nearest as usize);
            ranks.iter().map(|rank| is_nearest(rank).map(usize::from)).sum::<Option<usize>>()
        };
        let candidates = ranks.iter().take(1).flat_map(|rank| rank.subnets).flatten();
        let mut shared = Vec::from_iter(candidates.filter_map(|it| Some((votes(it)?, it))));
        shared.sort_unstable_by(|a, b| b.cmp(a));
        shared.dedup();
        let has_votes = shared.first().is_some_and(|&(votes, _)| votes > 0);
        shared.into_iter().filter(|&(votes, _)| votes > 0 || !has_votes).map(|it| it.1).collect()
    }
}
