//! Collective algorithms as data.
//!
//! A [`Plan`] lists what one rank sends, receives, reduces and copies. It speaks of blocks, not of
//! bytes, so one plan serves every type and count, even and uneven, in place or not. A [`Cut`] then
//! divides a call's blocks into chunks, and the plan is run once for each round of chunks.
//!
//! Rounds overlap. A plan's steps have stages, and tick `t` runs stage `s` of round `t - s`. What
//! is sent in one tick is received in the next, so ranks rarely wait for each other, and a link that
//! holds two ticks' messages cannot deadlock.
//!
//! This crate is internal.

mod algorithm;
mod cut;
mod direct;
mod plan;
mod sliced;

pub use algorithm::{Algorithm, thresholds};
pub use cut::Cut;
pub use plan::{Area, Piece, Plan, Source, Step};
