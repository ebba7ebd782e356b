//! Moves pickled objects between ranks. The Python side pickles and unpickles them.
//!
//! An object is one *message* of bytes, which its sender has in several segments so that large
//! arrays need not be copied. Every call has a layout that no array has, so the two never match.

mod collectives;

use std::ptr;
use std::sync::Arc;

use comm::{DataType, Group, op};
use iccl_core::Layout;
use pyo3::prelude::*;

use crate::array::Array;
use crate::call::kind_named;
use crate::communicator::Communicator;
use crate::envelope::Envelope;
use crate::error::{OrRaise, reject, unsigned};
use crate::inbox::{Inbox, hand_over};
use crate::request::Request;
use crate::shared::{SharedComm, StartedCalls};
use crate::timeout::CallTimeout;
use crate::view::View;
use crate::waiting::wait_interruptibly;

/// The segments of a message.
type Segments = Vec<Py<Array>>;

/// A communicator and a timeout, for one call on objects.
#[pyclass(frozen, module = "infiniccl._native")]
pub(crate) struct ObjectCall {
    shared: Arc<SharedComm>,
    timeout: CallTimeout,
}

#[pymethods]
impl ObjectCall {
    #[new]
    fn new(py: Python<'_>, comm: &Communicator, timeout: Option<f64>) -> PyResult<Self> {
        let shared = comm.shared()?;
        shared.reap_detached(py);
        Ok(Self { shared, timeout: CallTimeout::new(timeout)? })
    }

    fn send(
        &self,
        segments: Segments,
        peer: &Bound<'_, PyAny>,
        tag: &Bound<'_, PyAny>,
    ) -> PyResult<()> {
        // SAFETY: `segments` outlives the wait.
        let group = unsafe { self.sending(&segments, peer, tag) }?;
        self.wait(peer.py(), || group.run()).map(drop)
    }

    fn start_send(
        &self,
        segments: Segments,
        peer: &Bound<'_, PyAny>,
        tag: &Bound<'_, PyAny>,
    ) -> PyResult<Request> {
        // SAFETY: the request keeps `segments` alive while the send runs.
        let group = unsafe { self.sending(&segments, peer, tag) }?;
        self.start(peer.py(), group, segments)
    }

    /// Returns what a request's `wait` would.
    fn recv(
        &self,
        inbox: &Bound<'_, Inbox>,
        peer: Option<&Bound<'_, PyAny>>,
        tag: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Vec<Envelope>> {
        let group = self.receiving(inbox.get(), peer, tag)?;
        Ok(Envelope::all_of(&self.wait(inbox.py(), || group.run())?))
    }

    fn start_recv(
        &self,
        inbox: &Bound<'_, Inbox>,
        peer: Option<&Bound<'_, PyAny>>,
        tag: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Request> {
        self.start(inbox.py(), self.receiving(inbox.get(), peer, tag)?, Vec::new())
    }

    /// Runs the collective `kind`, in which this rank sends `messages`. Returns those that it has
    /// received. The root of a broadcast receives none.
    fn collective(
        &self,
        kind: &str,
        root: &Bound<'_, PyAny>,
        messages: Vec<Segments>,
    ) -> PyResult<Vec<Py<PyAny>>> {
        let (py, kind, root) = (root.py(), kind_named(kind)?, unsigned("root", root)?);
        let sent = messages.iter().map(|it| views_of(it)).collect::<PyResult<Vec<_>>>()?;
        // SAFETY: `messages` outlives the wait.
        let received = self.wait(py, || unsafe { self.run_collective(kind, root, &sent) })?;
        received.into_iter().map(|message| hand_over(py, message)).collect()
    }
}

impl ObjectCall {
    fn group<'a>(&self) -> Group<'a> {
        let mut group = self.shared.comm.group();
        group.share_timeout(self.timeout.0.clone());
        group
    }

    /// # Safety
    ///
    /// `segments` outlives what the group starts.
    unsafe fn sending(
        &self,
        segments: &[Py<Array>],
        peer: &Bound<'_, PyAny>,
        tag: &Bound<'_, PyAny>,
    ) -> PyResult<Group<'static>> {
        let (peer, tag, mut group) = (unsigned("peer", peer)?, unsigned("tag", tag)?, self.group());
        let message = views_of(segments)?;
        // SAFETY: the caller keeps `segments` alive for as long as the group reads them.
        unsafe { add_send(&mut group, &message, peer, tag, Layout::OBJECT) }.or_raise()?;
        Ok(group)
    }

    fn receiving(
        &self,
        inbox: &Inbox,
        peer: Option<&Bound<'_, PyAny>>,
        tag: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Group<'static>> {
        let peer: Option<usize> = peer.map(|it| unsigned("peer", it)).transpose()?;
        let tag: Option<u32> = tag.map(|it| unsigned("tag", it)).transpose()?;
        let mut group = self.group();
        group.add(op::recv_vec(inbox.output(), peer, tag).layout(Layout::OBJECT)).or_raise()?;
        Ok(group)
    }

    fn wait<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce() -> comm::Result<T> + Send,
    ) -> PyResult<T> {
        wait_interruptibly(py, &self.shared.comm, None, work)?.or_raise()
    }

    fn start(&self, py: Python<'_>, group: Group<'static>, read: Segments) -> PyResult<Request> {
        // Only a receive reads nothing.
        let allocates_outputs = read.is_empty();
        let owners = read.into_iter().map(Py::into_any).collect();
        self.wait(py, || {
            let started = StartedCalls { request: group.start()?, owners, allocates_outputs };
            let timeout = CallTimeout(self.timeout.0.clone());
            Ok(Request::new(started, Arc::clone(&self.shared), timeout))
        })
    }
}

/// Returns the segments that are not empty.
fn views_of(segments: &[Py<Array>]) -> PyResult<Vec<View>> {
    let view = |array: &Array| match (array.device, array.element.dtype, array.element.size()) {
        (None, DataType::U8, 1) => Ok(**array),
        _ => Err(reject(&array.name, "is not bytes in host memory")),
    };
    segments.iter().map(Py::get).filter(|array| array.len > 0).map(view).collect()
}

/// Adds the send of `message` to `group`.
///
/// # Safety
///
/// The memory of `message` outlives what the group starts.
unsafe fn add_send(
    group: &mut Group<'_>,
    message: &[View],
    peer: usize,
    tag: u32,
    layout: Layout,
) -> comm::Result<()> {
    let bytes =
        |it: &View| ptr::slice_from_raw_parts(ptr::with_exposed_provenance(it.address), it.len);
    // SAFETY: the caller keeps the segments alive, and `views_of` made sure that they are bytes in
    // host memory. Python code that writes them meanwhile sends unspecified values.
    unsafe { group.add_segments(&Vec::from_iter(message.iter().map(bytes)), peer, tag, layout) }
}
