//! The communicator: how it is created, how calls are issued through it, and its failure state.

use std::sync::Arc;
use std::time::Duration;
use std::{fmt, slice};

use iccl_backend::{Backend, DeviceBackend, Tentative};
use iccl_core::settings::MAX_TIMEOUT;
use iccl_core::{CallTimeout, Memory, Op, Result, check_timeout};
use iccl_os::process::wait_for_drain;

use crate::bools::BoolOutput;
use crate::buffer::Region;
use crate::call::{Arguments, Call, Options, Receipt};
use crate::element::{holds_numbers, lower};
use crate::memory::{MemoryResolver, StreamDependency};
use crate::stable_box::StableBox;
use crate::validate::{RankInfo, build_op};
use crate::{Config, Device, Failed, Group, Request, UniqueId};

/// One rank's handle on a set of ranks that communicate with each other.
///
/// Create one with [`Self::world`], [`Self::join`] or [`Self::threads`], and call the
/// [collectives](#collectives) and the [point-to-point operations](#point-to-point) on it.
///
/// A clone is another handle on the same rank, and several threads may make calls at the same time.
/// Collectives are then ordered by when they reach the communicator.
///
/// The rank leaves the communicator when its last handle is dropped. The drop waits only for calls
/// that are still enqueued on device streams and for the delivery of data that this rank has sent.
/// On other ranks, only calls that still need this rank fail. Data that has been sent is also
/// delivered if the process exits without dropping the communicator.
#[doc(alias("ncclComm_t", "MPI_Comm", "ProcessGroup", "team"))]
#[derive(Clone)]
pub struct Communicator {
    pub(crate) backend: Arc<dyn Backend>,
    pub(crate) rank_info: RankInfo,
    pub(crate) resolver: MemoryResolver,
    /// The options with which this communicator, or its first ancestor, was created.
    pub(crate) config: Arc<Config>,
    pub(crate) tentative: Arc<Tentative<Box<dyn Backend>>>,
}

impl Communicator {
    /// Creates a communicator of all the processes that the launcher, such as `mpirun`, `srun` or
    /// `torchrun`, has started. Without a launcher, this process is the only rank.
    ///
    /// Every rank must call this, and each call creates a new communicator. Use [`Config`] to set
    /// options.
    ///
    /// # Errors
    ///
    /// Fails if an `INFINICCL_*` variable is malformed, if the ranks' settings disagree, or if a
    /// rank does not join before the timeout. After a timeout, the call can be repeated.
    #[doc(alias("MPI_Init", "MPI_COMM_WORLD", "shmem_init", "init_process_group"))]
    pub fn world() -> Result<Self> {
        Config::new().world()
    }

    /// Creates a communicator of the `size` processes or threads that pass the same `id`, in which
    /// the caller is `rank`. This needs no launcher.
    ///
    /// # Errors
    ///
    /// Fails as [`Self::world`] does, and if `rank` or `size` is out of range.
    #[doc(alias = "ncclCommInitRank")]
    pub fn join(id: &UniqueId, rank: usize, size: usize) -> Result<Self> {
        Config::new().join(id, rank, size)
    }

    /// Creates all `size` ranks of a communicator in this process. Give each to a thread of its
    /// own.
    ///
    /// ```
    /// use comm::{Communicator, ReduceOp};
    ///
    /// let ranks = Communicator::threads(3)?;
    /// std::thread::scope(|scope| {
    ///     for comm in ranks {
    ///         scope.spawn(move || {
    ///             let mut sum = [comm.rank() as u32];
    ///             comm.all_reduce_in_place(&mut sum, ReduceOp::Sum).unwrap();
    ///             assert_eq!(sum, [3]);
    ///         });
    ///     }
    /// });
    /// # Ok::<(), comm::Error>(())
    /// ```
    #[doc(alias = "ncclCommInitAll")]
    pub fn threads(size: usize) -> Result<Vec<Self>> {
        Config::new().threads(size)
    }

    /// Returns this rank's number, from 0 to `size() - 1`.
    #[doc(alias("ncclCommUserRank", "MPI_Comm_rank", "shmem_my_pe"))]
    #[inline]
    pub fn rank(&self) -> usize {
        self.rank_info.rank
    }

    /// Returns the number of ranks.
    #[doc(alias("ncclCommCount", "MPI_Comm_size", "shmem_n_pes", "world_size"))]
    #[inline]
    pub fn size(&self) -> usize {
        self.rank_info.size
    }

    /// Returns a random number that is the same on all ranks of this communicator.
    #[doc(hidden)]
    pub fn id(&self) -> u64 {
        self.backend.service().id().into()
    }

    /// Returns the name of the backend that runs the calls, as it is written in
    /// `INFINICCL_BACKEND`.
    pub fn backend(&self) -> &str {
        self.backend.name()
    }

