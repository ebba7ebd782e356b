//! The bootstrap of a communicator: a shared secret, and an out-of-band all-gather.

use std::net::IpAddr;

use bytemuck::{Pod, Zeroable};
use iccl_core::clock::Deadline;
use iccl_core::{ErrorDetail, Result};

use crate::Key;

/// One rank's contribution to an out-of-band all-gather: a record, or the error that kept the rank
/// from making one.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct OobSlot {
    /// The length of the encoded error in `bytes`, or 0 if they hold a record.
    error_len: u8,
    bytes: [u8; 255],
}

/// An out-of-band all-gather, which works before there is a communicator.
pub trait Oob {
    /// Returns every rank's slot, in the order of the ranks.
    fn allgather(&mut self, mine: &OobSlot, deadline: &Deadline) -> Result<Vec<OobSlot>>;

    /// An address of this node through which it is known to reach another node.
    fn route(&self) -> Option<IpAddr> {
        None
    }
}

/// One rank's view of a communicator that is being created, and its way to reach the other ranks.
pub struct Bootstrap<'a> {
    /// This rank.
    pub rank: usize,
    /// The number of ranks.
    pub size: usize,
    /// The secret of this one communicator.
    pub key: Key,
    /// The out-of-band all-gather between the ranks.
    pub oob: Box<dyn Oob + 'a>,
}

impl Bootstrap<'static> {
    /// The bootstrap of a communicator with one rank.
    pub(crate) fn alone() -> Result<Self> {
        Ok(Self { rank: 0, size: 1, key: Key::random()?, oob: Box::new(Alone) })
    }
}

impl Bootstrap<'_> {
    /// Gives the record `mine` to every rank, and returns the records of all ranks.
    ///
    /// A rank that failed to make its record passes the error instead. All ranks then fail with
    /// that error, rather than wait for their deadline.
    pub fn allgather<C: Pod>(&mut self, mine: Result<C>, deadline: &Deadline) -> Result<Vec<C>> {
        let all = self.try_allgather(&mine, deadline);
        mine?;
        all?
    }

    /// Like [`Self::allgather`], for a step that the ranks can do without. The outer error is the
    /// all-gather's own. The inner one is that of the lowest rank that passed one, on every rank.
    pub fn try_allgather<C: Pod>(
        &mut self,
        mine: &Result<C>,
        deadline: &Deadline,
    ) -> Result<Result<Vec<C>>> {
        const { assert!(size_of::<C>() < size_of::<OobSlot>()) };
        let mut slot = OobSlot::zeroed();
        match mine {
            Ok(record) => slot.bytes[..size_of::<C>()].copy_from_slice(bytemuck::bytes_of(record)),
            Err(error) => {
                let encoded = ErrorDetail::encode(error, Some(self.rank));
                let len = encoded.len().min(slot.bytes.len());
                slot.bytes[..len].copy_from_slice(&encoded[..len]);
                slot.error_len = len as u8;
            }
        }
        let read = |slot: &OobSlot| match usize::from(slot.error_len) {
            0 => Ok(bytemuck::pod_read_unaligned(&slot.bytes[..size_of::<C>()])),
            len => Err(ErrorDetail::decode(&slot.bytes[..len])),
        };
        Ok(self.oob.allgather(&slot, deadline)?.iter().map(read).collect())
    }
}

/// The all-gather of a communicator with one rank.
struct Alone;

impl Oob for Alone {
    fn allgather(&mut self, mine: &OobSlot, _: &Deadline) -> Result<Vec<OobSlot>> {
        Ok(vec![*mine])
    }
}
