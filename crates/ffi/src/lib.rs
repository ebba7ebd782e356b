//! What the two C libraries share, which are `libinfiniccl` and the drop-in `libnccl`: handles,
//! errors, the checks of C's arguments, and groups.
//!
//! Nothing here is exported to C, so each library has only its own symbols. This crate is internal.

pub mod arguments;
pub mod error;
pub mod group;
pub mod handles;
pub mod operation;
pub mod operators;
pub mod ranks;
pub mod recording;
mod status;

pub use status::Status;
