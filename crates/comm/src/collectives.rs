//! Blocking collectives, as methods that borrow their buffers.

use iccl_core::{Blocks, ReduceOp, Result};

use crate::buffer::{Buffer, BufferMut, Data, DataMut};
use crate::{Communicator, op};

/// # Collectives
///
/// Every rank must make the same collective calls in the same order, with the same element type,
/// operator, root and counts. This includes calls with a count of 0.
///
/// A buffer that holds data for every rank is divided into *blocks*, one for each rank. In the
/// plain form of a collective, the blocks are equally long and in rank order. In the vector form
/// (`_v`), [`Blocks`] gives their counts and displacements, and elements outside the blocks are
/// unchanged. The `_in_place` forms use one buffer as both input and output.
///
/// A call with an invalid length, layout or root fails with
/// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) before anything is sent, and the
/// communicator stays usable. Any other error makes the communicator fail permanently.
///
/// On device memory, these methods return once the call is enqueued on its stream. See
/// [`Self::run`].
impl Communicator {
    /// Reduces `input` across all ranks, element by element, and stores the result in every rank's
    /// `output`.
    ///
    /// Both buffers must have the same length, on every rank.
    ///
    /// ```
    /// # use comm::ReduceOp;
    /// # fn rank_main(comm: comm::Communicator) -> comm::Result<()> {
    /// // On each of 3 ranks:
    /// let input = [comm.rank() as f32, 10.0];
    /// let mut output = [0.0; 2];
    /// comm.all_reduce(&input, &mut output, ReduceOp::Sum)?;
    /// assert_eq!(output, [0.0 + 1.0 + 2.0, 30.0]);
    /// # Ok(()) }
    /// # let ranks = comm::Communicator::threads(3).unwrap();
    /// # std::thread::scope(|s| for c in ranks { s.spawn(|| rank_main(c).unwrap()); });
    /// ```
    #[doc(alias("ncclAllReduce", "MPI_Allreduce", "allreduce", "shmem_sum_reduce"))]
    pub fn all_reduce<T>(
        &self,
        input: &(impl Buffer<T> + ?Sized),
        output: &mut (impl BufferMut<T> + ?Sized),
        op: ReduceOp,
    ) -> Result<()> {
        self.run(op::all_reduce(input, output, op)).map(drop)
    }

    /// Does an [`all_reduce`](Self::all_reduce) whose result replaces the contents of `buffer`.
    ///
    /// ```
    /// # use comm::ReduceOp;
    /// # fn rank_main(comm: comm::Communicator) -> comm::Result<()> {
    /// // On each of 3 ranks:
    /// let mut gradient = [comm.rank() as f32; 4];
    /// comm.all_reduce_in_place(&mut gradient, ReduceOp::Avg)?;
    /// assert_eq!(gradient, [1.0; 4]);
    /// # Ok(()) }
    /// # let ranks = comm::Communicator::threads(3).unwrap();
    /// # std::thread::scope(|s| for c in ranks { s.spawn(|| rank_main(c).unwrap()); });
    /// ```
    #[doc(alias("ncclAllReduce", "MPI_Allreduce", "MPI_IN_PLACE"))]
    pub fn all_reduce_in_place<T>(
        &self,
        buffer: &mut (impl BufferMut<T> + ?Sized),
        op: ReduceOp,
    ) -> Result<()> {
        self.run(op::all_reduce_in_place(buffer, op)).map(drop)
    }

    /// Reduces `input` across all ranks, element by element, and stores the result in `root`'s
    /// `output`.
    ///
    /// On the other ranks, `output` is ignored and may be empty.
    ///
    /// ```
    /// # use comm::ReduceOp;
    /// # fn rank_main(comm: comm::Communicator) -> comm::Result<()> {
    /// // On each of 3 ranks:
    /// let mut max = [0];
    /// comm.reduce(&[10 * comm.rank() as i32], &mut max, ReduceOp::Max, 0)?;
    /// if comm.rank() == 0 {
    ///     assert_eq!(max, [20]);
    /// }
    /// # Ok(()) }
    /// # let ranks = comm::Communicator::threads(3).unwrap();
    /// # std::thread::scope(|s| for c in ranks { s.spawn(|| rank_main(c).unwrap()); });
    /// ```
    #[doc(alias("ncclReduce", "MPI_Reduce"))]
    pub fn reduce<T>(
        &self,
        input: &(impl Buffer<T> + ?Sized),
        output: &mut (impl BufferMut<T> + ?Sized),
        op: ReduceOp,
        root: usize,
    ) -> Result<()> {
        self.run(op::reduce(input, output, op, root)).map(drop)
    }

