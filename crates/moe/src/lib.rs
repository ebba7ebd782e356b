//! Moves and sums tokens' rows for a mixture of experts, with the same bits on a CPU and on CUDA.
//!
//! - An [`Engine`] is where the work runs. Its methods take raw pointers.
//! - [`Routes`] tell which rows each token has, whatever the form of the map.
//! - A step of an operation is a `Job`: a struct that is a kernel's one parameter, and that has the
//!   same work in Rust for the host. `rows`, `maps`, `experts` and `blocks` mirror the files in `kernels`.
//!
//! Every job skips what is out of range. On the host, a permutation refuses it first (`check`), and
//! on CUDA it poisons its outputs afterwards (`audit`). The jobs of collectives leave a `verdict`.
//!
//! This crate is internal.

mod audit;
mod blocks;
mod check;
mod engine;
mod experts;
mod maps;
mod permute;
mod routes;
mod rows;
mod spare;
mod table;
mod verdict;

pub use blocks::{Label, Stack};
pub use engine::{Engine, Kernels};
pub use experts::{Flow, Geometry, Integers, Report, Schedule, Tables};
pub use permute::{Backward, Permute, Sort, Unpermute};
pub use routes::{Form, Routes};
pub use rows::Rows;
pub use verdict::read_verdict;
