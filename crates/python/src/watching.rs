//! Waits that leave their requests in flight: for any or all of them, and in an event loop.

use std::mem;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::{Arc, Mutex};
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};

use comm::{Wait, Waitable};
use iccl_core::{Context, Watcher, lock};
use pyo3::prelude::*;

use crate::error::OrRaise;
use crate::request::Request;
use crate::waiting::SIGNAL_CHECK_INTERVAL;

/// Returns the index of a request that is done, or `None` after `seconds`.
#[pyfunction]
pub(crate) fn wait_any(
    py: Python<'_>,
    requests: Vec<Py<Request>>,
    seconds: Option<f64>,
) -> PyResult<Option<usize>> {
    wait_for(py, &requests, seconds, |wait, requests| wait.any(requests))
}

/// Returns whether all requests were done within `seconds`.
#[pyfunction]
pub(crate) fn wait_all(
    py: Python<'_>,
    requests: Vec<Py<Request>>,
    seconds: Option<f64>,
) -> PyResult<bool> {
    wait_for(py, &requests, seconds, |wait, requests| wait.all(requests))
}

/// Runs `work` without the GIL. A signal handler that raises ends only the wait.
fn wait_for<T: Send>(
    py: Python<'_>,
    requests: &[Py<Request>],
    seconds: Option<f64>,
    work: impl FnOnce(Wait<'_>, &[&Request]) -> T + Send,
) -> PyResult<T> {
    let requests = Vec::from_iter(requests.iter().map(Py::get));
    let timeout =
        seconds.map(|it| Duration::try_from_secs_f64(it.max(0.0)).unwrap_or(Duration::MAX));
    py.detach(|| {
        let (mut last_check, mut signals) = (Instant::now(), Ok(()));
        let is_interrupted = &mut || {
            if last_check.elapsed() >= SIGNAL_CHECK_INTERVAL {
                last_check = Instant::now();
                signals = Python::try_attach(|py| py.check_signals()).unwrap_or(Ok(()));
            }
            signals.is_err()
        };
        let outcome = work(Wait { timeout, is_interrupted }, &requests);
        signals.map(|()| outcome)
    })
}

/// A descriptor that is readable when some [`Watch`] has been woken. Progress threads write to it,
/// and so never need the GIL.
#[pyclass(frozen, module = "infiniccl._native")]
pub(crate) struct Notifier(Arc<Woken>);

struct Woken {
    keys: Mutex<Vec<u64>>,
    descriptor: iccl_os::Waker,
}

#[pymethods]
impl Notifier {
    #[new]
    fn new() -> PyResult<Self> {
        let descriptor = iccl_os::Waker::new().context("create an eventfd").or_raise()?;
        Ok(Self(Arc::new(Woken { keys: Mutex::default(), descriptor })))
    }

    fn fileno(&self) -> i32 {
        self.0.descriptor.poll_fd().as_fd().as_raw_fd()
    }

    /// Returns the keys of the watches that have been woken since the last call.
    fn take(&self) -> Vec<u64> {
        self.0.descriptor.reset();
        mem::take(&mut *lock(&self.0.keys))
    }
}

/// A task's wait for a request. It lasts until this is dropped.
#[pyclass(frozen, module = "infiniccl._native")]
pub(crate) struct Watch {
    watcher: Arc<Watcher>,
    waker: Waker,
}

struct Key(u64, Arc<Woken>);

impl Wake for Key {
    fn wake(self: Arc<Self>) {
        let Self(key, woken) = &*self;
        lock(&woken.keys).push(*key);
        woken.descriptor.wake();
    }
}

#[pymethods]
impl Watch {
    #[new]
    fn new(notifier: &Notifier, key: u64) -> Self {
        let waker = Arc::new(Key(key, Arc::clone(&notifier.0))).into();
        Self { watcher: Watcher::new(false), waker }
    }

    /// Returns whether `request` is done. If not, the notifier gets the key when to ask again.
    fn poll(&self, py: Python<'_>, request: &Request) -> bool {
        self.watcher.arm(&self.waker);
        py.detach(|| request.has_ended(Some(&self.watcher)))
    }
}
