//! The seam between the native executor and whatever moves its bytes.

use bytemuck::{Pod, Zeroable};

use crate::{Result, Signature};

/// Between two ranks, each lane delivers in order, and neither holds up the other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lane {
    /// The messages of plans.
    Collective,
    /// Sends and receives.
    PointToPoint,
}

/// What travels ahead of every payload. A link reads only `len`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Header {
    /// The number of the collective, or of the send between these two ranks.
    pub seq: u64,
    /// The call that the payload belongs to.
    pub signature: Signature,
    /// The lane's own use: a digest of the earlier collectives, or the role of a fragment.
    pub note: u32,
    /// The payload's length in bytes.
    pub len: u32,
}

/// The sizes that a link asks the executor to keep to. Both ends of a link have the same.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// The longest payload on [`Lane::PointToPoint`].
    pub fragment: usize,
    /// How much of a send goes out before its receive is posted. A multiple of `fragment`.
    pub eager: usize,
}

/// What every link takes on [`Lane::Collective`] before any of it has been received. Plans are cut
/// to fit, which is what keeps them free of deadlock.
pub mod window {
    /// Payload bytes to all peers together, in messages of at most half as many. A message to
    /// several peers counts once.
    pub const BYTES: usize = 1 << 20;
    /// A link may count a payload as the next multiple of this.
    pub const GRAIN: usize = 128;
    /// Messages to each peer.
    pub const MESSAGES: usize = 32;
}

/// Carries messages between this rank and some of its peers, and never blocks.
///
/// Peers are ranks of the communicator. A link keeps no reference to the caller's memory after a
/// method has returned.
pub trait Link: Send {
    /// The sizes that suit this link.
    fn limits(&self) -> Limits;

    /// Sends one message to all of `peers`, or returns `false` if there is no room for it yet.
    fn send(
        &mut self,
        lane: Lane,
        peers: &[usize],
        header: &Header,
        payload: &[u8],
    ) -> Result<bool>;

    /// The header of the next message from `peer`, once it has arrived.
    fn peek(&mut self, lane: Lane, peer: usize) -> Result<Option<Header>>;

    /// Whether the peeked message's payload is ready for [`Self::payload`].
    fn fetch(&mut self, lane: Lane, peer: usize) -> Result<bool>;

    /// The fetched payload, where it lies.
    fn payload(&self, lane: Lane, peer: usize) -> &[u8];

    /// Drops the fetched message.
    fn release(&mut self, lane: Lane, peer: usize);

    /// Moves the peeked message's payload into `into`, which has its length, and drops the message.
    /// After `false`, call again with the same buffer.
    fn receive(&mut self, lane: Lane, peer: usize, into: &mut [u8]) -> Result<bool> {
        let ready = self.fetch(lane, peer)?;
        if ready {
            into.copy_from_slice(self.payload(lane, peer));
            self.release(lane, peer);
        }
        Ok(ready)
    }

    /// Makes sure that peers notice what was sent and released so far.
    fn flush(&mut self) -> Result<()>;
}
