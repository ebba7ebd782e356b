//! One operation with its arrays, and its conversion to a [`comm::Call`].

use std::ptr;

use comm::{Blocks, DataType, Device, Memory, RawBuffer, ReduceOp, Scale, Stream, op};
use iccl_core::{Accepts, Fit, Layout, OpKind};
use pyo3::prelude::*;

use crate::array::Array;
use crate::error::{raise_as, reject, unsigned, unsigned_list};
use crate::inbox::Inbox;
use crate::scale::scale_for;
use crate::view::View;

/// The values of the argument `op`. The package turns `maxloc` and `minloc` into `max` and `min`.
pub(crate) const OPERATORS: &[(&str, ReduceOp)] = &[
    ("sum", ReduceOp::Sum),
    ("prod", ReduceOp::Prod),
    ("max", ReduceOp::Max),
    ("min", ReduceOp::Min),
    ("avg", ReduceOp::Avg),
    ("and", ReduceOp::And),
    ("or", ReduceOp::Or),
    ("xor", ReduceOp::Xor),
];

/// An operation, which keeps its arrays alive. For an in-place call, both are the same array.
#[pyclass(frozen, module = "infiniccl._native")]
pub(crate) struct Call {
    arguments: Arguments,
    /// The input and the output.
    arrays: [Option<Py<Array>>; 2],
    /// What takes the place of the output in a receive that allocates it.
    inbox: Option<Py<Inbox>>,
    /// The object that the scale came from, which may own its memory.
    _scale: Option<Py<PyAny>>,
}

/// An operation without its arrays.
pub(crate) struct Arguments {
    pub kind: OpKind,
    pub reduce: ReduceOp,
    pub peer: Option<usize>,
    pub tag: u32,
    accepts: Accepts,
    blocks: [Option<Blocks>; 2],
    scale: Option<Scale>,
    layout: Layout,
}

#[pymethods]
impl Call {
    /// `fortran_shape` says that the arrays are row-major copies of arrays in Fortran order, and
    /// gives the shape of a block. In a receive or a probe, a `peer` or a `tag` of `None` means any.
    #[new]
    #[pyo3(signature = (
        kind, input=None, output=None, op=None, peer=None, tag=None, input_counts=None, output_counts=None,
        scale=None, fortran_shape=None, inbox=None
    ))]
    #[allow(clippy::too_many_arguments, reason = "Python passes them by keyword")]
    pub(crate) fn new(
        kind: &str,
        input: Option<Py<Array>>,
        output: Option<Py<Array>>,
        op: Option<&Bound<'_, PyAny>>,
        peer: Option<&Bound<'_, PyAny>>,
        tag: Option<&Bound<'_, PyAny>>,
        input_counts: Option<&Bound<'_, PyAny>>,
        output_counts: Option<&Bound<'_, PyAny>>,
        scale: Option<&Bound<'_, PyAny>>,
        fortran_shape: Option<Vec<i64>>,
        inbox: Option<Py<Inbox>>,
    ) -> PyResult<Self> {
        let (kind, fit) = match kind {
            "probe" => (OpKind::Recv, Fit::Probe),
            "recv_up_to" => (OpKind::Recv, Fit::UpTo),
            "recv" if inbox.is_some() => (OpKind::Recv, Fit::AnyType),
            name => (kind_named(name)?, Fit::Exact),
        };
        let (read, written) = (input.as_ref().map(Py::get), output.as_ref().map(Py::get));
        written.map_or(Ok(()), Array::check_writable)?;
        // Only these calls move an array as a whole, and so can leave it in its own order.
        if !matches!(kind, OpKind::Broadcast | OpKind::Send | OpKind::Recv) {
            read.into_iter().chain(written).try_for_each(Array::check_row_major)?;
        }
        read.zip(written).map_or(Ok(()), |(read, written)| written.check_matches(read))?;
        let parts = read.or(written).map_or(1, |array| array.element.parts);
        let names = counts_names(kind);
        let blocks = |name, counts: Option<_>| counts.map(|it| blocks(name, it, parts)).transpose();
        let peer_name = if kind.is_rooted() { "root" } else { "peer" };
        if peer.is_none() && (kind.is_rooted() || kind == OpKind::Send) {
            return Err(reject(peer_name, "is None, but must be a rank"));
        }
        if tag.is_none() && kind == OpKind::Send {
            return Err(reject("tag", "is None, but only a receive can have any tag"));
        }
        // SAFETY: the call keeps `given`, as it keeps its arrays.
        let scale_of = |(input, given)| unsafe { scale_for(input, given) };
        let mut arguments = Arguments {
            kind,
            scale: read.zip(scale).map(scale_of).transpose()?,
            blocks: [blocks(names[0], input_counts)?, blocks(names[1], output_counts)?],
            reduce: read
                .filter(|_| kind.is_reduction())
                .map_or(Ok(ReduceOp::Sum), |it| reduction(kind, op, it))?,
            peer: peer.map(|peer| unsigned(peer_name, peer)).transpose()?,
            tag: tag.map_or(Ok(0), |tag| unsigned("tag", tag))?,
            accepts: Accepts { any_tag: tag.is_none() && kind == OpKind::Recv, fit },
            layout: read
                .or(written)
                .map_or_else(Layout::default, |it| it.layout(fortran_shape.as_deref())),
        };
        if let Some(input) = read.filter(|_| kind == OpKind::Send) {
            arguments.add_hint(input);
        }
        let _scale = scale.map(|it| it.clone().unbind());
        Ok(Self { arguments, arrays: [input, output], inbox, _scale })
    }

    /// Whether the call is entirely ordered on a stream, so that the host need not wait for it.
    #[getter]
    fn is_streamed(&self) -> bool {
        let Arguments { kind, peer, accepts, .. } = self.arguments;
        let returns_envelope = kind == OpKind::Recv && (peer.is_none() || !accepts.is_strict());
        let on_device = self.arrays.iter().flatten().all(|array| array.get().device.is_some());
        on_device && !returns_envelope && kind != OpKind::Barrier
    }
}

