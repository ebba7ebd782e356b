//! One operation with its arrays, and its conversion to a [`comm::Call`].

use std::ptr;

use comm::{Blocks, DataType, Device, Memory, RawBuffer, ReduceOp, Scale, Stream, op};
use iccl_core::OpKind;
use pyo3::prelude::*;

use crate::array::Array;
use crate::error::{raise_as, reject, unsigned, unsigned_list};
use crate::scale::scale_for;

/// An operation, which keeps its arrays alive. For an in-place call, both are the same array.
#[pyclass(frozen, module = "infiniccl._native")]
pub(crate) struct Call {
    kind: OpKind,
    /// The input and the output.
    arrays: [Option<Py<Array>>; 2],
    blocks: [Option<Blocks>; 2],
    reduce: ReduceOp,
    /// The scale of a sum, and the object that it came from, which may own its memory.
    scale: Option<(Scale, Py<PyAny>)>,
    peer: Option<usize>,
    tag: u32,
}

#[pymethods]
impl Call {
    #[new]
    #[pyo3(signature = (
        kind, input=None, output=None, op=None, peer=None, tag=None, input_counts=None, output_counts=None,
        scale=None
    ))]
    #[allow(clippy::too_many_arguments, reason = "Python passes them by keyword")]
    fn new(
        kind: &str,
        input: Option<Py<Array>>,
        output: Option<Py<Array>>,
        op: Option<&Bound<'_, PyAny>>,
        peer: Option<&Bound<'_, PyAny>>,
        tag: Option<&Bound<'_, PyAny>>,
        input_counts: Option<&Bound<'_, PyAny>>,
        output_counts: Option<&Bound<'_, PyAny>>,
        scale: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Self> {
        let found = OpKind::ALL.iter().find(|it| it.name() == kind);
        let kind = *found.ok_or_else(|| reject("kind", "is not an operation"))?;
        let (read, written) = (input.as_ref().map(Py::get), output.as_ref().map(Py::get));
        written.map_or(Ok(()), Array::check_writable)?;
        if let Some((read, written)) = read.zip(written).filter(|(a, b)| a.element != b.element) {
            let (name, ours, theirs) = (&*read.name, written.element, read.element);
            return Err(reject(
                &written.name,
                format!("holds {ours}, but `{name}` holds {theirs}"),
            ));
        }
        let parts = read.or(written).map_or(1, |array| array.element.parts);
        let names = counts_names(kind);
        let blocks = |name, counts: Option<_>| counts.map(|it| blocks(name, it, parts)).transpose();
        let peer_name = if kind.is_rooted() { "root" } else { "peer" };
        if peer.is_none() && (kind.is_rooted() || kind == OpKind::Send) {
            return Err(reject(peer_name, "is None, but must be a rank"));
        }
        let scale = read.zip(scale).map(|(input, given)| {
            // SAFETY: the call keeps `given`, as it keeps its arrays.
            unsafe { scale_for(input, given) }.map(|scale| (scale, given.clone().unbind()))
        });
        Ok(Self {
            kind,
            scale: scale.transpose()?,
            blocks: [blocks(names[0], input_counts)?, blocks(names[1], output_counts)?],
            reduce: read
                .filter(|_| kind.is_reduction())
                .map_or(Ok(ReduceOp::Sum), |it| reduction(op, it))?,
            peer: peer.map(|peer| unsigned(peer_name, peer)).transpose()?,
            tag: tag.map_or(Ok(0), |tag| unsigned("tag", tag))?,
            arrays: [input, output],
        })
    }

    /// Whether the call is entirely ordered on a stream, so that the host need not wait for it.
    #[getter]
    fn is_streamed(&self) -> bool {
        let returns_sender = self.kind == OpKind::Recv && self.peer.is_none();
        let on_device = self.arrays.iter().flatten().all(|array| array.get().device.is_some());
        on_device && !returns_sender && self.kind != OpKind::Barrier
    }
}

