//! Drains the data of sends that have already returned, before a communicator or the process ends.

use std::any::type_name;
use std::cell::Cell;
use std::ffi::c_void;
use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use iccl_core::clock::Stopwatch;
use iccl_core::lock;

use super::exit::at_exit;
use super::{ForkGuard, this_thread};
use crate::idle;

/// Draining gives up after this long without progress. By then, TCP has retransmitted four times.
const MAX_STALL: Duration = Duration::from_secs(5);

/// Something that holds outgoing data, which would be lost if the process ended now.
pub trait Drain: Send + Sync {
    /// Progresses the data without blocking, and returns whether any is left that is worth waiting
    /// for. This must not take a lock that a blocked call holds, since a signal handler may have
    /// called `exit` on that call's thread.
    fn is_draining(&self) -> bool;
}

/// Distinguishes slow draining from a stall. Each stall is waited for only once, however often the
/// data is polled.
#[derive(Default)]
pub struct DrainTimer(Mutex<Option<(u64, Stopwatch)>>);

impl DrainTimer {
    /// Returns whether to keep waiting. `progress` is a counter that changes whenever data moves,
    /// or `None` if no data is left.
    pub fn keep_waiting(&self, progress: Option<u64>) -> bool {
        let mut latest = lock(&self.0);
        if latest.as_ref().map(|(seen, _)| *seen) != progress {
            *latest = progress.map(|progress| (progress, Stopwatch::start()));
        }
        latest.as_ref().is_some_and(|(_, since)| since.elapsed() < MAX_STALL)
    }

    /// Like [`Self::keep_waiting`], for when another thread holds the lock on the progress counter.
    pub fn keep_waiting_while_locked(&self) -> bool {
        lock(&self.0).get_or_insert_with(|| (u64::MAX, Stopwatch::start())).1.elapsed() < MAX_STALL
    }
}

struct Registry {
    all: Vec<(ForkGuard, Weak<dyn Drain>)>,
    kinds: Vec<&'static str>,
}

static REGISTRY: Mutex<Registry> = Mutex::new(Registry { all: Vec::new(), kinds: Vec::new() });

/// The thread that is in `exit` and has drained all data, or 0.
static EXITING: AtomicUsize = AtomicUsize::new(0);

/// Whether [`EXITING`] has ever been set.
static HAS_EXIT_BEGUN: AtomicBool = AtomicBool::new(false);

/// The id of this process while it is in [`drain_all`], so that a forked child does not wait.
static DRAINING: AtomicU32 = AtomicU32::new(0);

thread_local! {
    static IS_DRAINING_THREAD: Cell<bool> = const { Cell::new(false) };
}

/// Blocks until `outgoing` has delivered its data, or has given up.
pub fn drain(outgoing: &dyn Drain) {
    idle::poll_uninterruptible(|_| (!outgoing.is_draining()).then_some(()));
}

/// Makes `exit`, with any status, drain `outgoing` if it still exists.
pub fn drain_at_exit<T: Drain + 'static>(outgoing: &Arc<T>) {
    let mut registry = lock(&REGISTRY);
    registry.all.retain(|(_, it)| it.strong_count() > 0);
    registry.all.push((ForkGuard::current(), Arc::<T>::downgrade(outgoing)));
    // Handlers run in reverse order, so this one precedes those of the library that `T` needs.
    if !registry.kinds.contains(&type_name::<T>()) {
        registry.kinds.push(type_name::<T>());
        at_exit(on_exit, ptr::null_mut());
    }
}

/// Drains everything in this process at the same time, because peers may receive their data in any
/// order.
pub fn drain_all() {
    // In a forked child, the lock may be held by a thread that is not there.
    let all = idle::poll_uninterruptible(|waited| match REGISTRY.try_lock() {
        Ok(registry) => Some(registry.all.clone()),
        Err(_) => (waited.as_millis() >= 100).then(Vec::new),
    });
    let own = all.iter().filter(|(fork_guard, _)| !fork_guard.is_forked_child());
    let count =
        || own.clone().filter(|(_, it)| it.upgrade().is_some_and(|it| it.is_draining())).count();
    IS_DRAINING_THREAD.set(true);
    DRAINING.store(std::process::id(), Relaxed);
    // Twice, since a device may have handed its data to a transport that was just polled.
    idle::poll_uninterruptible(|_| (count() == 0 && count() == 0).then_some(()));
    DRAINING.store(0, Relaxed);
    IS_DRAINING_THREAD.set(false);
}

/// Blocks while another thread is in [`drain_all`]. Call this before each of the program's
/// operations, since a thread that kept sending would keep the process from ending.
#[inline]
pub fn wait_for_drain() {
    #[cold]
    fn wait() {
        let is_over = || IS_DRAINING_THREAD.get() || DRAINING.load(Relaxed) != std::process::id();
        idle::poll_uninterruptible(|_| is_over().then_some(()));
    }
    if DRAINING.load(Relaxed) != 0 {
        wait();
    }
}

extern "C" fn on_exit(_: *mut c_void) {
    EXITING.store(0, Relaxed);
    drain_all();
    EXITING.store(this_thread(), Relaxed);
    HAS_EXIT_BEGUN.store(true, Relaxed);
}

/// Whether `exit` has drained all data, so that other libraries may be shutting down.
pub fn is_exiting() -> bool {
    HAS_EXIT_BEGUN.load(Relaxed)
}

/// Call this before each operation. If the operation comes from one of the program's exit handlers,
/// `exit` drains again after that handler.
#[inline]
pub fn note_call() {
    #[cold]
    fn wait_again() {
        // Any other thread could keep the process from ever ending.
        if EXITING.compare_exchange(this_thread(), 0, Relaxed, Relaxed).is_ok() {
            at_exit(on_exit, ptr::null_mut());
        }
    }
    if EXITING.load(Relaxed) != 0 {
        wait_again();
    }
}