pub(crate) fn kind_named(name: &str) -> PyResult<OpKind> {
    let found = OpKind::ALL.iter().find(|it| it.name() == name);
    found.copied().ok_or_else(|| reject("kind", "is not an operation"))
}

fn counts_names(kind: OpKind) -> [&'static str; 2] {
    if kind == OpKind::AllToAll { ["input_counts", "output_counts"] } else { ["counts"; 2] }
}

fn blocks(name: &'static str, counts: &Bound<'_, PyAny>, parts: usize) -> PyResult<Blocks> {
    let counts =
        Vec::from_iter(unsigned_list(name, counts)?.iter().map(|it| it.saturating_mul(parts)));
    Blocks::packed(&counts).map_err(|error| raise_as(&error, |_| Some(name)))
}

fn reduction(kind: OpKind, name: Option<&Bound<'_, PyAny>>, array: &Array) -> PyResult<ReduceOp> {
    let text = name.and_then(|name| name.extract::<pyo3::pybacked::PyBackedStr>().ok());
    let Some(&(text, op)) = OPERATORS.iter().find(|it| Some(it.0) == text.as_deref()) else {
        let given = name.map_or("None".into(), |name| format!("{name:?}"));
        let choices = Vec::from_iter(OPERATORS.iter().map(|it| format!("'{}'", it.0))).join(", ");
        return Err(reject(
            "op",
            format!("is {given}, but must be one of {choices}, 'maxloc', 'minloc'"),
        ));
    };
    array.element.reduction(kind, op).ok_or_else(|| {
        reject(&array.name, format!("holds {}, which has no reduction '{text}'", array.type_name()))
    })
}

/// Accepts a [`comm::Call`] with any type of buffers, and either runs it or adds it to a group.
pub(crate) trait Sink {
    type Outcome;

    fn take<B: Send + 'static>(self, call: comm::Call<B>) -> comm::Result<Self::Outcome>;
}

impl Sink for &comm::Communicator {
    type Outcome = comm::Receipt;

    fn take<B: Send + 'static>(self, call: comm::Call<B>) -> comm::Result<comm::Receipt> {
        self.run(call)
    }
}

impl Sink for &mut comm::Group<'static> {
    type Outcome = ();

    fn take<B: Send + 'static>(self, call: comm::Call<B>) -> comm::Result<()> {
        self.add(call)
    }
}

impl Call {
    pub(crate) fn allocates_output(&self) -> bool {
        self.inbox.is_some()
    }

    /// Returns the input and the output for a rank on `device`.
    ///
    /// # Safety
    ///
    /// The buffers may only be passed to [`Self::submit`], and `self` must outlive the call that it
    /// starts.
    pub(crate) unsafe fn buffers(&self, device: Device) -> PyResult<[RawBuffer; 2]> {
        let arrays = self.arrays.each_ref().map(|array| array.as_ref().map(Py::get));
        arrays.iter().flatten().try_for_each(|array| array.check_device(device))?;
        // SAFETY: the caller keeps `self`, and so the arrays, alive during the call. `new` checked
        // that the output is writable, and their devices were checked above.
        Ok(unsafe { buffers_of(arrays.map(|array| array.map(|it| &**it))) })
    }

    pub(crate) fn submit<S: Sink>(
        &self,
        buffers: [RawBuffer; 2],
        stream: Stream,
        sink: S,
    ) -> comm::Result<S::Outcome> {
        let Some(inbox) = &self.inbox else { return self.arguments.submit(buffers, stream, sink) };
        let (output, tag) = (inbox.get().output(), self.arguments.wanted_tag());
        sink.take(op::recv_any_type(output, self.arguments.peer, tag))
    }

