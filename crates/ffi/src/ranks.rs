//! Checks for the arguments that name the ranks of a new communicator.

use std::ffi::c_int;

use comm::Communicator;

use crate::arguments::{list, unsigned};
use crate::error::{CError, Outcome};

/// Returns the rank and the size with which to join. `comm` checks them too, but in a group or a
/// job that would be after the other ranks have begun to join.
pub fn rank_and_size(rank: c_int, nranks: c_int) -> Outcome<(usize, usize)> {
    let (size, rank) = (unsigned("nranks", nranks)?, unsigned("rank", rank)?);
    if rank >= size {
        return Err(CError::argument("rank", format_args!("is {rank}, but `nranks` is {size}")));
    }
    Ok((rank, size))
}

/// The arguments of a shrink.
pub struct Shrink {
    /// The ranks to leave out.
    pub excluded: Vec<usize>,
    /// Whether to abort the parent first. It is false for a list that the shrink is going to reject.
    pub aborts_parent: bool,
}

impl Shrink {
    /// Reads the arguments `excludeRanksList`, `excludeRanksCount` and `shrinkFlags`.
    ///
    /// # Safety
    ///
    /// As for [`list`].
    pub unsafe fn read(
        parent: &Communicator,
        ranks: *const c_int,
        count: c_int,
        flags: c_int,
    ) -> Outcome<Self> {
        let (name, count) = ("excludeRanksList", unsigned("excludeRanksCount", count)?);
        // SAFETY: the caller passes a list with that many entries.
        let ranks = unsafe { list(name, ranks, count) }?.iter();
        let excluded = ranks.map(|&rank| unsigned(name, rank)).collect::<Outcome<Vec<usize>>>()?;
        if !matches!(flags, 0 | 1) {
            let problem = format_args!("is {flags}, but must be 0 or 1");
            return Err(CError::argument("shrinkFlags", problem));
        }
        let is_valid = excluded.iter().all(|&rank| rank < parent.size() && rank != parent.rank());
        Ok(Self { excluded, aborts_parent: flags == 1 && is_valid })
    }
}
