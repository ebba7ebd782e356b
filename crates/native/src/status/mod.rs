//! What the ranks of a node publish about themselves in shared memory.
//!
//! The `table` has an entry for each rank, with its `doorbell`, `run_state` and `liveness` futex. A
//! `snapshot` is a copy of an entry. The table is at the start of the node's shared file, and the
//! shared-memory transport follows it.
//!
//! For status reports, a `position` sums up a snapshot, and a `process_tag` identifies a rank's
//! process. A rank's `waits` stay in its own memory.

mod doorbell;
mod liveness;
mod position;
mod process_tag;
mod run_state;
mod snapshot;
mod table;
mod waits;

pub(crate) use doorbell::Doorbell;
pub(crate) use liveness::Liveness;
pub use liveness::{DeathWatch, LivenessGuard};
pub use position::Position;
pub(crate) use position::group_ranks;
pub(crate) use process_tag::{ProcessId, ProcessTag};
pub(crate) use snapshot::StatusSnapshot;
pub(crate) use table::{
    Call, PeerExit, PeerState, RECORDS, RankStatus, StatusTable, node_clock_ms,
};
pub use waits::WaitKind;
pub(crate) use waits::{RECORD_INTERVAL, RankRanges, WaitRecord, Waiter, Waits};
