//! The [`Watcher`]s of batches, and the queue of those that the progress thread is to wake.
//!
//! Any thread may finish a batch, and does so with locks held. It only queues the batch's watchers.

use std::mem;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, fence};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::thread::Thread;
use std::time::Duration;

use iccl_core::clock::Stopwatch;
use iccl_core::{Watcher, lock};

use crate::peers::Peers;

/// Nothing tells a future that its task has lost interest in it. So a watcher is woken this often
/// within a timeout. If it does not poll before the next time, its wait is paused until it does.
const CHECKS_PER_TIMEOUT: u32 = 8;

/// The watchers of one batch.
#[derive(Default)]
pub(crate) struct Watchers(Vec<Watch>);

struct Watch {
    watcher: Weak<Watcher>,
    has_deadline: bool,
    /// How long it had waited at its last poll.
    polled: Duration,
    /// The time since then, of which at most `max_silence` counts as waiting.
    silence: Stopwatch,
    max_silence: Duration,
    state: State,
}

/// What has happened to a watcher since its last poll.
#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Polled,
    Woken,
    Paused,
}

/// The wait that counts for a batch's timeout: the longest of those that have no deadline, or else
/// the longest of all.
#[derive(Clone, Copy, Default)]
pub(crate) struct Watched {
    pub waited: Duration,
    pub has_deadline: bool,
}

impl Watch {
    /// How long it is known to have waited. A late check must not count a time in which it has had
    /// no chance to show that it still does.
    fn waited(&self) -> Duration {
        self.polled + self.silence.elapsed().min(self.max_silence)
    }
}

impl Watchers {
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether any of their waits is not paused.
    pub(crate) fn is_waiting(&self) -> bool {
        self.0.iter().any(|watch| watch.state != State::Paused)
    }

    /// Records a poll by `watcher`, which may be its first.
    pub(crate) fn poll(&mut self, watcher: &Arc<Watcher>) {
        self.forget_ended();
        match self.0.iter_mut().find(|watch| watch.watcher.as_ptr() == Arc::as_ptr(watcher)) {
            Some(watch) => {
                watch.polled = watch.waited();
                (watch.silence, watch.state) = (Stopwatch::start(), State::Polled);
            }
            None => self.0.push(Watch {
                watcher: Arc::downgrade(watcher),
                has_deadline: watcher.has_deadline(),
                polled: Duration::ZERO,
                silence: Stopwatch::start(),
                max_silence: Duration::MAX,
                state: State::Polled,
            }),
        }
    }

    pub(crate) fn forget_ended(&mut self) {
        self.0.retain(|watch| watch.watcher.strong_count() > 0);
    }

    /// Finds out who still waits for a batch that has `timeout`, and for how long.
    pub(crate) fn check(&mut self, timeout: Duration, queue: &WakeQueue) -> Watched {
        let interval = timeout / CHECKS_PER_TIMEOUT;
        for watch in self.0.iter_mut().filter(|watch| !watch.has_deadline) {
            watch.max_silence = 2 * interval;
            let silence = watch.silence.elapsed();
            match watch.state {
                State::Polled if silence >= interval => {
                    watch.state = State::Woken;
                    queue.push([watch.watcher.clone()]);
                }
                State::Woken if silence >= watch.max_silence => watch.state = State::Paused,
                _ => {}
            }
        }
        let waiting = self.0.iter().filter(|watch| watch.state != State::Paused);
        let waits = waiting.map(|watch| (!watch.has_deadline, watch.waited()));
        let longest = waits.max().map(|(counts, waited)| Watched { waited, has_deadline: !counts });
        longest.unwrap_or_default()
    }

    /// Has all of them woken, since the batch has an outcome.
    #[cold]
    pub(crate) fn finish(&mut self, queue: &WakeQueue) {
        self.forget_ended();
        if !self.is_empty() {
            queue.push(self.0.drain(..).map(|watch| watch.watcher));
        }
    }
}

/// The watchers that the progress thread is to wake.
pub(crate) struct WakeQueue {
    due: Mutex<Vec<Weak<Watcher>>>,
    has_due: AtomicBool,
    pub thread: OnceLock<Thread>,
    /// Weak, since the thread may outlast the communicator by the call of a waker.
    peers: Weak<Peers>,
}

impl WakeQueue {
    pub(crate) fn new(peers: &Arc<Peers>) -> Self {
        Self {
            due: Mutex::default(),
            has_due: AtomicBool::new(false),
            thread: OnceLock::new(),
            peers: Arc::downgrade(peers),
        }
    }

    /// The caller may hold any lock.
    pub(crate) fn push(&self, watchers: impl IntoIterator<Item = Weak<Watcher>>) {
        lock(&self.due).extend(watchers);
        self.has_due.store(true, SeqCst);
        // The thread is parked, or has armed the doorbell before it last read `has_due`.
        fence(SeqCst);
        self.peers.upgrade().inspect(|peers| peers.wake());
        self.thread.get().inspect(|thread| thread.unpark());
    }

    pub(crate) fn has_due(&self) -> bool {
        self.has_due.load(SeqCst)
    }

    /// Wakes those that are due. The caller holds no lock.
    pub(crate) fn wake_all(&self) {
        if !self.has_due.swap(false, SeqCst) {
            return;
        }
        let due = mem::take(&mut *lock(&self.due));
        for watcher in due {
            // A waker that panics must not end the progress of other requests.
            _ = catch_unwind(AssertUnwindSafe(|| _ = watcher.upgrade().inspect(|it| it.wake())));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_watcher_waits_only_while_it_answers_its_wake_ups() {
        let queue = WakeQueue::new(&Arc::new(Peers::of_one_node(1)));
        let (mut watchers, watcher) = (Watchers::default(), Watcher::new(false));
        for _ in 0..3 {
            watchers.poll(&watcher);
            // With this timeout, every check is due.
            watchers.check(Duration::ZERO, &queue);
            assert!(watchers.is_waiting() && queue.has_due());
            queue.wake_all();
        }
        assert_eq!(watchers.check(Duration::ZERO, &queue).waited, Duration::ZERO);
        assert!(!watchers.is_waiting() && !queue.has_due());
    }

    #[test]
    fn a_wait_without_a_deadline_counts_before_a_longer_one_with_a_deadline() {
        let queue = WakeQueue::new(&Arc::new(Peers::of_one_node(1)));
        let (mut watchers, [timed, untimed]) =
            (Watchers::default(), [true, false].map(Watcher::new));
        let timeout = Duration::from_secs(3600);
        watchers.poll(&timed);
        watchers.poll(&untimed);
        assert!(!watchers.check(timeout, &queue).has_deadline);
        drop(untimed);
        watchers.forget_ended();
        assert!(watchers.check(timeout, &queue).has_deadline);
    }
}
