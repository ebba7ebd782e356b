//! Gathers that allocate their output, for inputs whose lengths only their senders know.

use iccl_core::{Blocks, ErrorDetail, Layout, Result};

use crate::device_buffer::zeros;
use crate::element::{describe, type_name};
use crate::{Call, Communicator, Plain, op};

/// # Gathers into a `Vec`
///
/// These exchange the lengths first, and so take two steps where the vector (`_v`) forms take one.
/// They match only the same call on the other ranks, and work on host memory.
impl Communicator {
    /// Concatenates all ranks' inputs, which may have any lengths. Every rank gets the result, and
    /// each rank's block in it.
    ///
    /// ```
    /// # fn rank_main(comm: comm::Communicator) -> comm::Result<()> {
    /// // On each of 3 ranks:
    /// let word = ["a", "", "bcd"][comm.rank()];
    /// let (text, blocks) = comm.all_gather_vec(word.as_bytes())?;
    /// assert_eq!(text, b"abcd");
    /// assert_eq!(&text[blocks.ranges()[2].clone()], b"bcd");
    /// # Ok(()) }
    /// # let ranks = comm::Communicator::threads(3).unwrap();
    /// # std::thread::scope(|s| for c in ranks { s.spawn(|| rank_main(c).unwrap()); });
    /// ```
    ///
    /// # Errors
    ///
    /// The communicator fails if a rank has no memory for the result.
    #[doc(alias("MPI_Allgatherv", "all_gather_varcount_into"))]
    pub fn all_gather_vec<T: Plain>(&self, input: &[T]) -> Result<(Vec<T>, Blocks)> {
        let mut lengths = vec![0; self.size()];
        self.exchange_lengths(op::all_gather(input.len(), &mut lengths))?;
        let (mut output, blocks) = self.allocate(&lengths)?;
        self.all_gather_v(input, &mut output, &blocks)?;
        Ok((output, blocks))
    }

    /// Does an [`all_gather_vec`](Self::all_gather_vec) whose result only `root` gets. The other
    /// ranks get `None`.
    ///
    /// ```
    /// # fn rank_main(comm: comm::Communicator) -> comm::Result<()> {
    /// // On each of 3 ranks:
    /// let tokens = vec![comm.rank() as u32; comm.rank()];
    /// if let Some((all, blocks)) = comm.gather_vec(&tokens, 0)? {
    ///     assert_eq!(all, [1, 2, 2]);
    ///     assert_eq!(blocks.ranges()[2], 1..3);
    /// }
    /// # Ok(()) }
    /// # let ranks = comm::Communicator::threads(3).unwrap();
    /// # std::thread::scope(|s| for c in ranks { s.spawn(|| rank_main(c).unwrap()); });
    /// ```
    ///
    /// # Errors
    ///
    /// The communicator fails if `root` has no memory for the result.
    #[doc(alias("MPI_Gatherv", "gather_varcount_into"))]
    pub fn gather_vec<T: Plain>(
        &self,
        input: &[T],
        root: usize,
    ) -> Result<Option<(Vec<T>, Blocks)>> {
        let is_root = self.rank() == root;
        let mut lengths = vec![0; if is_root { self.size() } else { 0 }];
        self.exchange_lengths(op::gather(input.len(), &mut lengths, root))?;
        let (mut output, blocks) = self.allocate(&lengths)?;
        self.gather_v(input, &mut output, &blocks, root)?;
        Ok(is_root.then_some((output, blocks)))
    }

    /// Runs the first step, which is not counted as a collective. Its layout keeps a peer's plain
    /// gather from taking a length for data.
    fn exchange_lengths<B>(&self, mut call: Call<B>) -> Result<()> {
        call.arguments.layout = Layout::LENGTHS;
        self.run(call.internal()).map(drop)
    }

    /// Makes the output for blocks of the `lengths` that the ranks have sent. A failure is the
    /// communicator's, since the other ranks are about to make the second step.
    fn allocate<T: Plain>(&self, lengths: &[usize]) -> Result<(Vec<T>, Blocks)> {
        let allocated = Blocks::packed(lengths).and_then(|it| Ok((zeros(it.span())?, it)));
        allocated.map_err(|_| {
            let (len, rank) = lengths.iter().copied().zip(0_usize..).max().unwrap_or_default();
            let name = type_name(describe::<T>());
            let action = format!("gather into a Vec, for which rank {rank} has {len} x {name}");
            let error = ErrorDetail::System { action, cause: "out of memory".into() };
            self.backend.health().fail(error.into())
        })
    }
}

#[cfg(test)]
mod tests {
    use std::thread;
    use std::time::Duration;

    use iccl_core::ErrorKind;

    use super::*;
    use crate::Config;

    #[test]
    fn an_absurd_length_fails_every_rank_and_aborts_no_process() {
        // With these the sum overflows, its bytes do, and the allocator refuses them.
        for len in [usize::MAX, usize::MAX / 8, usize::MAX / 64] {
            let ranks = Config::new().timeout(Duration::from_secs(60)).threads(2).unwrap();
            let errors = thread::scope(|scope| {
                let liar = scope.spawn(|| {
                    ranks[1].exchange_lengths(op::gather(len, [0; 0], 0))?;
                    ranks[1].barrier()
                });
                [ranks[0].gather_vec(&[0_u64], 0).unwrap_err(), liar.join().unwrap().unwrap_err()]
            });
            let cause = format!("rank 1 has {len} x u64: out of memory");
            assert_eq!(errors[0].kind(), ErrorKind::System);
            assert!(errors[0].to_string().contains(&cause), "{errors:?}");
            assert_ne!(errors[1].kind(), ErrorKind::Timeout);
            assert!(ranks[0].status().is_err());
        }
    }
}
