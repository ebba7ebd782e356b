//! The process's worker threads: how many there are, how they wait, and how a job reaches them.
//!
//! A general pool such as rayon's does not fit: a caller from outside sleeps instead of taking part
//! or has to queue behind other callers, and a job here lasts only a few microseconds.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicUsize, fence};
use std::sync::{Arc, Mutex, Weak, mpsc};
use std::time::{Duration, Instant};
use std::{hint, mem, ptr, thread};

use iccl_core::lock;
use iccl_os::idle;
use iccl_os::process::{ForkGuard, PerProcess, StopFlag, StoppableThread};

use super::board::Board;
use super::payoff::Payoff;
use crate::memory::racy::opaquely;
use crate::status::Doorbell;
use crate::wait_policy::{Pause, WaitPolicy};

/// With more threads, the parts of the engine's chunks are too short to pay for their claims.
const MAX_AUTOMATIC_THREADS: usize = 6;

/// How many threads share a job, including its caller.
#[derive(Clone, Copy)]
pub(crate) enum Threads {
    /// As many as this number of cores can run, up to a few, and only while that pays.
    UpTo(usize),
    /// The number that the user has asked for, whatever the cores.
    Exactly(usize),
}

impl Threads {
    fn count(self) -> usize {
        match self {
            Self::UpTo(cores) => cores.clamp(1, MAX_AUTOMATIC_THREADS),
            Self::Exactly(count) => count,
        }
    }
}

/// A job runs the part with the given number. The board has a pointer to one of these.
type Job<'a> = &'a dyn Fn(usize);

pub(super) struct Pool {
    shared: Arc<Shared>,
    workers: Mutex<Vec<StoppableThread>>,
    /// One more than the number of `workers`.
    threads: AtomicUsize,
    /// Locked by the thread whose job is on the board. A forced pool has no `Payoff`.
    poster: Mutex<Option<Payoff>>,
    fork_guard: ForkGuard,
}

#[derive(Default)]
struct Shared {
    board: Board,
    doorbell: Doorbell,
}

impl Pool {
    /// This process's pool, which ends with the last communicator that has it.
    ///
    /// It only ever shrinks. A communicator sees just its own ranks, so the one that finds the
    /// fewest cores for each knows best how full the node is.
    pub(super) fn shared(threads: Threads) -> Arc<Self> {
        static POOL: PerProcess<Mutex<Weak<Pool>>> = PerProcess::new();
        let mut shared = lock(POOL.get());
        let pool = shared.upgrade().unwrap_or_else(|| Arc::new(Self::start(threads)));
        *shared = Arc::downgrade(&pool);
        pool.shrink_to(threads.count());
        pool
    }

    /// Starts the workers, which inherit this thread's affinity. Callers need none of them, so it
    /// is no error if the process cannot have that many threads.
    pub(super) fn start(threads: Threads) -> Self {
        let shared = Arc::<Shared>::default();
        let (starting, all_started) = mpsc::channel::<()>();
        let spawn = |number| {
            let (shared, starting) = (Arc::clone(&shared), starting.clone());
            let work = move |stop_flag: &StopFlag| {
                drop(starting);
                shared.serve(number, stop_flag);
            };
            StoppableThread::spawn("iccl-worker", work)
                .inspect_err(|error| tracing::info!("using fewer worker threads: {error}"))
                .ok()
        };
        let workers = Vec::from_iter((1..threads.count() as u32).map_while(spawn));
        // A thread that is starting maps memory and takes locks, which a fork must not inherit.
        drop(starting);
        _ = all_started.recv();
        Self {
            shared,
            threads: AtomicUsize::new(workers.len() + 1),
            workers: Mutex::new(workers),
            poster: Mutex::new(matches!(threads, Threads::UpTo(_)).then(Payoff::new)),
            fork_guard: ForkGuard::current(),
        }
    }

