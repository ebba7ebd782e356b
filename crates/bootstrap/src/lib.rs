//! How ranks find each other before they have a communicator.
//!
//! A [`Launch`] or an [`Invitation`] leads to a [`Meeting`]: a secret [`Key`] that all ranks hold,
//! and a way to exchange one small card each. [`HostMemory`] then proves which of them share a
//! host, by handing them the same memory.
//!
//! This crate is internal.

mod greeting;
mod host;
mod invitation;
mod key;
mod launch;
mod lobby;
mod meeting;
pub mod mpi;
pub mod process;
mod rendezvous;
mod socket;

pub use host::HostMemory;
pub use invitation::Invitation;
pub use key::{Key, random};
pub use launch::Launch;
pub use meeting::{Exchange, Meeting, Slot};

/// Raised whenever ranks of the old and the new code could misread each other.
const PROTOCOL_VERSION: u32 = 1;
