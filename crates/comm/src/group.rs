//! Groups of calls that run concurrently.

use std::time::Duration;
use std::{fmt, mem};

use iccl_core::{
    CallTimeout, DataType, ErrorDetail, Layout, MAX_CALLS, Memory, Op, Result, Stream,
};
use iccl_native::check_queue_memory;
use iccl_os::process::wait_for_drain;

use crate::buffer::Region;
use crate::call::{Call, Receipt};
use crate::element::Class;
use crate::memory::StreamDependency;
use crate::stable_box::StableBox;
use crate::{Communicator, RawBuffer, Request, op};

/// A batch of calls that are recorded first and then run concurrently, so that none of them has to
/// wait for an earlier one. This is how ranks send to each other and receive without a deadlock.
///
/// All ranks must still add their collectives in the same order. Dropping a group discards its
/// calls.
///
/// ```
/// use comm::{Communicator, op};
///
/// let world = Communicator::world()?;
/// let right = (world.rank() + 1) % world.size();
/// let left = (world.rank() + world.size() - 1) % world.size();
/// let (mine, mut theirs) = (vec![world.rank() as u64; 1 << 20], vec![0; 1 << 20]);
///
/// let mut group = world.group();
/// group.add(op::send(&mine, right, 0))?;
/// group.add(op::recv(&mut theirs, left, 0))?;
/// group.run()?;
/// assert_eq!(theirs[0], left as u64);
/// # Ok::<(), comm::Error>(())
/// ```
#[doc(alias("ncclGroupStart", "MPI_Sendrecv", "batch_isend_irecv"))]
#[must_use = "a group does nothing until it is run or started"]
pub struct Group<'a> {
    communicator: Communicator,
    ops: Vec<Op>,
    buffers: Vec<StableBox<dyn Send + 'a>>,
    dependencies: Vec<(StreamDependency, Relocate<'a>)>,
    timeout: Option<CallTimeout>,
}

/// Owns a call's device buffers. Calling it locates them again, which records their latest use.
type Relocate<'a> = Box<dyn FnMut() + Send + 'a>;

impl<'a> Group<'a> {
    pub(crate) fn new(communicator: Communicator) -> Self {
        Self {
            communicator,
            ops: Vec::with_capacity(8),
            buffers: Vec::new(),
            dependencies: Vec::new(),
            timeout: None,
        }
    }

    /// Validates `call` and adds it to the group. Nothing is sent yet.
    ///
    /// # Errors
    ///
    /// Fails if an argument is invalid, if the group already has 1,048,576 calls, or if the process
    /// lacks the memory to run more. The group is then unchanged.
    #[inline]
    pub fn add<B: Send + 'a>(&mut self, call: Call<B>) -> Result<()> {
        if self.ops.len() == MAX_CALLS {
            return Err(
                ErrorDetail::Usage(format!("a group can hold at most {MAX_CALLS} calls")).into()
            );
        }
        check_queue_memory(self.ops.len(), 1)?;
        let Call { mut buffers, locate, arguments, options } = call;
        let regions = locate(&mut buffers);
        let is_borrowed = !mem::needs_drop::<B>()
            && !regions.0.lies_in(&buffers)
            && !regions.1.lies_in(&buffers)
            && !matches!(regions.1.class, Class::Bool | Class::BoolVec)
            && regions.0.hint.stream().or(regions.1.hint.stream()).is_none();
        // References need not be stored, because `'a` keeps their buffers borrowed. An output of
        // `bool`s needs the box that makes it valid afterwards.
        if is_borrowed {
            self.ops.push(self.communicator.prepare(arguments, options, regions)?.0);
            return Ok(());
        }
        let (mut buffers, regions) = StableBox::new(buffers, locate);
        let (op, dependency) = self.communicator.prepare(arguments, options, regions)?;
        match dependency {
            Some(dependency) => {
                // SAFETY: a call has a stream dependency only if its operation points into device
                // memory, so nothing points into the box.
                let relocate = move || _ = unsafe { buffers.visit(locate) };
                self.dependencies.push((dependency, Box::new(relocate)));
            }
            None => self.buffers.push(buffers.erase()),
        }
        self.ops.push(op);
        Ok(())
    }

    /// Adds the send of one message of bytes, which is the concatenation of `segments`. It is for
    /// bindings that would otherwise have to copy them.
    ///
    /// # Safety
    ///
    /// Each segment is in host memory, and is as an input must be for [`RawBuffer::new`].
    #[doc(hidden)]
    pub unsafe fn add_segments(
        &mut self,
        segments: &[*const [u8]],
        peer: usize,
        tag: u32,
        layout: Layout,
    ) -> Result<()> {
        let first = segments.first().copied().unwrap_or(&[]);
        // SAFETY: the caller keeps the segment readable in host memory, and a send only reads it.
        let first = unsafe {
            RawBuffer::new(first.cast_mut().cast(), first.len(), DataType::U8)
                .in_memory(Memory::Host)
        };
        self.add(op::send(first, peer, tag).layout(layout))?;
        if let Some(send) = self.ops.last_mut().filter(|_| segments.len() > 1) {
            send.set_segments(segments);
        }
        Ok(())
    }

    /// Sets [`Call::timeout`] for all of the group's calls that have none of their own.
    ///
    /// The sends and receives of a group share one deadline, with the longest of their timeouts.
    /// The same is true of its calls on device memory.
    ///
    /// # Errors
    ///
    /// Fails if `timeout` is zero.
    pub fn set_timeout(&mut self, timeout: Duration) -> Result<()> {
        self.share_timeout(CallTimeout::new(timeout)?);
        Ok(())
    }

    /// Does what [`Self::set_timeout`] does, for bindings that change the timeout while the calls
    /// are in flight.
    #[doc(hidden)]
    pub fn share_timeout(&mut self, timeout: CallTimeout) {
        self.timeout = Some(timeout);
    }

    /// Returns whether all of the calls are on device memory, and so are only enqueued.
    #[doc(hidden)]
    pub fn is_on_device(&self) -> bool {
        self.ops.iter().all(|op| op.memory == Memory::Device)
    }

    /// Returns the streams of the calls, each of them once.
    #[doc(hidden)]
    pub fn streams(&self) -> Vec<Stream> {
        let mut streams = Vec::new();
        for op in &self.ops {
            if !streams.contains(&op.stream) {
                streams.push(op.stream);
            }
        }
        streams
    }

    #[inline]
    fn apply_timeout(&mut self) {
        let Some(timeout) = &self.timeout else { return };
        for op in &mut self.ops {
            op.timeout.get_or_insert_with(|| timeout.clone());
        }
    }

    /// Runs the recorded calls. This blocks until the calls on host memory have finished and those
    /// on device memory are enqueued on their streams.
    #[doc(alias = "ncclGroupEnd")]
    pub fn run(mut self) -> Result<Receipt> {
        wait_for_drain();
        self.apply_timeout();
        // SAFETY: `add` validated each operation, and `self` or `'a` keeps its buffers alive and
        // unaliased until this returns. A device buffer is freed only in stream order, and its
        // stream dependency orders that after the call.
        let run = |()| unsafe { self.communicator.backend.run(&self.ops) };
        let envelopes = check_queue_memory(0, self.ops.len()).and_then(run);
        end_dependencies(&mut self.dependencies);
        envelopes.map(Receipt::new)
    }
}