    /// Does a [`reduce`](Self::reduce) whose result replaces the contents of `buffer` on `root`. On
    /// the other ranks, `buffer` is only read.
    ///
    /// ```
    /// # use comm::ReduceOp;
    /// # fn rank_main(comm: comm::Communicator) -> comm::Result<()> {
    /// // On each of 3 ranks:
    /// let mut buffer = [1, 2];
    /// comm.reduce_in_place(&mut buffer, ReduceOp::Sum, 0)?;
    /// assert_eq!(buffer, if comm.rank() == 0 { [3, 6] } else { [1, 2] });
    /// # Ok(()) }
    /// # let ranks = comm::Communicator::threads(3).unwrap();
    /// # std::thread::scope(|s| for c in ranks { s.spawn(|| rank_main(c).unwrap()); });
    /// ```
    #[doc(alias("ncclReduce", "MPI_Reduce"))]
    pub fn reduce_in_place<T>(
        &self,
        buffer: &mut (impl BufferMut<T> + ?Sized),
        op: ReduceOp,
        root: usize,
    ) -> Result<()> {
        self.run(op::reduce_in_place(buffer, op, root)).map(drop)
    }

    /// Copies `root`'s `input` to every rank's `output`.
    ///
    /// On the other ranks, `input` is ignored and may be empty.
    ///
    /// ```
    /// # fn rank_main(comm: comm::Communicator) -> comm::Result<()> {
    /// // On each of 3 ranks:
    /// let input = if comm.rank() == 1 { vec![7, 8] } else { Vec::new() };
    /// let mut output = [0; 2];
    /// comm.broadcast(&input, &mut output, 1)?;
    /// assert_eq!(output, [7, 8]);
    /// # Ok(()) }
    /// # let ranks = comm::Communicator::threads(3).unwrap();
    /// # std::thread::scope(|s| for c in ranks { s.spawn(|| rank_main(c).unwrap()); });
    /// ```
    #[doc(alias("ncclBroadcast", "shmem_broadcast"))]
    pub fn broadcast<T>(
        &self,
        input: &(impl Data<T> + ?Sized),
        output: &mut (impl DataMut<T> + ?Sized),
        root: usize,
    ) -> Result<()> {
        self.run(op::broadcast(input, output, root)).map(drop)
    }

    /// Copies `root`'s `buffer` to every other rank's `buffer`.
    ///
    /// ```
    /// # fn rank_main(comm: comm::Communicator) -> comm::Result<()> {
    /// // On each of 3 ranks:
    /// let mut seed = if comm.rank() == 0 { [42_u64] } else { [0] };
    /// comm.broadcast_in_place(&mut seed, 0)?;
    /// assert_eq!(seed, [42]);
    /// # Ok(()) }
    /// # let ranks = comm::Communicator::threads(3).unwrap();
    /// # std::thread::scope(|s| for c in ranks { s.spawn(|| rank_main(c).unwrap()); });
    /// ```
    #[doc(alias("ncclBcast", "MPI_Bcast", "bcast"))]
    pub fn broadcast_in_place<T>(
        &self,
        buffer: &mut (impl DataMut<T> + ?Sized),
        root: usize,
    ) -> Result<()> {
        self.run(op::broadcast_in_place(buffer, root)).map(drop)
    }

    /// Concatenates all ranks' inputs on every rank: rank `r`'s `input` becomes block `r` of
    /// `output`.
    ///
    /// `output` must be [`size`](Self::size) times as long as `input`.
    ///
    /// ```
    /// # fn rank_main(comm: comm::Communicator) -> comm::Result<()> {
    /// // On each of 3 ranks:
    /// let rank = comm.rank() as i32;
    /// let mut output = [0; 6];
    /// comm.all_gather(&[rank, 10 + rank], &mut output)?;
    /// assert_eq!(output, [0, 10, 1, 11, 2, 12]);
    /// # Ok(()) }
    /// # let ranks = comm::Communicator::threads(3).unwrap();
    /// # std::thread::scope(|s| for c in ranks { s.spawn(|| rank_main(c).unwrap()); });
    /// ```
    #[doc(alias("ncclAllGather", "MPI_Allgather", "allgather", "shmem_fcollect"))]
    pub fn all_gather<T>(
        &self,
        input: &(impl Data<T> + ?Sized),
        output: &mut (impl DataMut<T> + ?Sized),
    ) -> Result<()> {
        self.run(op::all_gather(input, output)).map(drop)
    }

