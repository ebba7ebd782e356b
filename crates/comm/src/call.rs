//! A call as a value that can be run, started or added to a group.

use std::sync::OnceLock;
use std::time::Duration;
use std::{fmt, slice};

use iccl_core::{Accepts, Blocks, Envelope, Envelopes, Fit, Layout, OpKind, ReduceOp, Stream};

use crate::Scale;
use crate::buffer::{Data, DataMut, Region};

/// An operation and its buffers `B`, which has not yet been validated or started. The functions in
/// [`op`](crate::op) create calls.
///
/// Pass it to [`Communicator::run`](crate::Communicator::run),
/// [`Communicator::start`](crate::Communicator::start) or [`Group::add`](crate::Group::add).
#[doc(alias("operation", "descriptor"))]
#[must_use = "a call does nothing until it is run, started or added to a group"]
pub struct Call<B> {
    pub(crate) buffers: B,
    /// Returns the input and the output. The addresses stay valid only while `buffers` is not
    /// moved.
    pub(crate) locate: fn(&mut B) -> (Region, Region),
    pub(crate) arguments: Arguments,
    pub(crate) options: Options,
}

/// What few calls have. It is kept apart from the arguments, so that the others pay nothing for it.
#[derive(Clone, Copy, Default)]
pub(crate) struct Options {
    pub timeout: Option<Duration>,
    pub scale: Option<Scale>,
}

impl Options {
    #[inline(always)]
    pub(crate) fn is_empty(&self) -> bool {
        self.timeout.is_none() && self.scale.is_none()
    }
}

/// The arguments of a call other than its buffers.
#[derive(Debug)]
pub(crate) struct Arguments {
    pub kind: OpKind,
    pub in_place: bool,
    pub is_internal: bool,
    pub layout: Layout,
    pub reduce: Option<ReduceOp>,
    pub peer: Option<usize>,
    pub tag: u32,
    pub accepts: Accepts,
    pub input_blocks: Option<Blocks>,
    pub output_blocks: Option<Blocks>,
    pub stream: Option<Stream>,
}

impl<B> Call<B> {
    /// Sets the stream on which the call is enqueued if its buffers are in device memory. Without
    /// this, a call uses the stream of its cudarc slices, or else the default stream.
    #[doc(alias("stream", "cudaStream_t"))]
    #[inline]
    pub fn on(mut self, stream: Stream) -> Self {
        self.arguments.stream = Some(stream);
        self
    }