    /// Ends the workers beyond `threads`. Each first finishes the parts that it has claimed.
    pub(super) fn shrink_to(&self, threads: usize) {
        let mut workers = lock(&self.workers);
        self.threads.fetch_min(threads, Relaxed);
        let kept = workers.len().min(threads - 1);
        for mut worker in workers.drain(kept..) {
            worker.stop(|| self.shared.wake());
        }
    }

    pub(super) fn threads(&self) -> usize {
        self.threads.load(Relaxed)
    }

    /// Runs each of the `parts` of `job` once, on this thread and the workers. Returns `false`, and
    /// runs none, if the pool is busy or paused.
    ///
    /// # Safety
    ///
    /// Different parts of `job` may run at once, on any threads.
    pub(super) unsafe fn try_run(&self, parts: usize, job: Job<'_>) -> bool {
        let Ok(mut payoff) = self.poster.try_lock() else { return false };
        let start = Instant::now();
        if payoff.as_ref().is_some_and(|payoff| payoff.is_paused(start)) {
            return false;
        }
        self.shared.board.post(ptr::from_ref(&job).cast_mut().cast(), parts);
        self.shared.wake();
        // Waking the workers costs time, and perhaps this core, that the job alone would not.
        let woken = Instant::now();
        let own_parts = self.shared.run_parts(0);
        let worked = woken.elapsed();
        self.shared.wait_until_finished();
        if let Some(payoff) = &mut *payoff {
            let now = Instant::now();
            // A caller that got no part has no evidence of a gain.
            let alone = (worked * parts as u32).checked_div(own_parts as u32).unwrap_or_default();
            payoff.record(now, now - start, alone);
        }
        true
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        if !self.fork_guard.is_forked_child() {
            self.shrink_to(1);
        } else if let Ok(workers) = self.workers.get_mut() {
            // A forked child has no threads to join.
            mem::forget(mem::take(workers));
        }
    }
}

impl Shared {
    /// Wakes the workers that sleep. The fence pairs with the one in [`Doorbell::arm`], so a worker
    /// that this misses sees what was written before it.
    fn wake(&self) {
        fence(SeqCst);
        self.doorbell.ring();
    }

    fn run_parts(&self, thread_number: u32) -> usize {
        self.board.run_parts(thread_number, |job, part| {
            // SAFETY: `try_run` posted a pointer to its `Job`, and does not return before this part
            // is finished. Its caller lets any thread run a part.
            let job = unsafe { *job.cast::<Job<'_>>() };
            // A job may read another process's buffer. This also keeps a panic from unwinding
            // `try_run` while other threads use its job.
            opaquely(|| job(part));
        })
    }

    /// Waits for the parts that workers are running. In the end it sleeps, which leaves this core
    /// to a worker that has lost its own.
    fn wait_until_finished(&self) {
        let mut wait_policy = WaitPolicy::new(false);
        while !self.board.is_finished() {
            if !matches!(wait_policy.next(), Pause::Spin) {
                return idle::poll_uninterruptible(|_| self.board.is_finished().then_some(()));
            }
            hint::spin_loop();
        }
    }

    /// A worker's loop. Jobs come in bursts, so it polls after each as a blocked call does. That
    /// includes a job that was over before it woke up.
    fn serve(&self, thread_number: u32, stop_flag: &StopFlag) {
        let (mut seen, mut wait_policy) = (0, WaitPolicy::sleep_only());
        while !stop_flag.is_set() {
            let posts = self.board.posts();
            if self.run_parts(thread_number) > 0 || posts != seen {
                (seen, wait_policy) = (posts, WaitPolicy::new(false));
            }
            match wait_policy.next() {
                Pause::None | Pause::Spin => hint::spin_loop(),
                Pause::Yield => thread::yield_now(),
                Pause::Sleep => {
                    let armed = self.doorbell.arm();
                    if self.board.posts() == seen && !stop_flag.is_set() {
                        self.doorbell.sleep(armed, Duration::MAX);
                    }
                }
            }
        }
    }
}
