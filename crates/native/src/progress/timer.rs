//! The timer thread that wakes progress threads. A process has only one, so that the number of
//! wake-ups does not grow with the number of communicators.

use std::mem;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, Weak};
use std::thread::{self, Thread};
use std::time::Duration;

use iccl_core::{Result, lock};
use iccl_os::process::{PerProcess, StopFlag, StoppableThread};

use super::thread::Signals;

/// The timer's period while calls are being started. It saves each start a system call, and keeps
/// the progress threads out of calls that are waited for soon.
const TICK: Duration = Duration::from_micros(500);

/// After this many ticks with nothing started it sleeps, and the next start has to wake it.
const TICKS_BEFORE_SLEEP: u32 = 10;

pub(super) struct Timer {
    state: Arc<Mutex<State>>,
    _thread: StoppableThread,
}

#[derive(Default)]
struct State {
    /// The progress threads to check at the next tick.
    due: Vec<Arc<Signals>>,
    /// The thread, while it sleeps.
    sleeper: Option<Thread>,
}

impl Timer {
    /// This process's timer, which ends with the last communicator that has it.
    pub(super) fn shared() -> Result<Arc<Self>> {
        static TIMER: PerProcess<Mutex<Weak<Timer>>> = PerProcess::new();
        let mut shared = lock(TIMER.get());
        if let Some(timer) = shared.upgrade() {
            return Ok(timer);
        }
        let state = Arc::<Mutex<State>>::default();
        let thread = StoppableThread::spawn("iccl-timer", {
            let state = Arc::clone(&state);
            move |stop_flag: &StopFlag| tick(&state, stop_flag)
        })?;
        let timer = Arc::new(Self { state, _thread: thread });
        *shared = Arc::downgrade(&timer);
        Ok(timer)
    }

    /// Wakes the thread of `signals` at the next tick, if it is still needed then.
    pub(super) fn schedule(&self, signals: &Arc<Signals>) {
        if signals.scheduled.load(SeqCst) || signals.scheduled.swap(true, SeqCst) {
            return;
        }
        let mut state = lock(&self.state);
        state.due.push(Arc::clone(signals));
        let sleeper = state.sleeper.take();
        drop(state);
        if let Some(sleeper) = sleeper {
            sleeper.unpark();
        }
    }
}

fn tick(state: &Mutex<State>, stop_flag: &StopFlag) {
    let mut due = Vec::new();
    let mut idle_ticks = 0;
    while !stop_flag.is_set() {
        let mut state = lock(state);
        mem::swap(&mut due, &mut state.due);
        idle_ticks = if due.is_empty() { TICKS_BEFORE_SLEEP.min(idle_ticks + 1) } else { 0 };
        let sleeps = idle_ticks == TICKS_BEFORE_SLEEP;
        state.sleeper = sleeps.then(thread::current);
        drop(state);
        for signals in due.drain(..) {
            signals.scheduled.store(false, SeqCst);
            if let Some(thread) = signals.thread().filter(|_| signals.is_needed()) {
                thread.unpark();
            }
        }
        if sleeps { thread::park() } else { thread::park_timeout(TICK) }
    }
}