    /// Does an [`all_gather`](Self::all_gather) in which this rank's input is already in its own
    /// block of `buffer`.
    ///
    /// ```
    /// # fn rank_main(comm: comm::Communicator) -> comm::Result<()> {
    /// // On each of 3 ranks:
    /// let mut buffer = [0; 3];
    /// buffer[comm.rank()] = 10 + comm.rank() as i32;
    /// comm.all_gather_in_place(&mut buffer)?;
    /// assert_eq!(buffer, [10, 11, 12]);
    /// # Ok(()) }
    /// # let ranks = comm::Communicator::threads(3).unwrap();
    /// # std::thread::scope(|s| for c in ranks { s.spawn(|| rank_main(c).unwrap()); });
    /// ```
    #[doc(alias("ncclAllGather", "MPI_Allgather"))]
    pub fn all_gather_in_place<T>(&self, buffer: &mut (impl DataMut<T> + ?Sized)) -> Result<()> {
        self.run(op::all_gather_in_place(buffer)).map(drop)
    }

    /// Does an [`all_gather`](Self::all_gather) of inputs that differ in length. `blocks` gives the
    /// count and the displacement of each rank's block in `output`.
    ///
    /// Every rank must pass the same counts, and an `input` that is as long as its own block.
    ///
    /// ```
    /// # use comm::Blocks;
    /// # fn rank_main(comm: comm::Communicator) -> comm::Result<()> {
    /// // On each of 3 ranks:
    /// let input = vec![comm.rank() as i32; comm.rank() + 1];
    /// let mut output = [0; 6];
    /// comm.all_gather_v(&input, &mut output, &Blocks::packed(&[1, 2, 3])?)?;
    /// assert_eq!(output, [0, 1, 1, 2, 2, 2]);
    /// # Ok(()) }
    /// # let ranks = comm::Communicator::threads(3).unwrap();
    /// # std::thread::scope(|s| for c in ranks { s.spawn(|| rank_main(c).unwrap()); });
    /// ```
    #[doc(alias("MPI_Allgatherv", "allgatherv", "shmem_collect"))]
    pub fn all_gather_v<T>(
        &self,
        input: &(impl Data<T> + ?Sized),
        output: &mut (impl DataMut<T> + ?Sized),
        blocks: &Blocks,
    ) -> Result<()> {
        self.run(op::all_gather_v(input, output, blocks)).map(drop)
    }

    /// Does an [`all_gather_v`](Self::all_gather_v) in which this rank's input is already in its
    /// own block of `buffer`.
    ///
    /// ```
    /// # use comm::Blocks;
    /// # fn rank_main(comm: comm::Communicator) -> comm::Result<()> {
    /// // On each of 3 ranks:
    /// let blocks = Blocks::packed(&[1, 2, 3])?;
    /// let mut buffer = [-1; 6];
    /// buffer[blocks.ranges()[comm.rank()].clone()].fill(comm.rank() as i32);
    /// comm.all_gather_v_in_place(&mut buffer, &blocks)?;
    /// assert_eq!(buffer, [0, 1, 1, 2, 2, 2]);
    /// # Ok(()) }
    /// # let ranks = comm::Communicator::threads(3).unwrap();
    /// # std::thread::scope(|s| for c in ranks { s.spawn(|| rank_main(c).unwrap()); });
    /// ```
    #[doc(alias = "MPI_Allgatherv")]
    pub fn all_gather_v_in_place<T>(
        &self,
        buffer: &mut (impl DataMut<T> + ?Sized),
        blocks: &Blocks,
    ) -> Result<()> {
        self.run(op::all_gather_v_in_place(buffer, blocks)).map(drop)
    }

