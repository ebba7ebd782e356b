//! libfabric as a [`Network`](iccl_core::link::Network): a link for the native backend, and a
//! conveyor of one-sided operations.
//!
//! - `raw` loads `libfabric.so.1`, picks a provider, and wraps its objects. It alone knows a
//!   provider's rules for registration, contexts and the order of closing.
//! - `link` and `rma` are protocols on top of that.
//!
//! This crate is internal.

mod link;
mod network;
mod raw;
mod rma;
mod setback;

pub use link::THRESHOLDS;
pub use network::OfiNetwork;
