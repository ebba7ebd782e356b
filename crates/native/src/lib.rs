//! The native engine: runs the collective plans of `iccl-algo`, point-to-point messages and
//! one-sided operations over shared memory, TCP or another library's transport.
//!
//! # Modules
//!
//! Each module uses only those that are listed after it.
//!
//! - `service` has [`Service`], the handle that every backend is given. Every call enters here.
//! - `rma` has windows and one-sided operations. It has a progress engine of its own.
//! - `recovery` has the protocol by which the survivors of a failure agree on a new communicator.
//! - `init` builds a communicator: it exchanges peer information, checks that the ranks' settings
//!   agree, and opens the transports. It also has the bootstrap for a split.
//! - `progress` has the engine, a state machine that holds the operations in flight and never
//!   blocks, and the loop and the progress thread that poll it.
//! - `health` has the watchdog, which decides when an operation has timed out or lost a peer.
//! - `coll` runs collectives in order, and `p2p` matches sends with receives. Both access user
//!   memory only through `buffers`.
//! - `batches` tracks requests, and `timers` measures how long they have been stalled. `watchers`
//!   has the tasks and threads that are woken when one ends.
//! - `transport` routes each message to shared memory (`shm`) or to the inter-node transport, which
//!   is `tcp` unless a provider such as MPI or libfabric supplies one.
//! - `workers` divides large copies and reductions among the threads of one pool for the process.
//! - `wait_policy` decides whether a blocked thread spins, yields or sleeps.
//! - `inspect` makes the status reports of `icclrun --status` and of the stall warning.
//! - `monitor` finds out the state of other ranks, and diagnoses which rank is at fault.
//! - `control` is the control plane, which carries status queries and failures between nodes,
//!   makes the TCP connections, and notices silent nodes.
//! - `peers` maps ranks to the entries of `status`, the table in shared memory through which local
//!   peers see each other's liveness, progress and failures. `peer_config` has their settings.
//! - `memory` has shared mappings, the heap that local peers can map, and buffer pools.
//! - `cpu` detects the cores and caches.
//!
//! # Terms
//!
//! - A *node* is a set of ranks that share memory, and they are each other's *local peers*.
//! - A *failure* is a communicator's first error. It is sticky, and is reported to every rank.
//! - The *culprit* is the rank that an error tells the user to look at.
//! - A *plan* is one rank's list of sends, receives, copies and reductions for a collective.
//! - A *batch* is the operations that were started together and are waited for together.
//! - The *fast path* runs a small blocking operation without queueing it.
//! - A *lane* is a transport's virtual channel. Collectives use one, and point-to-point the other.
//!
//! This crate is internal.

mod batches;
mod buffers;
mod coll;
mod control;
mod cpu;
mod health;
mod init;
pub mod inspect;
mod memory;
mod monitor;
mod p2p;
mod peer_config;
mod peers;
mod progress;
mod recovery;
pub mod rma;
mod service;
mod status;
mod timers;
mod transport;
mod wait_policy;
mod watchers;
mod workers;

pub use cpu::per_core_cache_bytes;
pub use health::{DeviceWait, DeviceWork};
pub use memory::{SharedAllocation, SharedFile, SharedWords};
pub use progress::queue_memory::check_queue_memory;
pub use recovery::{Recovered, Tentative};
pub use service::Service;
pub use status::{DeathWatch, LivenessGuard};
pub use timers::end_polling;
pub use workers::{CopyMethod, Workers};

/// The sizes in bytes at which a transport changes how it sends a message. Tests use sizes around
/// them.
pub fn thresholds() -> Vec<usize> {
    [transport::shm::THRESHOLDS, transport::tcp::THRESHOLDS, &[coll::MAX_SEND_AHEAD_BYTES]].concat()
}
