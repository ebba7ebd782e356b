//! What a unique id holds.

use std::time::{Duration, Instant};

use bytemuck::{Pod, Zeroable};
use iccl_core::{Fault, Result};

use crate::rendezvous::{self, Venue, open_venue};
use crate::{Addresses, Claim, Key, Meeting, random};

const MAGIC: [u8; 8] = *b"iccl-id1";

/// The secret of one communicator, and where its ranks meet.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Invitation {
    magic: [u8; 8],
    secret: [u8; 16],
    /// All zeros if the ranks are on one host.
    root: Addresses,
}

impl Invitation {
    /// The length of the C API's `infinicclUniqueId`.
    pub const BYTES: usize = 128;

    /// An invitation to pass to other processes. This one listens until they have all come, or for
    /// `lifetime` if none does.
    pub fn open(lifetime: Duration) -> Result<Self> {
        Self::open_as(Claim { rank: Claim::NO_RANK, ..Claim::new(0, 0) }, Instant::now() + lifetime)
    }

    pub(crate) fn open_as(me: Claim, expiry: Instant) -> Result<Self> {
        let local = Self::local()?;
        Ok(Self { root: open_venue(&Key::from_secret(local.secret), me, expiry)?, ..local })
    }

    /// An invitation for ranks on this host.
    pub fn local() -> Result<Self> {
        Ok(Self { magic: MAGIC, secret: random()?, root: Addresses::zeroed() })
    }

    /// The form to send to other processes.
    pub fn to_bytes(&self) -> [u8; Self::BYTES] {
        bytemuck::cast(*self)
    }

    /// The inverse of [`Self::to_bytes`].
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        if bytes.len() != Self::BYTES {
            let problem = format!("has {} bytes, but a unique id has {}", bytes.len(), Self::BYTES);
            return Err(Fault::argument("id", problem));
        }
        if !bytes.starts_with(&MAGIC) {
            let problem = "is not a unique id of this library; check that it reached this rank";
            return Err(Fault::argument("id", problem));
        }
        Ok(bytemuck::pod_read_unaligned(bytes))
    }

    /// Takes the place of `rank`, which is below `size`.
    pub fn meeting(&self, rank: usize, size: usize) -> Meeting<'static> {
        let venue =
            if self.root == Addresses::zeroed() { Venue::Host } else { Venue::Opened(self.root) };
        rendezvous::meeting(venue, Key::from_secret(self.secret), rank, size)
    }
}
