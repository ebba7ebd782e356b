//! The progress loop, which shares the engine between threads and does all their waiting.
//!
//! - `engine` holds the operations in flight.
//! - `thread` is the progress thread for operations that nobody waits for, and `timer` wakes it.
//! - `queue_memory` rejects operations that there is no memory to queue.

pub(crate) mod engine;
pub(crate) mod queue_memory;
pub(crate) mod thread;
mod timer;

use std::hint;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, TryLockError};
use std::time::Duration;

use iccl_core::lock;
use iccl_os::idle;

use self::engine::Engine;
use crate::peers::Peers;
use crate::status::RankStatus;
use crate::wait_policy::{Pause, SPINS_PER_CHECK, WaitPolicy, is_spinning_futile};
use crate::watchers::WakeQueue;

/// How often a sleeper wakes to check deadlines and peers.
pub(crate) const MAX_SLEEP: Duration = Duration::from_millis(20);

pub(crate) type EngineGuard<'a> = MutexGuard<'a, Engine>;

pub(crate) struct Progress {
    engine: Mutex<Engine>,
    /// Counts the threads that wait for the lock. Its holder may be polling, and releases it only
    /// for them.
    contenders: AtomicUsize,
    pub peers: Arc<Peers>,
    pub wake_queue: Arc<WakeQueue>,
}

impl Progress {
    pub(crate) fn new(engine: Engine, peers: Arc<Peers>) -> Self {
        let wake_queue = Arc::clone(engine.wake_queue());
        Self { engine: Mutex::new(engine), contenders: AtomicUsize::new(0), peers, wake_queue }
    }

    // The engine turns its own panics into a failure, so a poisoned lock can be ignored.
    #[inline]
    pub(crate) fn try_lock(&self) -> Option<EngineGuard<'_>> {
        match self.engine.try_lock() {
            Ok(engine) => Some(engine),
            Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        }
    }

    #[inline]
    pub(crate) fn lock(&self) -> EngineGuard<'_> {
        self.try_lock().unwrap_or_else(|| self.contend())
    }

    #[cold]
    fn contend(&self) -> EngineGuard<'_> {
        self.contenders.fetch_add(1, Relaxed);
        let engine = lock(&self.engine);
        self.contenders.fetch_sub(1, Relaxed);
        engine
    }

    /// Polls the engine until `is_done`. The thread that holds the lock advances all threads'
    /// operations.
    #[inline]
    pub(crate) fn drive<'a>(
        &'a self,
        mut engine: EngineGuard<'a>,
        mut wait_policy: WaitPolicy,
        is_done: impl Fn(&Engine) -> bool,
    ) -> EngineGuard<'a> {
        let mut spins = 0_u32;
        while !is_done(&engine) {
            let pause = if engine.poll() { wait_policy.reset() } else { wait_policy.next() };
            if is_done(&engine) {
                break;
            }
            spins = if matches!(pause, Pause::Spin) { spins + 1 } else { 0 };
            engine = match pause {
                Pause::Sleep => self.sleep(engine, &mut wait_policy, &is_done),
                Pause::Yield => self.yield_engine(engine),
                _ if self.contenders.load(Relaxed) > 0 => self.yield_engine(engine),
                Pause::Spin if spins.is_multiple_of(SPINS_PER_CHECK) && self.holds_up_peers() => {
                    self.yield_engine(engine)
                }
                Pause::Spin => {
                    hint::spin_loop();
                    engine
                }
                Pause::None => engine,
            };
        }
        engine
    }

    fn holds_up_peers(&self) -> bool {
        let peers = &self.peers;
        is_spinning_futile(peers, peers.topology.local_peers(peers.rank).iter().copied())
    }

    fn yield_engine<'a>(&'a self, engine: EngineGuard<'a>) -> EngineGuard<'a> {
        let contenders = self.contenders.load(Relaxed);
        drop(engine);
        self.peers.yield_core();
        // The mutex is not fair, so give a sleeping contender the time to wake up and take it.
        for _ in 0..1000 {
            if contenders == 0 || self.contenders.load(Relaxed) != contenders {
                break;
            }
            std::thread::yield_now();
        }
        self.lock()
    }

    #[cold]
    fn sleep<'a>(
        &'a self,
        mut engine: EngineGuard<'a>,
        wait_policy: &mut WaitPolicy,
        is_done: &dyn Fn(&Engine) -> bool,
    ) -> EngineGuard<'a> {
        let RankStatus { doorbell, run_state, .. } = self.peers.own_status();
        let armed = doorbell.arm();
        if engine.poll() {
            wait_policy.reset();
            return engine;
        }
        engine.run_watchdog();
        if is_done(&engine) {
            return engine;
        }
        let sleep_time = engine.before_sleep().unwrap_or(MAX_SLEEP);
        drop(engine);
        run_state.while_asleep(|| doorbell.sleep(armed, sleep_time.min(MAX_SLEEP)));
        idle::check_interrupt();
        self.lock()
    }
}