    /// Concatenates all ranks' inputs on `root`: rank `r`'s `input` becomes block `r` of `output`.
    ///
    /// On `root`, `output` must be [`size`](Self::size) times as long as `input`. On the other
    /// ranks, it is ignored and may be empty.
    ///
    /// ```
    /// # fn rank_main(comm: comm::Communicator) -> comm::Result<()> {
    /// // On each of 3 ranks:
    /// let mut output = [0; 3];
    /// comm.gather(&[10 + comm.rank() as i32], &mut output, 0)?;
    /// if comm.rank() == 0 {
    ///     assert_eq!(output, [10, 11, 12]);
    /// }
    /// # Ok(()) }
    /// # let ranks = comm::Communicator::threads(3).unwrap();
    /// # std::thread::scope(|s| for c in ranks { s.spawn(|| rank_main(c).unwrap()); });
    /// ```
    #[doc(alias("ncclGather", "MPI_Gather"))]
    pub fn gather<T>(
        &self,
        input: &(impl Data<T> + ?Sized),
        output: &mut (impl DataMut<T> + ?Sized),
        root: usize,
    ) -> Result<()> {
        self.run(op::gather(input, output, root)).map(drop)
    }

    /// Does a [`gather`](Self::gather) with one buffer. On `root`, `buffer` is the output, and
    /// already holds the root's input in its own block. On the other ranks, it is the input.
    ///
    /// ```
    /// # fn rank_main(comm: comm::Communicator) -> comm::Result<()> {
    /// // On each of 3 ranks:
    /// if comm.rank() == 0 {
    ///     let mut buffer = [10, 0, 0];
    ///     comm.gather_in_place(&mut buffer, 0)?;
    ///     assert_eq!(buffer, [10, 11, 12]);
    /// } else {
    ///     comm.gather_in_place(&mut [10 + comm.rank() as i32], 0)?;
    /// }
    /// # Ok(()) }
    /// # let ranks = comm::Communicator::threads(3).unwrap();
    /// # std::thread::scope(|s| for c in ranks { s.spawn(|| rank_main(c).unwrap()); });
    /// ```
    #[doc(alias("ncclGather", "MPI_Gather"))]
    pub fn gather_in_place<T>(
        &self,
        buffer: &mut (impl DataMut<T> + ?Sized),
        root: usize,
    ) -> Result<()> {
        self.run(op::gather_in_place(buffer, root)).map(drop)
    }

    /// Does a [`gather`](Self::gather) of inputs that differ in length. `blocks` gives the count
    /// and the displacement of each rank's block in `output`.
    ///
    /// On ranks other than `root`, `output` and `blocks` are ignored.
    ///
    /// ```
    /// # use comm::Blocks;
    /// # fn rank_main(comm: comm::Communicator) -> comm::Result<()> {
    /// // On each of 3 ranks:
    ///
    /// // Rank 2's block comes first, and element 3 belongs to no block.
    /// let blocks = Blocks::with_offsets(&[1, 2, 3], &[6, 4, 0])?;
    /// let input = vec![comm.rank() as i32; comm.rank() + 1];
    /// let mut output = [-1; 7];
    /// comm.gather_v(&input, &mut output, &blocks, 0)?;
    /// if comm.rank() == 0 {
    ///     assert_eq!(output, [2, 2, 2, -1, 1, 1, 0]);
    /// }
    /// # Ok(()) }
    /// # let ranks = comm::Communicator::threads(3).unwrap();
    /// # std::thread::scope(|s| for c in ranks { s.spawn(|| rank_main(c).unwrap()); });
    /// ```
    #[doc(alias("MPI_Gatherv", "gatherv"))]
    pub fn gather_v<T>(
        &self,
        input: &(impl Data<T> + ?Sized),
        output: &mut (impl DataMut<T> + ?Sized),
        blocks: &Blocks,
        root: usize,
    ) -> Result<()> {
        self.run(op::gather_v(input, output, blocks, root)).map(drop)
    }

    /// Does a [`gather_v`](Self::gather_v) with one buffer, which is used as in
    /// [`gather_in_place`](Self::gather_in_place).
    ///
    /// ```
    /// # use comm::Blocks;
    /// # fn rank_main(comm: comm::Communicator) -> comm::Result<()> {
    /// // On each of 3 ranks:
    /// if comm.rank() == 0 {
    ///     let mut buffer = [0, -1, -1, -1, -1, -1];
    ///     comm.gather_v_in_place(&mut buffer, &Blocks::packed(&[1, 2, 3])?, 0)?;
    ///     assert_eq!(buffer, [0, 1, 1, 2, 2, 2]);
    /// } else {
    ///     let mut input = vec![comm.rank() as i32; comm.rank() + 1];
    ///     comm.gather_v_in_place(&mut input, &Blocks::default(), 0)?;
    /// }
    /// # Ok(()) }
    /// # let ranks = comm::Communicator::threads(3).unwrap();
    /// # std::thread::scope(|s| for c in ranks { s.spawn(|| rank_main(c).unwrap()); });
    /// ```
    #[doc(alias = "MPI_Gatherv")]
    pub fn gather_v_in_place<T>(
        &self,
        buffer: &mut (impl DataMut<T> + ?Sized),
        blocks: &Blocks,
        root: usize,
    ) -> Result<()> {
        self.run(op::gather_v_in_place(buffer, blocks, root)).map(drop)
    }

