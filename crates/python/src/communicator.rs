//! A communicator that Python can close while other threads and requests still use it.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use comm::{Group, Recovery, UniqueId};
use iccl_core::{ErrorDetail, lock};
use pyo3::prelude::*;

use crate::call::{Call, stream_of};
use crate::envelope::Envelope;
use crate::error::{OrRaise, unsigned, unsigned_list};
use crate::options::Options;
use crate::request::Request;
use crate::shared::{SharedComm, StartedCalls};
use crate::store;
use crate::timeout::{CallTimeout, seconds_of, timeout_of};
use crate::waiting::{connect_on_thread, wait_interruptibly};

#[pyclass(frozen, weakref, module = "infiniccl._native")]
pub(crate) struct Communicator {
    /// `None` once it is closed.
    shared: Mutex<Option<Arc<SharedComm>>>,
    #[pyo3(get)]
    pub rank: usize,
    #[pyo3(get)]
    pub size: usize,
    #[pyo3(get)]
    device: String,
    #[pyo3(get)]
    device_path: Option<String>,
}

#[pymethods]
impl Communicator {
    #[staticmethod]
    fn world(py: Python<'_>, options: &Options) -> PyResult<Self> {
        let config = options.0.clone();
        connect_on_thread(py, move || config.world()).map(Self::new)
    }

    #[staticmethod]
    fn join(
        py: Python<'_>,
        id: &[u8],
        rank: &Bound<'_, PyAny>,
        size: &Bound<'_, PyAny>,
        options: &Options,
    ) -> PyResult<Self> {
        let (rank, size) = (unsigned("rank", rank)?, unsigned("size", size)?);
        let id = UniqueId::from_bytes(id).or_raise()?;
        let config = options.0.clone().current_device().or_raise()?;
        connect_on_thread(py, move || config.join(&id, rank, size)).map(Self::new)
    }

    /// Joins the ranks that share torch's `store`.
    #[staticmethod]
    fn join_through(
        store: &Bound<'_, PyAny>,
        rank: usize,
        size: usize,
        timeout: Duration,
        options: &Options,
    ) -> PyResult<Self> {
        let config = options.0.clone().current_device().or_raise()?;
        let rendezvous = store::rendezvous(store, rank, size, timeout)?;
        connect_on_thread(store.py(), move || config.join_at(&rendezvous, rank, size))
            .map(Self::new)
    }

    fn split(
        &self,
        py: Python<'_>,
        color: Option<&Bound<'_, PyAny>>,
        key: i64,
    ) -> PyResult<Option<Self>> {
        let (color, shared) = (color.map(|it| unsigned("color", it)).transpose()?, self.shared()?);
        let part = wait_interruptibly(py, &shared.comm, None, || shared.comm.split(color, key))?;
        Ok(part.or_raise()?.map(Self::new))
    }

    fn split_by_host(&self, py: Python<'_>, key: i64) -> PyResult<Self> {
        let shared = self.shared()?;
        let part = wait_interruptibly(py, &shared.comm, None, || shared.comm.split_by_host(key))?;
        part.or_raise().map(Self::new)
    }

    fn shrink(&self, py: Python<'_>, excluded: &Bound<'_, PyAny>) -> PyResult<Self> {
        let (excluded, shared) = (unsigned_list("excluded", excluded)?, self.shared()?);
        connect_on_thread(py, move || shared.comm.shrink(&excluded)).map(Self::new)
    }

    /// Returns the survivors' communicator, the lost ranks, and the count that all have completed.
    fn recover(&self, py: Python<'_>) -> PyResult<(Self, Vec<usize>, u64)> {
        let shared = self.shared()?;
        let Recovery { communicator, lost, completed, .. } =
            connect_on_thread(py, move || shared.comm.recover())?;
        Ok((Self::new(communicator), lost, completed))
    }

    fn completed(&self, py: Python<'_>) -> PyResult<u64> {
        let shared = self.shared()?;
        Ok(py.detach(|| shared.comm.completed()))
    }

    /// Runs `calls`. The caller must keep device arrays alive until the calls have completed on
    /// `stream`.
    #[pyo3(signature = (calls, stream=0, limit=None, timeout=None))]
    fn run(
        &self,
        py: Python<'_>,
        calls: Vec<Py<Call>>,
        stream: usize,
        limit: Option<f64>,
        timeout: Option<&CallTimeout>,
    ) -> PyResult<Vec<Envelope>> {
        let shared = self.shared()?;
        let comm = &shared.comm;
        shared.reap_detached(py);
        // SAFETY: `calls` outlives the wait. The Python side passes a live stream, and keeps device
        // arrays alive until the calls have completed on it.
        let receipt = unsafe {
            if let ([call], None) = (&calls[..], timeout) {
                let (call, stream) = (call.get(), stream_of(stream));
                let buffers = call.buffers(comm.device())?;
                let outcome =
                    wait_interruptibly(py, comm, limit, || call.submit(buffers, stream, comm))?;
                outcome.map_err(|error| call.raise(&error))?
            } else {
                let group = record(comm, &calls, stream, timeout)?;
                wait_interruptibly(py, comm, limit, || group.run())?.or_raise()?
            }
        };
        Ok(Envelope::all_of(&receipt))
    }

