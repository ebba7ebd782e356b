//! What a unique id holds.

use bytemuck::{Pod, Zeroable};
use iccl_core::{Fault, Result};

use crate::{Key, Meeting, rendezvous};

const MAGIC: [u8; 8] = *b"iccl-id1";

/// The key of one communicator.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Invitation {
    magic: [u8; 8],
    key: [u8; 32],
}

impl Invitation {
    /// The length of the C API's `infinicclUniqueId`.
    pub const BYTES: usize = 128;

    /// An invitation to pass to other processes.
    pub fn open() -> Result<Self> {
        Self::local()
    }

    /// An invitation for ranks on this host.
    pub fn local() -> Result<Self> {
        Ok(Self { magic: MAGIC, key: Key::random()?.0 })
    }

    /// The form to send to other processes.
    pub fn to_bytes(&self) -> [u8; Self::BYTES] {
        let mut bytes = [0; Self::BYTES];
        bytes[..size_of::<Self>()].copy_from_slice(bytemuck::bytes_of(self));
        bytes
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
        Ok(bytemuck::pod_read_unaligned(&bytes[..size_of::<Self>()]))
    }

    /// Takes the place of `rank`, which is below `size`.
    pub fn meeting(&self, rank: usize, size: usize) -> Meeting<'static> {
        rendezvous::meeting(Key(self.key), rank, size)
    }
}