#[inline]
fn end_dependencies(dependencies: &mut [(StreamDependency, Relocate<'_>)]) {
    for (dependency, relocate) in dependencies {
        dependency.end();
        relocate();
    }
}

impl Group<'static> {
    /// Like [`Self::start`], for bindings whose sends and receives must hold up no stream. Those on
    /// device memory start after the work that is already on their streams, and their buffers are
    /// in use until the request is complete.
    ///
    /// # Errors
    ///
    /// Fails if the group has a collective, or a buffer that a stream frees.
    #[doc(hidden)]
    pub fn start_unordered(mut self) -> Result<Request<GroupBuffers>> {
        if !self.dependencies.is_empty() || self.ops.iter().any(|op| op.kind.is_collective()) {
            let rule = "only sends and receives of buffers without a stream can be unordered";
            return Err(ErrorDetail::Usage(rule.into()).into());
        }
        self.ops.iter_mut().for_each(|op| op.is_unordered = true);
        self.start()
    }

    /// Starts the recorded calls without blocking. Their buffers are not given back, so this is
    /// meant for [`RawBuffer`](crate::RawBuffer)s, and for inputs that are shared or no longer
    /// needed.
    pub fn start(mut self) -> Result<Request<GroupBuffers>> {
        self.apply_timeout();
        let buffers = GroupBuffers { _buffers: self.buffers, dependencies: self.dependencies };
        let (buffers, _) = StableBox::new(buffers, |_| (Region::NONE, Region::NONE));
        // SAFETY: `add` validated each operation. Its buffers are `'static` references, or are in
        // stable boxes that `buffers` now owns.
        let request = unsafe { Request::start(&self.communicator.backend, &self.ops, buffers) };
        let mut request = request.map_err(|mut failed| {
            end_dependencies(&mut failed.buffers.dependencies);
            failed.error
        })?;
        if let Some(buffers) = request.buffers() {
            // SAFETY: each call's buffers are in a box of their own, so no operation points into
            // the `GroupBuffers`.
            unsafe { buffers.visit(|it| end_dependencies(&mut it.dependencies)) };
        }
        Ok(request)
    }
}

/// Keeps the buffers of a started [`Group`] alive.
pub struct GroupBuffers {
    _buffers: Vec<StableBox<dyn Send>>,
    dependencies: Vec<(StreamDependency, Relocate<'static>)>,
}

impl fmt::Debug for GroupBuffers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GroupBuffers").finish_non_exhaustive()
    }
}

impl fmt::Debug for Group<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.ops.iter().map(|op| op.kind)).finish()
    }
}
