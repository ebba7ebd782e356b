//! MPI in its two roles, through rsmpi's raw bindings.
//!
//! `MpiNetwork` gives the native engine both:
//!
//! - a `link` that is made of MPI's sends and receives;
//! - a `delegate` that runs MPI's own collectives, through `iccl-compose`.
//!
//! MPI cannot cancel, so in both it sees only our own chunks, and one whose request never ends is
//! leaked. `raw` has every call to MPI. Finding, initialising and finalizing MPI is the business
//! of `iccl_bootstrap::mpi`.
//!
//! This crate is internal.

#![cfg(feature = "mpi")]

mod delegate;
mod link;
mod network;
mod raw;

pub use network::MpiNetwork;