    /// Returns the exception for an error of this call, with Python's argument names.
    pub(crate) fn raise(&self, error: &comm::Error) -> PyErr {
        let array = |side: usize| self.arrays[side].as_ref().map(|array| &*array.get().name);
        let counts = counts_names(self.arguments.kind);
        raise_as(error, |argument| match argument {
            "input" => array(0),
            "output" => array(1),
            "blocks" | "input_blocks" => Some(counts[0]),
            "output_blocks" => Some(counts[1]),
            _ => None,
        })
    }
}

/// Returns an input and an output as buffers. An absent one is empty.
///
/// # Safety
///
/// As for [`View::raw`]. The output is writable, and the buffers go only to [`Arguments::submit`].
#[inline]
pub(crate) unsafe fn buffers_of([input, output]: [Option<&View>; 2]) -> [RawBuffer; 2] {
    let dtype = input.or(output).map_or(DataType::U8, |view| view.element.dtype);
    // SAFETY: the caller keeps the elements alive, and only the output is written. An absent buffer
    // is empty.
    let buffer = |view: Option<&View>| unsafe {
        let absent = RawBuffer::new(ptr::null_mut(), 0, dtype).in_memory(Memory::Host);
        view.map_or(absent, |view| view.raw())
    };
    [buffer(input), buffer(output)]
}

impl Arguments {
    /// The defaults, for an operation on plain arrays.
    #[inline]
    pub(crate) fn new(kind: OpKind) -> Self {
        let (reduce, layout) = (ReduceOp::Sum, Layout::default());
        let (accepts, blocks) = (Accepts::STRICT, [None, None]);
        Self { kind, reduce, peer: None, tag: 0, accepts, blocks, scale: None, layout }
    }

    /// Lets a send tell the type of its `input` to a receive that has no output.
    #[inline]
    pub(crate) fn add_hint(&mut self, input: &View) {
        if input.device.is_none() && self.layout == Layout::default() {
            self.layout = input.element.hint();
        }
    }

    /// The tag of a receive, or `None` for any.
    #[inline]
    fn wanted_tag(&self) -> Option<u32> {
        (!self.accepts.any_tag).then_some(self.tag)
    }

    pub(crate) fn submit<S: Sink>(
        &self,
        [input, output]: [RawBuffer; 2],
        stream: Stream,
        sink: S,
    ) -> comm::Result<S::Outcome> {
        use OpKind::*;
        let (reduce, peer, tag) = (self.reduce, self.peer.unwrap_or_default(), self.tag);
        let call = match (self.kind, &self.blocks) {
            (Barrier, _) => return sink.take(op::barrier()),
            (Send, _) => return sink.take(self.finish(op::send(input, peer, tag), stream)),
            (Recv, _) => {
                let (peer, tag) = (self.peer, self.wanted_tag());
                let call = match self.accepts.fit {
                    Fit::Probe => return sink.take(op::probe(peer, tag)),
                    Fit::UpTo => op::recv_up_to(output, peer, tag),
                    _ => op::recv_exactly(output, peer, tag),
                };
                return sink.take(self.finish(call, stream));
            }
            (AllReduce, _) => op::all_reduce(input, output, reduce),
            (Reduce, _) => op::reduce(input, output, reduce, peer),
            (Scan, _) => op::scan(input, output, reduce),
            (ExclusiveScan, _) => op::exclusive_scan(input, output, reduce),
            (Broadcast, _) => op::broadcast(input, output, peer),
            (AllGather, [_, None]) => op::all_gather(input, output),
            (AllGather, [_, Some(blocks)]) => op::all_gather_v(input, output, blocks),
            (Gather, [_, None]) => op::gather(input, output, peer),
            (Gather, [_, Some(blocks)]) => op::gather_v(input, output, blocks, peer),
            (Scatter, [None, _]) => op::scatter(input, output, peer),
            (Scatter, [Some(blocks), _]) => op::scatter_v(input, blocks, output, peer),
            (ReduceScatter, [None, _]) => op::reduce_scatter(input, output, reduce),
            (ReduceScatter, [Some(blocks), _]) => {
                op::reduce_scatter_v(input, blocks, output, reduce)
            }
            (AllToAll, [None, None]) => op::all_to_all(input, output),
            (AllToAll, blocks) => {
                let [sent, received] = blocks.clone().map(Option::unwrap_or_default);
                op::all_to_all_v(input, &sent, output, &received)
            }
        };
        sink.take(self.finish(call, stream))
    }

    #[inline]
    fn finish<B>(&self, call: comm::Call<B>, stream: Stream) -> comm::Call<B> {
        let call = call.on(stream).layout(self.layout);
        match self.scale {
            Some(scale) => call.scaled(scale),
            None => call,
        }
    }
}

/// # Safety
///
/// As for [`Stream::from_raw`]. The Python side passes only what a stream object has given it.
pub(crate) unsafe fn stream_of(handle: usize) -> Stream {
    // SAFETY: the caller passes 0, or the handle of a live stream on the rank's device.
    unsafe { Stream::from_raw(ptr::with_exposed_provenance_mut(handle)) }
}
