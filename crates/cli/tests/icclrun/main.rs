//! `icclrun`, with real processes.

#![allow(clippy::unwrap_used, clippy::panic, reason = "helpers of tests")]

mod backend_env;
mod building;
mod cluster_file;
mod clusters;
mod compatibility;
mod culprit;
#[cfg(feature = "all-devices")]
mod devices;
mod grace;
mod harness;
mod locked_down;
mod look_alikes;
mod nccl;
mod pinning;
mod replace_backends;
mod replacement;
mod spares;
mod start;
mod status;
mod streams;
mod termination;
