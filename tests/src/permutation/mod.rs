//! Seeded cases of token permutation, a naive reference, and a way to run them on any device.

mod calls;
mod case;
mod edited;
mod edits;
mod primitives;
mod reference;

use comm::{Device, Stream};

pub use self::case::Case;
pub use self::edited::Edited;
pub use self::edits::{EDITS, Edit};
pub use self::primitives::check_primitives;
use crate::conformance::Failure;

/// Runs every operation on the case of `seed`, and compares the bits with the reference's.
pub fn check(device: Device, seed: u64) -> Result<(), Failure> {
    let case = Case::new(seed);
    let arrays = case.arrays(device)?;
    case.queue(&arrays, Stream::default())?;
    arrays.expect(&case.expected()).map_err(|error| format!("{case}: {error}").into())
}
