//! How ranks find each other before they have a communicator.
//!
//! A [`Launch`], a [`BootstrapHandle`] or a [`Member`] leads to a [`Bootstrap`]: a secret [`Key`]
//! that all ranks hold, and an out-of-band all-gather ([`Oob`]) of one small record per rank. The
//! all-gather goes through MPI, or through a [`Rendezvous`], whose *root* is a thread that every
//! rank connects to.
//! [`NodeMemory`] then finds the ranks that share a node, by giving them the same memory.
//!
//! Ranks on different nodes connect with a [`Connector`] to an [`Acceptor`], and prove to each
//! other that they hold the key. [`LinkEnds`] finds the pairs of interfaces between two nodes.
//!
//! Every wait ends at an `iccl_core::clock::Deadline`. One that has no descriptor to wait on uses
//! `iccl_os::retry` or `iccl_os::Backoff`, unless a comment says why not.
//!
//! This crate is internal.

mod acceptor;
mod addresses;
mod bootstrap;
pub mod broker;
mod connector;
pub mod culprit;
mod handle;
mod handshake;
mod interface_facts;
mod interfaces;
mod key;
mod launch;
mod links;
mod listen;
mod member;
pub mod mpi;
mod node_memory;
mod ports;
mod rendezvous;
mod secret;
mod store;

pub use acceptor::Acceptor;
pub use addresses::Addresses;
pub use bootstrap::{Bootstrap, Oob, OobSlot};
pub use connector::Connector;
pub use handle::BootstrapHandle;
pub use handshake::Hello;
pub use interfaces::Interface;
pub use key::Key;
pub use launch::Launch;
pub use links::{Link, LinkEnd, LinkEnds};
pub use listen::{ListenScope, listen};
pub use member::{Interrupt, Member, MemberHandle};
pub use node_memory::{NodeFile, NodeMemory};
pub use ports::{FIREWALL_ADVICE, Ports};
pub use rendezvous::Rendezvous;
pub use store::KeyValueStore;

/// Raised whenever ranks of the old and the new code could misread each other.
const PROTOCOL_VERSION: u32 = 8;