fn counts_names(kind: OpKind) -> [&'static str; 2] {
    if kind == OpKind::AllToAll { ["input_counts", "output_counts"] } else { ["counts"; 2] }
}

fn blocks(name: &'static str, counts: &Bound<'_, PyAny>, parts: usize) -> PyResult<Blocks> {
    let counts =
        Vec::from_iter(unsigned_list(name, counts)?.iter().map(|it| it.saturating_mul(parts)));
    Blocks::packed(&counts).map_err(|error| raise_as(&error, |_| Some(name)))
}

fn reduction(name: Option<&Bound<'_, PyAny>>, array: &Array) -> PyResult<ReduceOp> {
    let text = name.and_then(|name| name.extract::<pyo3::pybacked::PyBackedStr>().ok());
    let op = match text.as_deref() {
        Some("sum") => ReduceOp::Sum,
        Some("prod") => ReduceOp::Prod,
        Some("max") => ReduceOp::Max,
        Some("min") => ReduceOp::Min,
        Some("avg") => ReduceOp::Avg,
        _ => {
            let given = name.map_or("None".into(), |name| format!("{name:?}"));
            let choices = "'sum', 'prod', 'max', 'min' or 'avg'";
            return Err(reject("op", format!("is {given}, but must be {choices}")));
        }
    };
    let element = array.element;
    let lacks = || reject(&array.name, format!("holds {element}, which has no reduction '{op}'"));
    element.reduction(op).ok_or_else(lacks)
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
    /// Returns the input and the output for a rank on `device`. An absent array gives an empty
    /// buffer.
    ///
    /// # Safety
    ///
    /// The buffers may only be passed to [`Self::submit`], and `self` must outlive the call that it
    /// starts.
    pub(crate) unsafe fn buffers(&self, device: Device) -> PyResult<[RawBuffer; 2]> {
        let [input, output] = self.arrays.each_ref().map(|array| array.as_ref().map(Py::get));
        let dtype = input.or(output).map_or(DataType::U8, |array| array.element.dtype);
        // SAFETY: the caller keeps `self`, and so the arrays, alive during the call. Only the
        // output is written, and `new` checked that it is writable. An absent buffer is empty.
        let buffer = |array: Option<&Array>| unsafe {
            let absent = RawBuffer::new(ptr::null_mut(), 0, dtype).in_memory(Memory::Host);
            array.map_or(Ok(absent), |array| array.buffer(device))
        };
        Ok([buffer(input)?, buffer(output)?])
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
            (Send, _) => return sink.take(op::send(input, peer, tag).on(stream)),
            (Recv, _) if self.peer.is_none() => {
                return sink.take(op::recv_any(output, tag).on(stream));
            }
            (Recv, _) => return sink.take(op::recv(output, peer, tag).on(stream)),
            (AllReduce, _) => op::all_reduce(input, output, reduce),
            (Reduce, _) => op::reduce(input, output, reduce, peer),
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
        let call = match self.scale {
            Some((scale, _)) => call.scaled(scale),
            None => call,
        };
        sink.take(call.on(stream))
    }

    /// Returns the exception for an error of this call, with Python's argument names.
    pub(crate) fn raise(&self, error: &comm::Error) -> PyErr {
        let array = |side: usize| self.arrays[side].as_ref().map(|array| &*array.get().name);
        raise_as(error, |argument| match argument {
            "input" => array(0),
            "output" => array(1),
            "blocks" | "input_blocks" => Some(counts_names(self.kind)[0]),
            "output_blocks" => Some(counts_names(self.kind)[1]),
            _ => None,
        })
    }
}

/// # Safety
///
/// As for [`Stream::from_raw`]. The Python side passes only what a stream object has given it.
pub(crate) unsafe fn stream_of(handle: usize) -> Stream {
    // SAFETY: the caller passes 0, or the handle of a live stream on the rank's device.
    unsafe { Stream::from_raw(ptr::with_exposed_provenance_mut(handle)) }
}
