//! `libinfiniccl`: the [`comm`] crate behind InfiniCCL's C interface.
//!
//! The exported functions and their doc comments become `include/infiniccl/infiniccl.h`, in the
//! order of the modules below, so those comments are written for C programmers. The header's
//! introduction and its enums are in `tests/header/preamble.h`. The introduction states what
//! callers must guarantee for pointers, buffers and streams, which the SAFETY comments here rely
//! on.
//!
//! This layer checks only what C adds: handles, pointers, signs and enum values. Whatever Rust
//! callers can get wrong too is left to `comm`, whose errors are reworded with the C names.

#![allow(non_camel_case_types, non_snake_case, reason = "the names are C's")]
#![allow(clippy::missing_safety_doc, reason = "the header states the rules for pointers once")]

// The modules that the header declares. The blank lines keep rustfmt from sorting them.
pub mod status;

pub mod world;

pub mod config;

pub mod communicator;

pub mod recovery;

pub mod member;

pub mod rejoin;

pub mod collectives;

pub mod vector;

pub mod operators;

pub mod point_to_point;

pub mod probe;

pub mod group;

pub mod request;

pub mod timeout;

pub mod memory;

pub mod windows;

pub mod one_sided;

pub mod permute;

pub mod experts;

pub mod counted;

// Their helpers.
mod arrays;
mod enums;
mod operation;
mod versioned;
mod words;

pub use enums::{
    infinicclAtomicOp_t, infinicclCompare_t, infinicclDataType_t, infinicclRedOp_t,
    infinicclScalarResidence_t,
};
pub use iccl_ffi::Status as infinicclResult_t;
