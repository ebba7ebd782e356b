//! Calls on device memory that the host carries.
//!
//! Each has two halves, which a `ring` of pinned slots joins. The caller queues the copies on its
//! stream, and a worker makes the calls on the host. `collective` and `messages` have both halves,
//! and `islands` those in which vendors' libraries do a share. Before a call of several steps,
//! the ranks compare notes in a `preamble`.

pub(crate) mod collective;
mod islands;
pub(crate) mod messages;
mod preamble;
mod ring;

pub(crate) use ring::{Ring, Turns};
