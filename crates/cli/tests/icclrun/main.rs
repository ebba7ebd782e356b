//! `icclrun`, with real processes.

#![allow(clippy::unwrap_used, clippy::panic, reason = "helpers of tests")]

mod endings;
mod harness;
mod start;
mod streams;
