//! libfabric as a [`TransportProvider`](iccl_core::transport::TransportProvider): a message
//! transport for the native backend, and an RMA transport. Within this crate, a *provider* is one
//! of libfabric's, such as `verbs` or `tcp`.
//!
//! - `raw` loads `libfabric.so.1`, picks a provider, and wraps its objects. It alone knows a
//!   provider's rules for registration, contexts and the order of closing.
//! - `adapters` chooses a rank's adapters by what the kernel says about them.
//! - `transport` and `rma` are the protocols on top of that.
//!
//! This crate is internal.

mod adapters;
mod deferred_error;
mod raw;
mod rma;
mod transport;
mod transport_provider;

pub use transport::THRESHOLDS;
pub use transport_provider::{FindDevice, OfiTransportProvider};
