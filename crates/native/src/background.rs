//! The thread that moves calls while their caller does something else.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use iccl_bootstrap::process;
use iccl_core::Result;

use crate::driver::Driver;
use crate::engine::Engine;
use crate::patience::Patience;

/// While calls are being started, the thread looks in this often. That spares each start a system
/// call, and leaves the thread out of calls that are waited for soon.
const NAP: Duration = Duration::from_micros(500);

/// After this many naps with nothing started, it sleeps until it is needed.
const NAPS_BEFORE_SLEEP: u32 = 100;

pub(crate) struct Background {
    driver: Arc<Driver>,
    signals: Arc<Signals>,
    thread: Option<JoinHandle<()>>,
}

#[derive(Default)]
struct Signals {
    /// Set when a call is left in flight, and cleared by the thread.
    wanted: AtomicBool,
    asleep: AtomicBool,
    closing: AtomicBool,
    /// Callers that are waiting, and so driving the engine themselves.
    waiters: AtomicUsize,
}

impl Background {
    pub(crate) fn spawn(driver: Arc<Driver>) -> Result<Self> {
        let signals = Arc::new(Signals::default());
        let thread = process::spawn("iccl-progress", {
            let (driver, signals) = (Arc::clone(&driver), Arc::clone(&signals));
            move || serve(&driver, &signals)
        })?;
        Ok(Self { driver, signals, thread: Some(thread) })
    }

    /// Makes sure that the thread looks at the engine soon.
    pub(crate) fn engage(&self) {
        self.signals.wanted.store(true, SeqCst);
        if self.signals.asleep.load(SeqCst)
            && let Some(thread) = &self.thread
        {
            thread.thread().unpark();
        }
    }

    /// Keeps the thread from competing with `wait`, which drives the engine.
    pub(crate) fn relieve<T>(&self, wait: impl FnOnce() -> T) -> T {
        self.signals.waiters.fetch_add(1, Relaxed);
        let outcome = wait();
        self.signals.waiters.fetch_sub(1, Relaxed);
        outcome
    }
}

fn serve(driver: &Driver, signals: &Signals) {
    let is_relieved = || signals.waiters.load(Relaxed) > 0 || signals.closing.load(SeqCst);
    let mut idle_naps = 0;
    while !signals.closing.load(SeqCst) {
        let was_wanted = signals.wanted.swap(false, SeqCst);
        let engine = if is_relieved() { None } else { driver.try_lock() };
        let is_over = |engine: &Engine| engine.is_idle() || is_relieved();
        let is_idle =
            engine.is_some_and(|engine| driver.drive(engine, Patience::none(), is_over).is_idle());
        idle_naps =
            if was_wanted { 0 } else { idle_naps + u32::from(idle_naps < NAPS_BEFORE_SLEEP) };

        if idle_naps < NAPS_BEFORE_SLEEP {
            thread::park_timeout(NAP);
        } else if !is_idle {
            // A caller is in a long wait, and may leave other calls behind when it ends.
            thread::park_timeout(20 * NAP);
        } else {
            signals.asleep.store(true, SeqCst);
            if !signals.wanted.load(SeqCst) {
                thread::park();
            }
            signals.asleep.store(false, SeqCst);
        }
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        self.signals.closing.store(true, SeqCst);
        self.driver.roster.wake();
        if let Some(thread) = self.thread.take() {
            thread.thread().unpark();
            _ = thread.join();
        }
    }
}
