//! A request, for which any number of threads and tasks may wait any number of times.

use std::mem;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};

use comm::{Contents, Waitable};
use iccl_core::{ErrorDetail, Watcher, lock};
use pyo3::prelude::*;

use crate::envelope::Envelope;
use crate::error::OrRaise;
use crate::shared::{SharedComm, StartedCalls};
use crate::timeout::CallTimeout;
use crate::waiting::wait_interruptibly;

#[pyclass(frozen, module = "infiniccl._native")]
pub(crate) struct Request {
    /// Its holder may take the GIL to check for signals, so nobody waits for it with the GIL held.
    state: Mutex<State>,
    /// It changes only while `state` is locked.
    is_cancelled: AtomicBool,
    contents: Contents,
    timeout: CallTimeout,
}

enum State {
    Running(Running),
    /// The outcome, with the envelope of each receive that returns one.
    Ended(comm::Result<Vec<Envelope>>),
}

struct Running {
    /// The first thread that waits takes the calls, and wakes the `others` when they have ended.
    started: Option<StartedCalls>,
    others: Vec<Weak<Watcher>>,
    shared: Arc<SharedComm>,
}

#[pymethods]
impl Request {
    fn is_done(&self, py: Python<'_>) -> bool {
        py.detach(|| self.has_ended(None))
    }

    #[getter]
    fn is_one_receive(&self) -> bool {
        self.contents == Contents::OneReceive
    }

    /// Keeps the calls from failing during a wait of `seconds` that is longer than their timeout.
    fn allow_wait(&self, py: Python<'_>, seconds: f64) -> PyResult<()> {
        let allow = || match &*lock(&self.state) {
            State::Running(running) => self.timeout.allow_wait(&running.shared.comm, seconds),
            State::Ended(_) => Ok(()),
        };
        py.detach(allow).or_raise()
    }

    #[pyo3(signature = (limit=None))]
    fn wait(&self, py: Python<'_>, limit: Option<f64>) -> PyResult<Vec<Envelope>> {
        let running = py.detach(|| match &*lock(&self.state) {
            State::Running(running) => Ok(Arc::clone(&running.shared)),
            State::Ended(outcome) => Err(outcome.clone()),
        });
        match running {
            Ok(shared) => wait_interruptibly(py, &shared.comm, limit, || self.end())?.or_raise(),
            Err(outcome) => outcome.or_raise(),
        }
    }

    /// Returns whether the calls have been cancelled, now or earlier.
    fn cancel(&self, py: Python<'_>) -> bool {
        py.detach(|| {
            if let State::Running(Running { started: Some(started), .. }) = &*lock(&self.state)
                && started.request.try_cancel()
            {
                self.is_cancelled.store(true, Relaxed);
            }
            self.is_cancelled.load(Relaxed)
        })
    }
}

impl Request {
    pub(crate) fn new(
        started: StartedCalls,
        shared: Arc<SharedComm>,
        timeout: CallTimeout,
    ) -> Self {
        let contents = started.request.contents();
        let running = Running { started: Some(started), others: Vec::new(), shared };
        let state = Mutex::new(State::Running(running));
        Self { state, is_cancelled: AtomicBool::new(false), contents, timeout }
    }

    fn end(&self) -> comm::Result<Vec<Envelope>> {
        // Receives stay in place until they have ended, so that another thread can cancel them.
        let mut may_take = self.contents == Contents::Other;
        loop {
            let started = match &mut *lock(&self.state) {
                State::Running(running) => running.started.take_if(|_| may_take),
                State::Ended(outcome) => return outcome.clone(),
            };
            match started {
                Some(started) => self.finish(started),
                None => may_take = comm::wait_all(&[self], None),
            }
        }
    }

    fn finish(&self, StartedCalls { request, owners: _owners, .. }: StartedCalls) {
        let outcome = match request.wait_with_receipt() {
            _ if self.is_cancelled.load(Relaxed) => Err(cancelled()),
            Ok((_, receipt)) => Ok(Envelope::all_of(&receipt)),
            Err(failed) => Err(failed.error),
        };
        let before = mem::replace(&mut *lock(&self.state), State::Ended(outcome));
        if let State::Running(Running { others, .. }) = before {
            others.iter().filter_map(Weak::upgrade).for_each(|watcher| watcher.wake());
        }
    }
}

fn cancelled() -> comm::Error {
    let cause = "the request was cancelled, by `cancel` or together with a task that awaited it; \
                 start another receive for its message";
    ErrorDetail::Usage(cause.into()).into()
}

impl Waitable for Request {
    fn has_ended(&self, watcher: Option<&Arc<Watcher>>) -> bool {
        match &mut *lock(&self.state) {
            State::Running(Running { started: Some(it), .. }) => it.request.has_ended(watcher),
            State::Running(Running { others, .. }) => {
                if let Some(watcher) = watcher.map(Arc::downgrade) {
                    others.retain(|other| other.strong_count() > 0 && !other.ptr_eq(&watcher));
                    others.push(watcher);
                }
                false
            }
            State::Ended(_) => true,
        }
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        let state = mem::replace(&mut *lock(&self.state), State::Ended(Ok(Vec::new())));
        if let State::Running(Running { started: Some(started), shared, .. }) = state {
            // Nobody could see the messages that such receives would take.
            if started.allocates_outputs {
                _ = Python::try_attach(|py| py.detach(|| started.request.try_cancel()));
            }
            shared.add_detached(started);
        }
    }
}