    /// Distributes `root`'s `input` over the ranks: block `r` is copied to rank `r`'s `output`.
    ///
    /// On `root`, `input` must be [`size`](Self::size) times as long as `output`. On the other
    /// ranks, it is ignored and may be empty.
    ///
    /// ```
    /// # fn rank_main(comm: comm::Communicator) -> comm::Result<()> {
    /// // On each of 3 ranks:
    /// let input = if comm.rank() == 0 { vec![10, 11, 12] } else { Vec::new() };
    /// let mut output = [0];
    /// comm.scatter(&input, &mut output, 0)?;
    /// assert_eq!(output, [10 + comm.rank() as i32]);
    /// # Ok(()) }
    /// # let ranks = comm::Communicator::threads(3).unwrap();
    /// # std::thread::scope(|s| for c in ranks { s.spawn(|| rank_main(c).unwrap()); });
    /// ```
    #[doc(alias("ncclScatter", "MPI_Scatter"))]
    pub fn scatter<T>(
        &self,
        input: &(impl Data<T> + ?Sized),
        output: &mut (impl DataMut<T> + ?Sized),
        root: usize,
    ) -> Result<()> {
        self.run(op::scatter(input, output, root)).map(drop)
    }

    /// Does a [`scatter`](Self::scatter) with one buffer. On `root`, `buffer` is the input, and the
    /// root's own block stays where it is. On the other ranks, it is the output.
    ///
    /// ```
    /// # fn rank_main(comm: comm::Communicator) -> comm::Result<()> {
    /// // On each of 3 ranks:
    /// let mut buffer = if comm.rank() == 0 { vec![10, 11, 12] } else { vec![0] };
    /// comm.scatter_in_place(&mut buffer, 0)?;
    /// assert_eq!(buffer[0], 10 + comm.rank() as i32);
    /// # Ok(()) }
    /// # let ranks = comm::Communicator::threads(3).unwrap();
    /// # std::thread::scope(|s| for c in ranks { s.spawn(|| rank_main(c).unwrap()); });
    /// ```
    #[doc(alias("ncclScatter", "MPI_Scatter"))]
    pub fn scatter_in_place<T>(
        &self,
        buffer: &mut (impl DataMut<T> + ?Sized),
        root: usize,
    ) -> Result<()> {
        self.run(op::scatter_in_place(buffer, root)).map(drop)
    }

    /// Does a [`scatter`](Self::scatter) of blocks that differ in length. `blocks` gives the count
    /// and the displacement of each rank's block in `input`.
    ///
    /// `output` must be as long as this rank's block. On ranks other than `root`, `input` and
    /// `blocks` are ignored.
    ///
    /// ```
    /// # use comm::Blocks;
    /// # fn rank_main(comm: comm::Communicator) -> comm::Result<()> {
    /// // On each of 3 ranks:
    /// let mut output = vec![-1; comm.rank() + 1];
    /// comm.scatter_v(&[0, 1, 1, 2, 2, 2], &Blocks::packed(&[1, 2, 3])?, &mut output, 0)?;
    /// assert_eq!(output, vec![comm.rank() as i32; comm.rank() + 1]);
    /// # Ok(()) }
    /// # let ranks = comm::Communicator::threads(3).unwrap();
    /// # std::thread::scope(|s| for c in ranks { s.spawn(|| rank_main(c).unwrap()); });
    /// ```
    #[doc(alias("MPI_Scatterv", "scatterv"))]
    pub fn scatter_v<T>(
        &self,
        input: &(impl Data<T> + ?Sized),
        blocks: &Blocks,
        output: &mut (impl DataMut<T> + ?Sized),
        root: usize,
    ) -> Result<()> {
        self.run(op::scatter_v(input, blocks, output, root)).map(drop)
    }

