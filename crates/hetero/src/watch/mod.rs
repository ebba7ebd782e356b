//! What the streams still hold, and the threads that free them when something has failed.

mod ledger;
mod sentinel;

pub(crate) use ledger::{Ledger, Note};
pub(crate) use sentinel::Sentinel;