    /// Returns this rank's device, or [`Device::CPU`] if it has no accelerator.
    #[doc(alias = "ncclCommCuDevice")]
    #[inline]
    pub fn device(&self) -> Device {
        Device(self.resolver.device)
    }

    /// Returns a sentence that explains how calls on device memory move their data, and why that
    /// path was chosen. Returns `None` if no rank has a device.
    pub fn device_path(&self) -> Option<&str> {
        Some(self.backend.devices()?.device_path())
    }

    /// Runs `call`, which comes from a function in [`op`](crate::op).
    ///
    /// On host memory, this blocks until the call has finished. On device memory, it returns once
    /// the call is enqueued on its stream, unless its [`Receipt`] has an envelope.
    #[inline(always)]
    pub fn run<B>(&self, mut call: Call<B>) -> Result<Receipt> {
        // Read after a call that the compiler cannot see into, this would not be inlined, and the
        // checks of the buffers' types and memory would not be constants.
        let locate = call.locate;
        wait_for_drain();
        // SAFETY: `build_op` validated the operation, and `call` holds its buffers until this
        // returns. A device buffer is freed only in stream order, and the stream dependency orders
        // that after the call.
        let run = |op: &Op| unsafe { self.backend.run(slice::from_ref(op)) };
        let regions = locate(&mut call.buffers);
        // This is the fast path. `prepare` would move the operation right after writing it, and
        // that stalls the CPU for long enough to slow a small call.
        if call.options.is_empty() && holds_numbers(regions) && self.resolver.is_known_host(regions)
        {
            return run(&build_op(call.arguments, regions, self.rank_info)?).map(Receipt::new);
        }
        let (op, dependency) = self.prepare(call.arguments, call.options, regions)?;
        // SAFETY: `call` outlives the guard, and by the time that `run` returns or unwinds, the
        // backend has finished with any buffer in host memory.
        let _bools = unsafe { BoolOutput::of(regions.1) };
        let envelopes = run(&op);
        if let Some(dependency) = dependency {
            dependency.end();
            locate(&mut call.buffers);
        }
        envelopes.map(Receipt::new)
    }

    /// Blocks until all of this communicator's calls on device memory have completed on their
    /// streams.
    ///
    /// # Errors
    ///
    /// Returns the communicator's failure, if it has one. A call that fails fills its outputs with
    /// 0xFF bytes before its stream continues, which is NaN in every floating-point type. Integers
    /// have no NaN, so a program that synchronizes a stream by itself must check [`Self::status`]
    /// before it trusts an integer result.
    #[doc(alias = "cudaStreamSynchronize")]
    pub fn synchronize(&self) -> Result<()> {
        self.backend.devices().map_or_else(|| self.status(), DeviceBackend::synchronize)
    }

    /// Returns whether no group, request or clone refers to this rank, and none of its calls is in
    /// flight on a stream. This does not wait.
    #[doc(hidden)]
    pub fn is_idle(&self) -> bool {
        Arc::strong_count(&self.backend) == 1
            && self.backend.devices().is_none_or(DeviceBackend::is_idle)
    }

    /// Validates a call, and determines which memory its buffers are in.
    #[inline(always)]
    pub(crate) fn prepare(
        &self,
        arguments: Arguments,
        Options { timeout, scale }: Options,
        regions: (Region, Region),
    ) -> Result<(Op, Option<StreamDependency>)> {
        let (in_place, stream) = (arguments.in_place, arguments.stream);
        let mut op = build_op(arguments, regions, self.rank_info)?;
        if !holds_numbers(regions) {
            lower(&mut op, regions, self.rank(), scale.is_some())?;
        }
        if let Some(timeout) = timeout {
            op.timeout = Some(CallTimeout::new(timeout)?);
        }
        if scale.is_none() && self.resolver.is_known_host(regions) {
            return Ok((op, None));
        }
        let resolved = self.resolver.resolve(op, regions, self.rank(), in_place, stream, scale)?;
        if resolved.0.memory == Memory::Host
            && self.config.orders_host_memory
            && let Some((device, stream)) = self.resolver.device.zip(stream)
        {
            device.enter()?.synchronize_stream(stream)?;
        }
        Ok(resolved)
    }

