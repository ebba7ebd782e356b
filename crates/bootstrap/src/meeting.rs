//! Ranks that are about to become a communicator.

use std::net::IpAddr;
use std::time::Instant;

use bytemuck::{Pod, Zeroable};
use iccl_core::{Fault, Result};

use crate::rendezvous::{self, Venue, open_venue};
use crate::{Addresses, Claim, Key};

/// One rank's part of an exchange: a card, or why it has none.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Slot {
    /// The length of the encoded error in `bytes`, or 0 if they hold a card.
    error_len: u8,
    bytes: [u8; 255],
}

/// An all-gather that works before there is a communicator.
pub trait Exchange {
    /// Returns every rank's slot, in the order of the ranks.
    fn all_gather(&mut self, mine: &Slot, deadline: Instant) -> Result<Vec<Slot>>;

    /// An address of this host that has been seen to reach another.
    fn route(&self) -> Option<IpAddr> {
        None
    }
}

/// One rank's place in a communicator that is being made, and its way to reach the others.
pub struct Meeting<'a> {
    /// This rank.
    pub rank: usize,
    /// The number of ranks.
    pub size: usize,
    /// The secret of this one communicator.
    pub key: Key,
    /// How the ranks hear from each other.
    pub exchange: Box<dyn Exchange + 'a>,
}

impl Meeting<'static> {
    /// A meeting of the ranks on this host that hold `key`.
    pub fn on_this_host(key: Key, rank: usize, size: usize) -> Self {
        rendezvous::meeting(Venue::Host, key, rank, size)
    }

    /// As rank 0, prepares for the ranks of any host that hold `key`, and returns where they meet.
    pub fn open(key: &Key, size: usize, deadline: Instant) -> Result<Addresses> {
        open_venue(key, Claim::new(0, size), deadline)
    }

    /// A meeting where [`Self::open`] said.
    pub fn at(root: Addresses, key: Key, rank: usize, size: usize) -> Self {
        rendezvous::meeting(Venue::Opened(root), key, rank, size)
    }
}

impl Meeting<'_> {
    /// Gives `mine` to every rank and returns everybody's cards.
    ///
    /// A rank that failed to make its card passes the error instead, and then all ranks fail with
    /// it, rather than wait for their deadline.
    pub fn swap_cards<C: Pod>(&mut self, mine: Result<C>, deadline: Instant) -> Result<Vec<C>> {
        const { assert!(size_of::<C>() < size_of::<Slot>()) };
        let mut slot = Slot::zeroed();
        match &mine {
            Ok(card) => slot.bytes[..size_of::<C>()].copy_from_slice(bytemuck::bytes_of(card)),
            Err(error) => {
                let encoded = Fault::encode(error, Some(self.rank));
                let len = encoded.len().min(slot.bytes.len());
                slot.bytes[..len].copy_from_slice(&encoded[..len]);
                slot.error_len = len as u8;
            }
        }
        let slots = self.exchange.all_gather(&slot, deadline);
        mine?;
        let read = |slot: &Slot| match usize::from(slot.error_len) {
            0 => Ok(bytemuck::pod_read_unaligned(&slot.bytes[..size_of::<C>()])),
            len => Err(Fault::decode(&slot.bytes[..len])),
        };
        slots?.iter().map(read).collect()
    }
}

/// The exchange of a rank that is alone.
pub(crate) struct Alone;

impl Exchange for Alone {
    fn all_gather(&mut self, mine: &Slot, _: Instant) -> Result<Vec<Slot>> {
        Ok(vec![*mine])
    }
}
