//! The thread behind a stream.

use std::cell::OnceCell;
use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Arc, Condvar, Mutex};
use std::thread;
use std::time::Duration;

/// A graph runs the same work many times. It must not take the runtime's lock.
pub(crate) type Work = Arc<dyn Fn() + Send + Sync>;

/// How long an idle stream takes to start. The delay exposes a caller that forgets to synchronize.
const LATENCY: Duration = Duration::from_micros(20);

/// How long a waiting stream takes to notice its abort.
const ABORT_LATENCY: Duration = Duration::from_millis(20);

#[derive(Default)]
struct Pending {
    waiting: VecDeque<Work>,
    submitted: u64,
    done: u64,
    is_closed: bool,
    /// The work that aborts have stopped or dropped, numbered from 0.
    aborted: Vec<Range<u64>>,
    /// Whether the stream goes on after work that has failed.
    skips_failures: bool,
}

thread_local! {
    /// The queue that this thread serves.
    static SERVED: OnceCell<Arc<Shared>> = const { OnceCell::new() };
}

impl Pending {
    fn is_aborted(&self, number: u64) -> bool {
        self.aborted.iter().any(|range| range.contains(&number))
    }
}

fn ask_own_queue(question: impl Fn(&Pending) -> bool) -> bool {
    SERVED.with(|served| served.get().is_some_and(|it| question(&it.pending.lock().unwrap())))
}

/// Whether the work that calls this has been aborted.
pub(crate) fn is_aborted() -> bool {
    ask_own_queue(|pending| pending.is_aborted(pending.done))
}

/// Whether the work that calls this should end if it has failed.
pub(crate) fn skips_failures() -> bool {
    ask_own_queue(|pending| pending.skips_failures)
}

#[derive(Default)]
struct Shared {
    pending: Mutex<Pending>,
    arrived: Condvar,
    advanced: Condvar,
}

/// A work queue. After it is dropped, its thread finishes the remaining work and exits.
pub(crate) struct Queue(Arc<Shared>);

/// A position in a queue, which is complete once all work before it has run.
#[derive(Clone)]
pub(crate) struct Mark(Arc<Shared>, u64);

impl Queue {
    pub(crate) fn new() -> Self {
        let shared = Arc::<Shared>::default();
        let (builder, theirs) =
            (thread::Builder::new().name("standin-stream".into()), shared.clone());
        builder
            .spawn(move || SERVED.with(|it| it.get_or_init(|| theirs).serve()))
            .expect("a stream's thread starts");
        Self(shared)
    }

    pub(crate) fn push(&self, work: Work) {
        let mut pending = self.0.pending.lock().unwrap();
        pending.waiting.push_back(work);
        pending.submitted += 1;
        self.0.arrived.notify_one();
    }

    pub(crate) fn enqueue_wait(&self, mark: Mark) {
        if !Arc::ptr_eq(&self.0, &mark.0) && !mark.is_complete() {
            self.push(Arc::new(move || mark.wait()));
        }
    }

    /// Drops the work that has not begun, and returns the end of the work that is running.
    pub(crate) fn abort(&self) -> Mark {
        let mut pending = self.0.pending.lock().unwrap();
        let unfinished = pending.done..pending.submitted;
        pending.aborted.push(unfinished);
        pending.waiting.iter_mut().for_each(|work| *work = Arc::new(|| ()));
        Mark(self.0.clone(), pending.submitted)
    }

    pub(crate) fn skip_failures(&self, skips: bool) {
        self.0.pending.lock().unwrap().skips_failures = skips;
    }

    pub(crate) fn end(&self) -> Mark {
        Mark(self.0.clone(), self.0.pending.lock().unwrap().submitted)
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        self.0.pending.lock().unwrap().is_closed = true;
        self.0.arrived.notify_one();
    }
}

impl Shared {
    fn serve(&self) {
        let is_idle = |it: &mut Pending| it.waiting.is_empty() && !it.is_closed;
        let next = || self.pending.lock().unwrap().waiting.pop_front();
        let has_work = || {
            let pending = self.arrived.wait_while(self.pending.lock().unwrap(), is_idle);
            !pending.unwrap().waiting.is_empty()
        };
        while has_work() {
            thread::sleep(LATENCY);
            while let Some(work) = next() {
                work();
                drop(work);
                self.pending.lock().unwrap().done += 1;
                self.advanced.notify_all();
            }
        }
    }
}

impl Mark {
    pub(crate) fn is_complete(&self) -> bool {
        self.0.pending.lock().unwrap().done >= self.1
    }

    /// Waits on a stream's thread until that stream is aborted, or the work before the mark has
    /// run. If that work was aborted, it never has.
    pub(crate) fn wait_unless_aborted(&self) {
        let is_stuck = |it: &mut Pending| it.done < self.1 || it.is_aborted(self.1.wrapping_sub(1));
        while !is_aborted() {
            let pending = self.0.pending.lock().unwrap();
            let waited = self.0.advanced.wait_timeout_while(pending, ABORT_LATENCY, is_stuck);
            if !waited.unwrap().1.timed_out() {
                return;
            }
        }
    }

    /// Returns whether the work before the mark has run, or `false` once `gives_up`.
    pub(crate) fn wait_unless(&self, gives_up: impl Fn() -> bool) -> bool {
        while !self.is_complete() && !gives_up() {
            let pending = self.0.pending.lock().unwrap();
            drop(self.0.advanced.wait_timeout_while(pending, ABORT_LATENCY, |it| it.done < self.1));
        }
        self.is_complete()
    }

    pub(crate) fn is_of(&self, queue: &Queue) -> bool {
        Arc::ptr_eq(&self.0, &queue.0)
    }

    pub(crate) fn wait(&self) {
        drop(self.0.advanced.wait_while(self.0.pending.lock().unwrap(), |it| it.done < self.1));
    }
}
