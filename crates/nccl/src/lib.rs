//! The drop-in `libnccl.so.2`: the [`comm`] crate behind the C interface of NCCL 2.32.
//!
//! NVIDIA's `nccl.h` documents the functions, so the comments here say only how they map to ours.
//! The SAFETY comments rely on what that header requires of pointers, buffers and streams.
//!
//! | Module | Has |
//! | --- | --- |
//! | `export`, `result` | The symbols of a function, its result code, and the last error |
//! | `state`, `jobs` | What a handle refers to, and the calls that finish later: in a group, or on a non-blocking communicator |
//! | `init`, `derive`, `close`, `query` | Creating a communicator, creating one from another, ending it, and asking about it |
//! | `operations`, `operators`, `group` | Collectives and messages |
//! | `config`, `memory`, `refused` | NCCL's option structs, its memory calls, and what we do not have |

#![allow(non_snake_case, reason = "the names are NCCL's")]

mod close;
mod config;
mod derive;
mod export;
mod group;
mod init;
mod jobs;
mod memory;
mod operations;
mod operators;
mod query;
mod refused;
mod result;
mod state;

use std::ffi::c_int;
use std::sync::OnceLock;

use iccl_core::settings::Env;
use iccl_ffi::error::{Outcome, init_logging};

/// The release of NCCL whose symbols we export, as `ncclGetVersion` gives it.
const NCCL_VERSION: c_int = 2_32_03;

/// Tells this library from NVIDIA's, so that the search for the real one passes over it.
#[unsafe(export_name = "infinicclNcclDropIn")]
static MARKER: c_int = NCCL_VERSION;

/// Prepares the process. Every function calls this first, unless it needs a communicator.
fn set_up() -> Outcome {
    static OUTCOME: OnceLock<Outcome> = OnceLock::new();
    let outcome = OUTCOME.get_or_init(|| {
        comm::follow_nccl_variables();
        let logging = init_logging();
        let [major, minor, patch] = [10_000, 100, 1].map(|unit| NCCL_VERSION / unit % 100);
        tracing::info!(
            target: "infiniccl::version",
            "InfiniCCL {} is in use in place of NCCL {major}.{minor}.{patch}",
            env!("CARGO_PKG_VERSION")
        );
        if Env::process().get("NCCL_COMM_ID").is_some() {
            tracing::warn!("NCCL_COMM_ID is ignored: all ranks must be given one rank's unique id");
        }
        Ok(logging?)
    });
    outcome.clone()
}
