//! Calls on device memory that are staged through the host.
//!
//! Each call has two halves, joined by a `ring` of pinned slots. The caller enqueues the copies on
//! its stream, as a `pipeline`, and a `proxy` thread does the host's part. `collective` and
//! `messages` implement both halves. The proxy's half of a call in a graph is kept in `captured`.
//!
//! `host_message` has the calls of the host backend that carry messages.
//!
//! On one node, a collective's rounds pass through `shared_slots`. Otherwise they are `host_rounds`,
//! and in those of `islands` vendor libraries do a part. Before a collective of several steps, the
//! ranks compare their calls in a `precheck`.

pub(crate) mod captured;
pub(crate) mod collective;
pub(crate) mod host_message;
mod host_rounds;
mod islands;
pub(crate) mod messages;
mod pipeline;
mod precheck;
pub(crate) mod proxy;
mod ring;
pub(crate) mod shared_slots;

pub(crate) use ring::Ring;
