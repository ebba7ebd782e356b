//! Every collective, for every type, operator and count, out of what a foreign library has.
//!
//! - A [`Recipe`] says which of the library's collectives make up a call, and who does the
//!   arithmetic.
//! - A [`Composer`] follows recipes on host memory. It cuts a call into rounds, and shows the
//!   [`Library`] only chunks of its own: one that cannot cancel never holds a caller's buffer.
//! - [`Rounds`] and the [`census`] touch no buffer, so they serve device memory as well.
//!
//! This crate is internal.

pub mod census;
mod composer;
mod fold;
mod library;
mod recipe;
mod rounds;
mod slot;

pub use composer::Composer;
pub use library::{Collective, Layout, Library};
pub use recipe::Recipe;
pub use rounds::{Rounds, longest_block};
