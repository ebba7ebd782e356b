//! The contracts of the public API, with threads as ranks.
//!
//! Whether each operation computes the right thing is the conformance suite's business.

#![allow(clippy::unwrap_used, clippy::panic, reason = "helpers of tests")]

mod bad_input;
mod failure;
mod groups;
mod harness;
mod operators;
mod probes;
mod raw_buffers;
mod requests;
mod scaled;
mod sharing;
mod split;
mod types;
mod waiting;