    /// Does a [`scatter_v`](Self::scatter_v) with one buffer, which is used as in
    /// [`scatter_in_place`](Self::scatter_in_place).
    ///
    /// ```
    /// # use comm::Blocks;
    /// # fn rank_main(comm: comm::Communicator) -> comm::Result<()> {
    /// // On each of 3 ranks:
    /// if comm.rank() == 0 {
    ///     comm.scatter_v_in_place(&mut [0, 1, 1, 2, 2, 2], &Blocks::packed(&[1, 2, 3])?, 0)?;
    /// } else {
    ///     let mut output = vec![-1; comm.rank() + 1];
    ///     comm.scatter_v_in_place(&mut output, &Blocks::default(), 0)?;
    ///     assert_eq!(output, vec![comm.rank() as i32; comm.rank() + 1]);
    /// }
    /// # Ok(()) }
    /// # let ranks = comm::Communicator::threads(3).unwrap();
    /// # std::thread::scope(|s| for c in ranks { s.spawn(|| rank_main(c).unwrap()); });
    /// ```
    #[doc(alias = "MPI_Scatterv")]
    pub fn scatter_v_in_place<T>(
        &self,
        buffer: &mut (impl DataMut<T> + ?Sized),
        blocks: &Blocks,
        root: usize,
    ) -> Result<()> {
        self.run(op::scatter_v_in_place(buffer, blocks, root)).map(drop)
    }

    /// Reduces `input` across all ranks, element by element, and stores block `r` of the result in
    /// rank `r`'s `output`.
    ///
    /// `input` must be [`size`](Self::size) times as long as `output`.
    ///
    /// ```
    /// # use comm::ReduceOp;
    /// # fn rank_main(comm: comm::Communicator) -> comm::Result<()> {
    /// // On each of 3 ranks:
    /// let mut output = [0];
    /// comm.reduce_scatter(&[1, 10, 100], &mut output, ReduceOp::Sum)?;
    /// assert_eq!(output[0], [3, 30, 300][comm.rank()]);
    /// # Ok(()) }
    /// # let ranks = comm::Communicator::threads(3).unwrap();
    /// # std::thread::scope(|s| for c in ranks { s.spawn(|| rank_main(c).unwrap()); });
    /// ```
    #[doc(alias("ncclReduceScatter", "MPI_Reduce_scatter_block"))]
    pub fn reduce_scatter<T>(
        &self,
        input: &(impl Buffer<T> + ?Sized),
        output: &mut (impl BufferMut<T> + ?Sized),
        op: ReduceOp,
    ) -> Result<()> {
        self.run(op::reduce_scatter(input, output, op)).map(drop)
    }

    /// Does a [`reduce_scatter`](Self::reduce_scatter) whose result replaces this rank's own block
    /// of `buffer`. The other blocks are unchanged.
    ///
    /// ```
    /// # use comm::ReduceOp;
    /// # fn rank_main(comm: comm::Communicator) -> comm::Result<()> {
    /// // On each of 3 ranks:
    /// let mut buffer = [1, 10, 100];
    /// comm.reduce_scatter_in_place(&mut buffer, ReduceOp::Sum)?;
    /// assert_eq!(buffer, [[3, 10, 100], [1, 30, 100], [1, 10, 300]][comm.rank()]);
    /// # Ok(()) }
    /// # let ranks = comm::Communicator::threads(3).unwrap();
    /// # std::thread::scope(|s| for c in ranks { s.spawn(|| rank_main(c).unwrap()); });
    /// ```
    #[doc(alias("ncclReduceScatter", "MPI_Reduce_scatter_block"))]
    pub fn reduce_scatter_in_place<T>(
        &self,
        buffer: &mut (impl BufferMut<T> + ?Sized),
        op: ReduceOp,
    ) -> Result<()> {
        self.run(op::reduce_scatter_in_place(buffer, op)).map(drop)
    }