    /// Gives the call a timeout of its own, in place of the
    /// [communicator's](crate::Communicator::timeout). It may be longer or shorter, and
    /// [`Duration::MAX`] turns it off. If it expires, the communicator fails.
    ///
    /// Each rank times its own wait, so set a longer timeout on every rank that may have to wait.
    ///
    /// ```
    /// use std::time::Duration;
    ///
    /// let world = comm::Communicator::world()?;
    /// // Rank 0 writes a checkpoint here.
    /// world.run(comm::op::barrier().timeout(Duration::from_secs(7200)))?;
    /// # Ok::<(), comm::Error>(())
    /// ```
    #[inline]
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.options.timeout = Some(timeout);
        self
    }

    /// Makes a reduction with [`ReduceOp::Sum`] a *scaled sum*: each rank's elements are multiplied
    /// by that rank's `scale` before they are added. The input itself is not changed.
    ///
    /// The ranks' scales may differ, but all ranks must have one. Floats that are narrower than
    /// `f32` are multiplied and added as `f32`, and rounded once. With `f32` and `f64` each product
    /// is rounded before it is added, and integers wrap.
    ///
    /// ```
    /// use comm::{Communicator, ReduceOp, Scale, op};
    ///
    /// let world = Communicator::world()?;
    /// let share_of_batch = Scale::new(1.0 / world.size() as f32);
    /// let mut gradient = vec![3.0_f32; 1024];
    /// world.run(op::all_reduce_in_place(&mut gradient, ReduceOp::Sum).scaled(share_of_batch))?;
    /// assert!((gradient[0] - 3.0).abs() < 1e-3);
    /// # Ok::<(), comm::Error>(())
    /// ```
    ///
    /// The call is rejected if it is not a sum, or if the scale's type or memory does not suit its
    /// buffers.
    #[doc(alias("PreMulSum", "ncclRedOpCreatePreMulSum", "weighted"))]
    #[inline]
    pub fn scaled(mut self, scale: Scale) -> Self {
        self.options.scale = Some(scale);
        self
    }

    /// Sets what the ranks must agree on about the elements, for bindings whose arrays describe
    /// themselves.
    #[doc(hidden)]
    #[inline]
    pub fn layout(mut self, layout: Layout) -> Self {
        self.arguments.layout = layout;
        self
    }

    #[inline]
    pub(crate) fn new(kind: OpKind, buffers: B, locate: fn(&mut B) -> (Region, Region)) -> Self {
        let arguments = Arguments {
            kind,
            in_place: false,
            is_internal: false,
            layout: Layout::default(),
            reduce: None,
            peer: None,
            tag: 0,
            accepts: Accepts::STRICT,
            input_blocks: None,
            output_blocks: None,
            stream: None,
        };
        Self { buffers, locate, arguments, options: Options::default() }
    }

    #[inline]
    pub(crate) fn in_place<T>(kind: OpKind, buffer: B) -> Self
    where
        B: DataMut<T>,
    {
        let mut call = Self::new(kind, buffer, |buffer| [buffer.region_mut(); 2].into());
        call.arguments.in_place = true;
        call
    }

    /// Marks an exchange of the library's own, which is not counted as a completed collective.
    #[doc(hidden)]
    pub fn internal(mut self) -> Self {
        self.arguments.is_internal = true;
        self
    }

    #[inline]
    pub(crate) fn reducing(mut self, op: ReduceOp) -> Self {
        self.arguments.reduce = Some(op);
        self
    }

    #[inline]
    pub(crate) fn peer(mut self, rank: usize) -> Self {
        self.arguments.peer = Some(rank);
        self
    }

    #[inline]
    pub(crate) fn tag(mut self, tag: u32) -> Self {
        self.arguments.tag = tag;
        self
    }

    /// Makes a receive match `peer` and `tag`, where `None` stands for any, and accept what `fit` says.
    #[inline]
    pub(crate) fn matching(mut self, peer: Option<usize>, tag: Option<u32>, fit: Fit) -> Self {
        self.arguments.peer = peer;
        self.arguments.accepts = Accepts { any_tag: tag.is_none(), fit };
        self.tag(tag.unwrap_or(0))
    }

    #[inline]
    pub(crate) fn input_blocks(mut self, blocks: &Blocks) -> Self {
        self.arguments.input_blocks = Some(blocks.clone());
        self
    }

    #[inline]
    pub(crate) fn output_blocks(mut self, blocks: &Blocks) -> Self {
        self.arguments.output_blocks = Some(blocks.clone());
        self
    }
}

impl<I, O> Call<(I, O)> {
    #[inline]
    pub(crate) fn between<T>(kind: OpKind, input: I, output: O) -> Self
    where
        I: Data<T>,
        O: DataMut<T>,
    {
        Self::new(kind, (input, output), |(input, output)| (input.region(), output.region_mut()))
    }
}

impl<B> fmt::Debug for Call<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Call").field(&self.arguments).finish()
    }
}

/// Information about a finished call or group, like MPI's status.
#[doc(alias("Status", "MPI_Status"))]
#[derive(Clone, Debug)]
pub struct Receipt {
    envelopes: Envelopes,
    /// Filled on demand, if there are several.
    senders: OnceLock<Box<[usize]>>,
}

impl Receipt {
    #[inline(always)]
    pub(crate) fn new(envelopes: Envelopes) -> Self {
        Self { envelopes, senders: OnceLock::new() }
    }

    /// Returns the envelope of the message of each [`recv_any`](crate::op::recv_any),
    /// [`recv_up_to`](crate::op::recv_up_to), [`recv_vec`](crate::op::recv_vec) and
    /// [`probe`](crate::op::probe), in the order of those calls.
    #[doc(alias("MPI_TAG", "MPI_Get_count"))]
    #[inline]
    pub fn envelopes(&self) -> &[Envelope] {
        &self.envelopes
    }

    /// Returns the sender of each of the [envelopes](Self::envelopes).
    #[doc(alias = "MPI_SOURCE")]
    #[inline]
    pub fn senders(&self) -> &[usize] {
        match &self.envelopes[..] {
            [] => &[],
            [only] => slice::from_ref(&only.sender),
            all => self.senders.get_or_init(|| all.iter().map(|it| it.sender).collect::<Box<_>>()),
        }
    }
}
