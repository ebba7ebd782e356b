//! The progress thread, which advances non-blocking calls while their caller does something else,
//! and wakes their watchers.
//!
//! It sleeps until the process's [`Timer`] finds calls that nobody is waiting for, or until a call
//! is watched. So a call that is waited for soon never wakes it.
//!
//! The progress threads of RMA and of libfabric share only [`StoppableThread`] with this one. They
//! serve other ranks, so they run even while their own rank has nothing in flight, and they must
//! not need the engine's lock.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Weak};
use std::thread::{self, Thread};

use iccl_core::Result;
use iccl_os::Backoff;
use iccl_os::process::{StopFlag, StoppableThread};

use super::engine::Engine;
use super::timer::Timer;
use super::{EngineGuard, Progress};
use crate::wait_policy::WaitPolicy;
use crate::watchers::WakeQueue;

pub(crate) struct ProgressThread {
    progress: Arc<Progress>,
    signals: Arc<Signals>,
    timer: Arc<Timer>,
    thread: StoppableThread,
}

pub(super) struct Signals {
    /// Whether calls may be in flight. It changes only while the engine is locked.
    wanted: AtomicBool,
    /// Whether one of them may have a watcher. It too changes only under the lock.
    is_watched: AtomicBool,
    /// Counts the blocked callers, which drive the engine themselves. It too changes only under the
    /// lock.
    waiters: AtomicUsize,
    /// Whether the timer will check these signals at its next tick.
    pub(super) scheduled: AtomicBool,
    wake_queue: Arc<WakeQueue>,
}

impl Signals {
    fn is_caller_driving(&self) -> bool {
        self.waiters.load(SeqCst) > 0
    }

    pub(super) fn is_needed(&self) -> bool {
        self.wanted.load(SeqCst) && !self.is_caller_driving()
    }

    pub(super) fn thread(&self) -> Option<&Thread> {
        self.wake_queue.thread.get()
    }

    fn note_idle(&self) {
        self.wanted.store(false, Relaxed);
        self.is_watched.store(false, Relaxed);
    }
}

impl ProgressThread {
    /// Unless it `may_drive` the engine, the thread only wakes watchers, which then do.
    pub(crate) fn spawn(progress: Arc<Progress>, may_drive: bool) -> Result<Self> {
        let signals = Arc::new(Signals {
            wanted: AtomicBool::new(false),
            is_watched: AtomicBool::new(false),
            waiters: AtomicUsize::new(0),
            scheduled: AtomicBool::new(false),
            wake_queue: Arc::clone(&progress.wake_queue),
        });
        let timer = Timer::shared()?;
        let thread = StoppableThread::spawn("iccl-progress", {
            // A waker may drop the communicator, which must then end as on any other thread.
            let progress = Arc::downgrade(&progress);
            let signals = Arc::clone(&signals);
            let timer = Arc::clone(&timer);
            move |stop_flag: &StopFlag| {
                if may_drive {
                    run(&progress, &signals, &timer, stop_flag);
                } else {
                    pace_watchers(&progress, &signals.wake_queue, stop_flag);
                }
            }
        })?;
        signals.wake_queue.thread.get_or_init(|| thread.thread().clone());
        Ok(Self { progress, signals, timer, thread })
    }

    /// Makes sure that the thread polls the engine soon. The caller has the engine locked.
    pub(crate) fn request_progress(&self) {
        self.signals.wanted.store(true, SeqCst);
        self.timer.schedule(&self.signals);
    }

    /// Unlocks `engine`, in which a call is watched, and has the thread poll it without delay.
    pub(crate) fn take_over(&self, engine: EngineGuard<'_>) {
        self.signals.wanted.store(true, SeqCst);
        self.signals.is_watched.store(true, SeqCst);
        drop(engine);
        self.thread.thread().unpark();
    }

    /// Keeps the thread from competing with `wait`, which drives the engine, and hands it the calls
    /// that are left afterwards.
    pub(crate) fn while_caller_drives<'a>(
        &self,
        wait: impl FnOnce() -> EngineGuard<'a>,
    ) -> EngineGuard<'a> {
        self.signals.waiters.fetch_add(1, Relaxed);
        let engine = wait();
        self.signals.waiters.fetch_sub(1, SeqCst);
        if engine.is_idle() {
            self.signals.note_idle();
        } else {
            self.request_progress();
        }
        engine
    }
}

fn run(progress: &Weak<Progress>, signals: &Arc<Signals>, timer: &Timer, stop_flag: &StopFlag) {
    while !stop_flag.is_set() {
        if signals.is_needed()
            && let Some(progress) = progress.upgrade()
        {
            // A watcher must not wait for the timer's next tick.
            let is_watched = signals.is_watched.load(SeqCst);
            match if is_watched { Some(progress.lock()) } else { progress.try_lock() } {
                Some(engine) => drive(&progress, engine, signals, stop_flag),
                None => timer.schedule(signals),
            }
        }
        if signals.wake_queue.has_due() {
            signals.wake_queue.wake_all();
        } else if !stop_flag.is_set() {
            thread::park();
        }
    }
}

fn drive(progress: &Progress, engine: EngineGuard<'_>, signals: &Signals, stop_flag: &StopFlag) {
    let is_done = |engine: &Engine| {
        engine.is_idle()
            || signals.is_caller_driving()
            || signals.wake_queue.has_due()
            || stop_flag.is_set()
    };
    let engine = progress.drive(engine, WaitPolicy::sleep_only(), is_done);
    if engine.is_idle() {
        signals.note_idle();
    }
}

/// Wakes the watchers of an engine that only they may poll, at intervals that grow while it makes
/// no progress.
fn pace_watchers(progress: &Weak<Progress>, wake_queue: &WakeQueue, stop_flag: &StopFlag) {
    let (mut backoff, mut seen) = (Backoff::default(), None);
    while !stop_flag.is_set() {
        if !wake_queue.has_due() {
            thread::park();
            continue;
        }
        let count = progress.upgrade().and_then(|progress| progress.peers.progress_count());
        if count != seen {
            seen = count;
            backoff.reset();
        }
        thread::sleep(backoff.next());
        wake_queue.wake_all();
    }
}

impl Drop for ProgressThread {
    fn drop(&mut self) {
        self.thread.stop(|| self.progress.peers.wake());
    }
}
