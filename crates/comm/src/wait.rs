//! Blocking waits that have a timeout, or are for several requests.

use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::task::{Wake, Waker};
use std::time::Duration;
use std::{mem, thread};

use iccl_core::clock::Stopwatch;
use iccl_core::{Watcher, lock};
use iccl_os::idle::{YIELD_FOR, check_interrupt};

/// How often a sleeping thread reads the clock, and lets a language runtime interrupt it.
const MAX_SLEEP: Duration = Duration::from_millis(20);

/// What [`wait_any`] and [`wait_all`] wait for: a [`Request`](crate::Request), or a reference to
/// one. Requests with different types of buffers fit in one slice as `&dyn Waitable`.
pub trait Waitable {
    /// Returns whether the request has ended. If not, and there is a `watcher`, that is woken when
    /// this should be called again.
    #[doc(hidden)]
    fn has_ended(&self, watcher: Option<&Arc<Watcher>>) -> bool;
}

impl<R: Waitable + ?Sized> Waitable for &R {
    fn has_ended(&self, watcher: Option<&Arc<Watcher>>) -> bool {
        R::has_ended(self, watcher)
    }
}

/// Blocks until one of `requests` has finished or failed, and returns the lowest index of such a
/// one. Its [`wait`](crate::Request::wait) then gives the outcome without blocking.
///
/// The requests may belong to different communicators. Returns `None` if there are none, or once
/// `timeout` has passed, as for [`wait_timeout`](crate::Request::wait_timeout).
///
/// ```
/// use comm::{Communicator, op};
///
/// let world = Communicator::world()?;
/// let start = |tag| world.start(op::recv([0_u8], world.rank(), tag));
/// let mut requests = vec![start(0)?, start(1)?];
/// world.send(&[7_u8], world.rank(), 1)?;
///
/// let index = comm::wait_any(&requests, None).unwrap();
/// assert_eq!((index, requests.swap_remove(index).wait()?), (1, [7]));
/// # Ok::<(), comm::Error>(())
/// ```
#[doc(alias("MPI_Waitany", "MPI_Testany", "select"))]
#[must_use = "only the request at this index is known to be done"]
pub fn wait_any(requests: &[impl Waitable], timeout: Option<Duration>) -> Option<usize> {
    Wait { timeout, is_interrupted: &mut || false }.any(requests)
}

/// Blocks until all of `requests` have finished or failed, and returns `true`. Their
/// [`wait`](crate::Request::wait) then gives each outcome without blocking.
///
/// The requests may belong to different communicators. Returns `false` once `timeout` has passed, as
/// for [`wait_timeout`](crate::Request::wait_timeout).
///
/// ```
/// use std::time::Duration;
///
/// use comm::{Communicator, ReduceOp, Waitable, op};
///
/// let world = Communicator::world()?;
/// let sum = world.start(op::all_reduce_in_place(vec![1.0_f32; 8], ReduceOp::Sum))?;
/// let barrier = world.start(op::barrier())?;
/// assert!(comm::wait_all(&[&sum as &dyn Waitable, &barrier], Some(Duration::from_secs(60))));
/// barrier.wait()?;
/// assert_eq!(sum.wait()?[0], world.size() as f32);
/// # Ok::<(), comm::Error>(())
/// ```
#[doc(alias("MPI_Waitall", "MPI_Testall", "join_all"))]
pub fn wait_all(requests: &[impl Waitable], timeout: Option<Duration>) -> bool {
    Wait { timeout, is_interrupted: &mut || false }.all(requests)
}

/// A wait that a language binding can interrupt, after which the requests are still in flight.
#[doc(hidden)]
pub struct Wait<'a> {
    pub timeout: Option<Duration>,
    /// Is called between sleeps. If it returns `true`, the wait ends as if it had timed out.
    pub is_interrupted: &'a mut dyn FnMut() -> bool,
}

impl Wait<'_> {
    /// See [`wait_any`].
    pub fn any(self, requests: &[impl Waitable]) -> Option<usize> {
        let mut index = None;
        self.until(|watcher| {
            index = requests.iter().position(|request| request.has_ended(watcher));
            index.is_some() || requests.is_empty()
        });
        index
    }

    /// See [`wait_all`].
    pub fn all(self, requests: &[impl Waitable]) -> bool {
        let mut pending = Vec::from_iter(requests);
        self.until(|watcher| {
            pending.retain(|request| !request.has_ended(watcher));
            pending.is_empty()
        })
    }

    /// Polls `is_over` for as long as a sleep would be noticeable, and then only when it has woken
    /// the watcher that it is given.
    fn until(self, mut is_over: impl FnMut(Option<&Arc<Watcher>>) -> bool) -> bool {
        let (stopwatch, timeout) = (Stopwatch::start(), self.timeout.unwrap_or(Duration::MAX));
        let mut sleeper = None;
        loop {
            // Only the watcher's time counts as waiting, and these polls must not add to it.
            iccl_native::end_polling();
            if is_over(sleeper.as_ref().map(Sleeper::arm)) {
                return true;
            }
            let waited = stopwatch.elapsed();
            match &sleeper {
                _ if waited >= timeout => return false,
                None if waited < YIELD_FOR => thread::yield_now(),
                None => sleeper = Some(Sleeper::new(self.timeout.is_some())),
                Some(Sleeper { signal, .. }) => loop {
                    let left = timeout.saturating_sub(stopwatch.elapsed());
                    let is_woken = signal.wait(left.min(MAX_SLEEP));
                    check_interrupt();
                    if (self.is_interrupted)() {
                        return false;
                    }
                    if is_woken || left <= MAX_SLEEP {
                        break;
                    }
                },
            }
        }
    }
}

/// The watcher of a blocked thread.
struct Sleeper {
    watcher: Arc<Watcher>,
    signal: Arc<Signal>,
}

impl Sleeper {
    fn new(has_deadline: bool) -> Self {
        Self { watcher: Watcher::new(has_deadline), signal: Arc::default() }
    }

    fn arm(&self) -> &Arc<Watcher> {
        self.watcher.arm(&Waker::from(Arc::clone(&self.signal)));
        &self.watcher
    }
}

/// Unlike `thread::park`, this takes no wake-up from the program, and works in an exit handler.
#[derive(Default)]
struct Signal {
    is_woken: Mutex<bool>,
    changed: Condvar,
}

impl Signal {
    /// Returns whether it has been woken since the last call.
    fn wait(&self, timeout: Duration) -> bool {
        let waited = self.changed.wait_timeout_while(lock(&self.is_woken), timeout, |it| !*it);
        mem::take(&mut *waited.unwrap_or_else(PoisonError::into_inner).0)
    }
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        *lock(&self.is_woken) = true;
        self.changed.notify_one();
    }
}