    fn try_probe(
        &self,
        py: Python<'_>,
        peer: Option<&Bound<'_, PyAny>>,
        tag: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Option<Envelope>> {
        let peer: Option<usize> = peer.map(|it| unsigned("peer", it)).transpose()?;
        let tag: Option<u32> = tag.map(|it| unsigned("tag", it)).transpose()?;
        let shared = self.shared()?;
        Ok(py.detach(|| shared.comm.try_probe(peer, tag)).or_raise()?.map(Envelope::from))
    }

    /// With `is_unordered`, `calls` are sends and receives for which `stream` does not wait.
    #[pyo3(signature = (calls, stream=0, timeout=None, is_unordered=false))]
    fn start(
        &self,
        py: Python<'_>,
        calls: Vec<Py<Call>>,
        stream: usize,
        timeout: Option<f64>,
        is_unordered: bool,
    ) -> PyResult<Request> {
        let shared = self.shared()?;
        shared.reap_detached(py);
        let timeout = CallTimeout::new(timeout)?;
        // SAFETY: `StartedCalls` keeps `calls` alive while they run, and the Python side passes a
        // live stream.
        let group = unsafe { record(&shared.comm, &calls, stream, Some(&timeout)) }?;
        let start = || {
            let request = if is_unordered { group.start_unordered() } else { group.start() }?;
            let allocates_outputs = calls.iter().all(|call| call.get().allocates_output());
            let owners = calls.into_iter().map(Py::into_any).collect();
            let started = StartedCalls { request, owners, allocates_outputs };
            Ok(Request::new(started, Arc::clone(&shared), timeout))
        };
        wait_interruptibly(py, &shared.comm, None, start)?.or_raise()
    }

    #[pyo3(signature = (limit=None))]
    fn synchronize(&self, py: Python<'_>, limit: Option<f64>) -> PyResult<()> {
        let shared = self.shared()?;
        let outcome = wait_interruptibly(py, &shared.comm, limit, || shared.comm.synchronize())?;
        shared.reap_detached(py);
        outcome.or_raise()
    }

    fn check(&self, py: Python<'_>) -> PyResult<()> {
        let shared = self.shared()?;
        py.detach(|| shared.comm.status()).or_raise()
    }

    fn timeout(&self, py: Python<'_>) -> PyResult<f64> {
        let shared = self.shared()?;
        Ok(seconds_of(py.detach(|| shared.comm.timeout())))
    }

    /// Keeps the calls with `timeout` from failing during a wait of `seconds` that is longer.
    fn allow_wait(&self, py: Python<'_>, timeout: &CallTimeout, seconds: f64) -> PyResult<()> {
        let shared = self.shared()?;
        py.detach(|| timeout.allow_wait(&shared.comm, seconds)).or_raise()
    }

    fn set_timeout(&self, py: Python<'_>, seconds: f64) -> PyResult<()> {
        let (timeout, shared) = (timeout_of(seconds)?, self.shared()?);
        py.detach(|| shared.comm.set_timeout(timeout)).or_raise()
    }

    fn abort(&self, py: Python<'_>) {
        if let Some(shared) = self.shared_if_open() {
            py.detach(|| shared.comm.abort());
        }
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        let Some(shared) = lock(&self.shared).take() else { return Ok(()) };
        // The drop would also wait for the device, but without handling signals.
        wait_interruptibly(py, &shared.comm, None, || _ = shared.comm.synchronize())?;
        py.detach(|| drop(shared));
        Ok(())
    }
}

impl Communicator {
    pub(crate) fn new(comm: comm::Communicator) -> Self {
        Self {
            rank: comm.rank(),
            size: comm.size(),
            device: comm.device().to_string(),
            device_path: comm.device_path().map(Into::into),
            shared: Mutex::new(Some(SharedComm::new(comm))),
        }
    }

    fn shared_if_open(&self) -> Option<Arc<SharedComm>> {
        lock(&self.shared).clone()
    }

    pub(crate) fn shared(&self) -> PyResult<Arc<SharedComm>> {
        let closed = || ErrorDetail::Usage("the communicator is closed".into()).into();
        self.shared_if_open().ok_or_else(closed).or_raise()
    }
}

/// # Safety
///
/// `calls` outlives what the group starts, and `stream` is as for [`stream_of`].
pub(crate) unsafe fn record(
    comm: &comm::Communicator,
    calls: &[Py<Call>],
    stream: usize,
    timeout: Option<&CallTimeout>,
) -> PyResult<Group<'static>> {
    let mut group = comm.group();
    if let Some(CallTimeout(timeout)) = timeout {
        group.share_timeout(timeout.clone());
    }
    for call in calls.iter().map(Py::get) {
        // SAFETY: the buffers go only to `submit`, and the caller keeps `calls` and the stream
        // alive for as long as the group's calls run.
        let (buffers, stream) = unsafe { (call.buffers(comm.device())?, stream_of(stream)) };
        call.submit(buffers, stream, &mut group).map_err(|error| call.raise(&error))?;
    }
    Ok(group)
}