    /// Does a [`reduce_scatter`](Self::reduce_scatter) of blocks that differ in length. `blocks`
    /// gives the count and the displacement of each rank's block in `input`.
    ///
    /// Every rank must pass the same counts, and an `output` that is as long as its own block.
    ///
    /// ```
    /// # use comm::{Blocks, ReduceOp};
    /// # fn rank_main(comm: comm::Communicator) -> comm::Result<()> {
    /// // On each of 3 ranks:
    /// let blocks = Blocks::packed(&[1, 2, 3])?;
    /// let mut output = vec![0; comm.rank() + 1];
    /// comm.reduce_scatter_v(&[1, 2, 3, 4, 5, 6], &blocks, &mut output, ReduceOp::Sum)?;
    /// assert_eq!(output, [vec![3], vec![6, 9], vec![12, 15, 18]][comm.rank()]);
    /// # Ok(()) }
    /// # let ranks = comm::Communicator::threads(3).unwrap();
    /// # std::thread::scope(|s| for c in ranks { s.spawn(|| rank_main(c).unwrap()); });
    /// ```
    #[doc(alias = "MPI_Reduce_scatter")]
    pub fn reduce_scatter_v<T>(
        &self,
        input: &(impl Buffer<T> + ?Sized),
        blocks: &Blocks,
        output: &mut (impl BufferMut<T> + ?Sized),
        op: ReduceOp,
    ) -> Result<()> {
        self.run(op::reduce_scatter_v(input, blocks, output, op)).map(drop)
    }

    /// Does a [`reduce_scatter_v`](Self::reduce_scatter_v) whose result replaces this rank's own
    /// block of `buffer`.
    ///
    /// ```
    /// # use comm::{Blocks, ReduceOp};
    /// # fn rank_main(comm: comm::Communicator) -> comm::Result<()> {
    /// // On each of 3 ranks:
    /// let blocks = Blocks::packed(&[1, 2, 3])?;
    /// let mut buffer = [1, 2, 3, 4, 5, 6];
    /// comm.reduce_scatter_v_in_place(&mut buffer, &blocks, ReduceOp::Sum)?;
    /// let own = &buffer[blocks.ranges()[comm.rank()].clone()];
    /// assert_eq!(own, [vec![3], vec![6, 9], vec![12, 15, 18]][comm.rank()]);
    /// # Ok(()) }
    /// # let ranks = comm::Communicator::threads(3).unwrap();
    /// # std::thread::scope(|s| for c in ranks { s.spawn(|| rank_main(c).unwrap()); });
    /// ```
    #[doc(alias = "MPI_Reduce_scatter")]
    pub fn reduce_scatter_v_in_place<T>(
        &self,
        buffer: &mut (impl BufferMut<T> + ?Sized),
        blocks: &Blocks,
        op: ReduceOp,
    ) -> Result<()> {
        self.run(op::reduce_scatter_v_in_place(buffer, blocks, op)).map(drop)
    }

    /// Sends a different block to each rank: block `s` of rank `r`'s `input` is copied to block `r`
    /// of rank `s`'s `output`.
    ///
    /// Both buffers must have the same length, which must be a multiple of [`size`](Self::size).
    ///
    /// ```
    /// # fn rank_main(comm: comm::Communicator) -> comm::Result<()> {
    /// // On each of 3 ranks:
    ///
    /// // The tens digit is the sender, and the units digit is the receiver.
    /// let rank = comm.rank() as i32;
    /// let mut output = [0; 3];
    /// comm.all_to_all(&[10 * rank, 10 * rank + 1, 10 * rank + 2], &mut output)?;
    /// assert_eq!(output, [rank, 10 + rank, 20 + rank]);
    /// # Ok(()) }
    /// # let ranks = comm::Communicator::threads(3).unwrap();
    /// # std::thread::scope(|s| for c in ranks { s.spawn(|| rank_main(c).unwrap()); });
    /// ```
    #[doc(alias("ncclAlltoAll", "MPI_Alltoall", "alltoall", "shmem_alltoall"))]
    pub fn all_to_all<T>(
        &self,
        input: &(impl Data<T> + ?Sized),
        output: &mut (impl DataMut<T> + ?Sized),
    ) -> Result<()> {
        self.run(op::all_to_all(input, output)).map(drop)
    }

    /// Does an [`all_to_all`](Self::all_to_all) in which the block received from each rank replaces
    /// the block sent to it.
    ///
    /// ```
    /// # fn rank_main(comm: comm::Communicator) -> comm::Result<()> {
    /// // On each of 3 ranks:
    /// let mut buffer = [comm.rank() as i32; 3];
    /// comm.all_to_all_in_place(&mut buffer)?;
    /// assert_eq!(buffer, [0, 1, 2]);
    /// # Ok(()) }
    /// # let ranks = comm::Communicator::threads(3).unwrap();
    /// # std::thread::scope(|s| for c in ranks { s.spawn(|| rank_main(c).unwrap()); });
    /// ```
    #[doc(alias = "MPI_Alltoall")]
    pub fn all_to_all_in_place<T>(&self, buffer: &mut (impl DataMut<T> + ?Sized)) -> Result<()> {
        self.run(op::all_to_all_in_place(buffer)).map(drop)
    }

