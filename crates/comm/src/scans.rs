//! Blocking scans, as methods that borrow their buffers.

use iccl_core::{ReduceOp, Result};

use crate::buffer::{Buffer, BufferMut};
use crate::{Communicator, op};

/// # Scans
///
/// A scan is a [collective](Self#collectives) that gives each rank the reduction of the ranks up to
/// it, element by element. It takes every operator but [`ReduceOp::Avg`].
///
/// The ranks are combined from left to right, as in `((0 + 1) + 2) + 3`, on every backend and
/// whichever hosts they are on. Floats of 8 and 16 bits are accumulated as `f32`, and each result is
/// rounded once. A rank may return before the ranks after it have made the call.
impl Communicator {
    /// Stores in `output` the reduction of the `input` of this rank and of all ranks before it.
    ///
    /// Both buffers must have the same length, on every rank.
    ///
    /// ```
    /// # use comm::ReduceOp;
    /// # fn rank_main(comm: comm::Communicator) -> comm::Result<()> {
    /// // On each of 3 ranks:
    /// let mut total = [0];
    /// comm.scan(&[comm.rank() as i32 + 1], &mut total, ReduceOp::Sum)?;
    /// assert_eq!(total[0], [1, 1 + 2, 1 + 2 + 3][comm.rank()]);
    /// # Ok(()) }
    /// # let ranks = comm::Communicator::threads(3).unwrap();
    /// # std::thread::scope(|s| for c in ranks { s.spawn(|| rank_main(c).unwrap()); });
    /// ```
    #[doc(alias("MPI_Scan", "inclusive_scan", "prefix_sum"))]
    pub fn scan<T>(
        &self,
        input: &(impl Buffer<T> + ?Sized),
        output: &mut (impl BufferMut<T> + ?Sized),
        op: ReduceOp,
    ) -> Result<()> {
        self.run(op::scan(input, output, op)).map(drop)
    }

    /// Does a [`scan`](Self::scan) whose result replaces the contents of `buffer`.
    #[doc(alias("MPI_Scan", "MPI_IN_PLACE"))]
    pub fn scan_in_place<T>(
        &self,
        buffer: &mut (impl BufferMut<T> + ?Sized),
        op: ReduceOp,
    ) -> Result<()> {
        self.run(op::scan_in_place(buffer, op)).map(drop)
    }

    /// Stores in `output` the reduction of the `input` of all ranks before this one.
    ///
    /// Rank 0 gets the operator's identity:
    ///
    /// | Operator | Identity |
    /// | --- | --- |
    /// | `Sum`, `Or`, `Xor` | 0 |
    /// | `Prod` | 1 |
    /// | `And` | All bits set |
    /// | `Max`, `Min` | The type's least and greatest value, which is an infinity if it has one |
    ///
    /// The index of an [`Indexed`](crate::Indexed) identity is the greatest one.
    ///
    /// ```
    /// # use comm::ReduceOp;
    /// # fn rank_main(comm: comm::Communicator) -> comm::Result<()> {
    /// // Each of 3 ranks finds out where its rows start in a shared file.
    /// let (rows, mut first_row) = ([10 * (comm.rank() as u64 + 1)], [0]);
    /// comm.exclusive_scan(&rows, &mut first_row, ReduceOp::Sum)?;
    /// assert_eq!(first_row[0], [0, 10, 10 + 20][comm.rank()]);
    /// # Ok(()) }
    /// # let ranks = comm::Communicator::threads(3).unwrap();
    /// # std::thread::scope(|s| for c in ranks { s.spawn(|| rank_main(c).unwrap()); });
    /// ```
    #[doc(alias("MPI_Exscan", "exscan"))]
    pub fn exclusive_scan<T>(
        &self,
        input: &(impl Buffer<T> + ?Sized),
        output: &mut (impl BufferMut<T> + ?Sized),
        op: ReduceOp,
    ) -> Result<()> {
        self.run(op::exclusive_scan(input, output, op)).map(drop)
    }

    /// Does an [`exclusive_scan`](Self::exclusive_scan) whose result replaces the contents of
    /// `buffer`.
    #[doc(alias("MPI_Exscan", "MPI_IN_PLACE"))]
    pub fn exclusive_scan_in_place<T>(
        &self,
        buffer: &mut (impl BufferMut<T> + ?Sized),
        op: ReduceOp,
    ) -> Result<()> {
        self.run(op::exclusive_scan_in_place(buffer, op)).map(drop)
    }
}
