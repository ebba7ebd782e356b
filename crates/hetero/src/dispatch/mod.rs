//! Takes a batch from submission to completion.
//!
//! - `route` chooses how a collective travels, and `batch` sorts the calls by their routes.
//! - `compare` checks them against the `call_log`s of the node's other ranks.
//! - `submit` starts the host's part, and `enqueue` puts the device's part on a stream. A
//!   `selector` says which messages must not overtake each other there.
//! - `work` waits for both parts, and `completed` counts the collectives that have succeeded.
//! - `watched` has the tasks and threads that are woken instead of waiting there.

pub(crate) mod batch;
pub(crate) mod call_log;
mod compare;
mod completed;
mod enqueue;
pub(crate) mod route;
pub(crate) mod selector;
pub(crate) mod submit;
pub(crate) mod watched;
pub(crate) mod work;