    /// Does an [`all_to_all`](Self::all_to_all) of blocks that differ in length. `input_blocks` and
    /// `output_blocks` give the counts and the displacements in each buffer.
    ///
    /// Input block `s` of rank `r` must be as long as output block `r` of rank `s`.
    ///
    /// ```
    /// # use comm::Blocks;
    /// # fn rank_main(comm: comm::Communicator) -> comm::Result<()> {
    /// // On each of 3 ranks:
    ///
    /// // Rank r sends r + 1 elements to every rank.
    /// let count = comm.rank() + 1;
    /// let input = vec![comm.rank() as i32; 3 * count];
    /// let input_blocks = Blocks::packed(&[count; 3])?;
    /// let mut output = [-1; 6];
    /// comm.all_to_all_v(&input, &input_blocks, &mut output, &Blocks::packed(&[1, 2, 3])?)?;
    /// assert_eq!(output, [0, 1, 1, 2, 2, 2]);
    /// # Ok(()) }
    /// # let ranks = comm::Communicator::threads(3).unwrap();
    /// # std::thread::scope(|s| for c in ranks { s.spawn(|| rank_main(c).unwrap()); });
    /// ```
    #[doc(alias("MPI_Alltoallv", "alltoallv"))]
    pub fn all_to_all_v<T>(
        &self,
        input: &(impl Data<T> + ?Sized),
        input_blocks: &Blocks,
        output: &mut (impl DataMut<T> + ?Sized),
        output_blocks: &Blocks,
    ) -> Result<()> {
        self.run(op::all_to_all_v(input, input_blocks, output, output_blocks)).map(drop)
    }

    /// Does an [`all_to_all_v`](Self::all_to_all_v) with one buffer and one layout for both
    /// directions. Each pair of ranks therefore exchanges blocks of equal length.
    ///
    /// ```
    /// # use comm::Blocks;
    /// # fn rank_main(comm: comm::Communicator) -> comm::Result<()> {
    /// // On each of 3 ranks:
    ///
    /// // Ranks r and s exchange r + s elements.
    /// let rank = comm.rank();
    /// let blocks = Blocks::packed(&[rank, rank + 1, rank + 2])?;
    /// let mut buffer = vec![rank as i32; blocks.span()];
    /// comm.all_to_all_v_in_place(&mut buffer, &blocks)?;
    /// assert_eq!(buffer, [vec![0; rank], vec![1; rank + 1], vec![2; rank + 2]].concat());
    /// # Ok(()) }
    /// # let ranks = comm::Communicator::threads(3).unwrap();
    /// # std::thread::scope(|s| for c in ranks { s.spawn(|| rank_main(c).unwrap()); });
    /// ```
    #[doc(alias = "MPI_Alltoallv")]
    pub fn all_to_all_v_in_place<T>(
        &self,
        buffer: &mut (impl DataMut<T> + ?Sized),
        blocks: &Blocks,
    ) -> Result<()> {
        self.run(op::all_to_all_v_in_place(buffer, blocks)).map(drop)
    }

    /// Blocks until every rank has entered the barrier.
    ///
    /// ```
    /// # fn rank_main(comm: comm::Communicator) -> comm::Result<()> {
    /// // On each of 3 ranks:
    ///
    /// use std::sync::atomic::{AtomicUsize, Ordering};
    ///
    /// // The ranks of this example are threads, so they share this counter.
    /// static ARRIVED: AtomicUsize = AtomicUsize::new(0);
    /// ARRIVED.fetch_add(1, Ordering::SeqCst);
    /// comm.barrier()?;
    /// assert_eq!(ARRIVED.load(Ordering::SeqCst), 3);
    /// # Ok(()) }
    /// # let ranks = comm::Communicator::threads(3).unwrap();
    /// # std::thread::scope(|s| for c in ranks { s.spawn(|| rank_main(c).unwrap()); });
    /// ```
    #[doc(alias("MPI_Barrier", "shmem_barrier_all"))]
    pub fn barrier(&self) -> Result<()> {
        self.run(op::barrier()).map(drop)
    }
}