    /// Starts `call` as a non-blocking operation, and returns without waiting for any peer.
    ///
    /// The call must own its buffers, which [`Request::wait`] gives back. Any number of calls may
    /// be in flight, and they may be waited for in any order.
    ///
    /// ```
    /// use comm::{Communicator, ReduceOp, op};
    ///
    /// let world = Communicator::world()?;
    /// let request = world.start(op::all_reduce_in_place(vec![1.0_f32; 1024], ReduceOp::Avg))?;
    /// // Compute something else here.
    /// let gradient = request.wait()?;
    /// assert_eq!(gradient[0], 1.0);
    /// # Ok::<(), comm::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// Fails if an argument is invalid or the communicator has failed. The error holds the buffers.
    #[doc(alias(
        "MPI_Isend",
        "MPI_Irecv",
        "MPI_Iallreduce",
        "MPI_Ibarrier",
        "MPI_Ibcast",
        "nonblocking",
        "async_op"
    ))]
    pub fn start<B: Send + 'static>(&self, call: Call<B>) -> Result<Request<B>, Failed<B>> {
        let (buffers, regions) = StableBox::new(call.buffers, call.locate);
        let (op, dependency) = match self.prepare(call.arguments, call.options, regions) {
            Ok(prepared) => prepared,
            Err(error) => return Err(Failed { error, buffers: buffers.into_inner() }),
        };
        // SAFETY: `prepare` validated the operation, whose addresses were taken from `buffers`.
        let mut request = unsafe { Request::start(&self.backend, slice::from_ref(&op), buffers) };
        if let Some(dependency) = dependency {
            dependency.end();
            match &mut request {
                Ok(request) => {
                    if let Some(buffers) = request.buffers() {
                        // SAFETY: a call has a stream dependency only if its operation points into
                        // device memory, so nothing points into the box.
                        unsafe { buffers.visit(call.locate) };
                    }
                }
                Err(failed) => _ = (call.locate)(&mut failed.buffers),
            }
        }
        request
    }

    /// Returns an empty [`Group`], to which calls that must run together can be added.
    #[doc(alias = "ncclGroupStart")]
    pub fn group<'a>(&self) -> Group<'a> {
        Group::new(self.clone())
    }

    pub(crate) fn new(
        backend: Box<dyn Backend>,
        resolver: MemoryResolver,
        config: Arc<Config>,
    ) -> Self {
        let service = backend.service();
        let rank_info = RankInfo { rank: service.rank(), size: service.topology().size() };
        Self { backend: backend.into(), rank_info, resolver, config, tentative: Arc::default() }
    }

    /// A communicator that comes from this one, and has its device.
    pub(crate) fn with_backend(&self, backend: Box<dyn Backend>) -> Self {
        Self::new(backend, self.resolver, Arc::clone(&self.config))
    }

    /// Returns the table of which algorithm runs each collective at each size, with a line for each
    /// collective, in the form that `INFINICCL_ALGORITHMS` accepts. The choice of algorithm never
    /// changes a result.
    pub fn algorithms(&self) -> String {
        self.backend.service().algorithms()
    }

    /// Returns the round-trip time and the bandwidth between nodes that the ranks agreed on at
    /// start-up, in the form that `INFINICCL_NETWORK_PATH` accepts, such as `20ms,1Gbit`. The sizes in
    /// [`Self::algorithms`] follow from them. Returns `None` if all ranks are on one node.
    pub fn network_path(&self) -> Option<String> {
        self.backend.service().network_path().map(|path| path.to_string())
    }

    /// Returns how long this rank's calls may wait without progress before they fail.
    /// [`Duration::MAX`] means that there is no timeout.
    pub fn timeout(&self) -> Duration {
        Some(self.backend.service().timeout())
            .filter(|&it| it < MAX_TIMEOUT)
            .unwrap_or(Duration::MAX)
    }

    /// Raises or lowers the [timeout](Self::timeout), or turns it off with [`Duration::MAX`].
    ///
    /// The change affects only this rank. It also applies to calls that are in flight, and to
    /// communicators that are later split or shrunk from this one. Use [`Call::timeout`] to give
    /// one call a timeout of its own. A call that needs a dead rank fails whatever the timeout.
    ///
    /// ```
    /// use std::time::Duration;
    ///
    /// let world = comm::Communicator::world()?;
    /// let usual = world.timeout();
    /// world.set_timeout(Duration::MAX)?;
    /// // Rank 0 prepares the data here, however long that takes.
    /// world.barrier()?;
    /// world.set_timeout(usual)?;
    /// # Ok::<(), comm::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// Fails if `timeout` is zero.
    pub fn set_timeout(&self, timeout: Duration) -> Result<()> {
        self.backend.health().set_timeout(check_timeout(timeout)?);
        Ok(())
    }

    /// Makes the communicator fail on every rank, without waiting for any of them.
    ///
    /// Calls that are blocked in other threads return. Their error is
    /// [`Aborted`](crate::ErrorKind::Aborted), unless the communicator had already failed.
    #[doc(alias("ncclCommAbort", "MPI_Abort", "MPIX_Comm_revoke"))]
    pub fn abort(&self) {
        self.backend.health().abort();
    }

    /// Returns the communicator's first failure, if it has failed. This does not wait for any peer.
    #[doc(alias = "ncclCommGetAsyncError")]
    pub fn status(&self) -> Result<()> {
        self.backend.health().status()
    }
}

impl fmt::Debug for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Communicator")
            .field("rank", &self.rank())
            .field("size", &self.size())
            .field("backend", &self.backend())
            .field("device", &self.device())
            .finish()
    }
}
