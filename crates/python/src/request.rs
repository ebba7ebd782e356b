//! A request, for which any number of threads may wait any number of times.

use std::mem;
use std::sync::{Arc, Condvar, Mutex};

use iccl_core::lock;
use pyo3::prelude::*;

use crate::envelope::Envelope;
use crate::error::OrRaise;
use crate::shared::{SharedComm, StartedCalls};
use crate::timeout::CallTimeout;
use crate::waiting::{SIGNAL_CHECK_INTERVAL, check_interrupt, wait_interruptibly};

#[pyclass(frozen, module = "infiniccl._native")]
pub(crate) struct Request {
    state: Mutex<State>,
    ended: Condvar,
    timeout: CallTimeout,
}

enum State {
    /// The first thread that waits takes the calls, and the others wait on `ended`.
    Running(Option<StartedCalls>, Arc<SharedComm>),
    /// The outcome, with the envelope of each receive that returns one.
    Ended(comm::Result<Vec<Envelope>>),
}

#[pymethods]
impl Request {
    fn is_done(&self, py: Python<'_>) -> bool {
        py.detach(|| match &*lock(&self.state) {
            State::Running(started, _) => started.as_ref().is_some_and(|it| it.request.is_done()),
            State::Ended(_) => true,
        })
    }

    /// Keeps the calls from failing during a wait of `seconds` that is longer than their timeout.
    fn allow_wait(&self, py: Python<'_>, seconds: f64) -> PyResult<()> {
        let allow = || match &*lock(&self.state) {
            State::Running(_, shared) => self.timeout.allow_wait(&shared.comm, seconds),
            State::Ended(_) => Ok(()),
        };
        py.detach(allow).or_raise()
    }

    #[pyo3(signature = (limit=None))]
    fn wait(&self, py: Python<'_>, limit: Option<f64>) -> PyResult<Vec<Envelope>> {
        let running = match &*lock(&self.state) {
            State::Running(_, shared) => Ok(Arc::clone(shared)),
            State::Ended(outcome) => Err(outcome.clone()),
        };
        match running {
            Ok(shared) => wait_interruptibly(py, &shared.comm, limit, || self.end())?.or_raise(),
            Err(outcome) => outcome.or_raise(),
        }
    }
}

impl Request {
    pub(crate) fn new(
        started: StartedCalls,
        shared: Arc<SharedComm>,
        timeout: CallTimeout,
    ) -> Self {
        Self {
            state: Mutex::new(State::Running(Some(started), shared)),
            ended: Condvar::new(),
            timeout,
        }
    }

    fn end(&self) -> comm::Result<Vec<Envelope>> {
        loop {
            let mut state = lock(&self.state);
            let started = match &mut *state {
                State::Running(started, _) => started.take(),
                State::Ended(outcome) => return outcome.clone(),
            };
            let Some(StartedCalls { request, calls: _calls }) = started else {
                drop(self.ended.wait_timeout(state, SIGNAL_CHECK_INTERVAL));
                check_interrupt();
                continue;
            };
            drop(state);
            let outcome = request.wait_with_receipt().map_err(|failed| failed.error);
            *lock(&self.state) =
                State::Ended(outcome.map(|(_, receipt)| Envelope::all_of(&receipt)));
            self.ended.notify_all();
        }
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        let state = mem::replace(&mut *lock(&self.state), State::Ended(Ok(Vec::new())));
        if let State::Running(Some(started), shared) = state {
            shared.add_detached(started);
        }
    }
}
