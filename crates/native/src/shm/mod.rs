//! What the ranks of one host share: one nameless file, with the board first and the channels after.

mod arena;
mod bell;
mod board;
mod link;
mod mapping;
mod presence;
mod ring;
mod sighting;

pub(crate) use bell::Bell;
pub(crate) use board::{Board, Call, Fate, Seat};
pub(crate) use link::{ShmLink, THRESHOLDS};
pub(crate) use presence::Presence;
pub(crate) use sighting::Sighting;
