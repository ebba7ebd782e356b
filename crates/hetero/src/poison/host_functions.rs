//! The poison check as a host function, for devices that do not run our kernels.
//!
//! A host function blocks its stream, but must not call the runtime. So after a failure another
//! thread poisons the outputs, on a stream of our own. If it cannot, the program's stream stays
//! held until the error has been reported. A runtime without host functions blocks the caller
//! instead.

use std::ffi::c_void;
use std::ptr;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use iccl_backend::DeviceOutput;
use iccl_core::{Result, lock};
use iccl_device::{BeginArgs, Token, TokenSpec};
use iccl_device::{CopyDirection, Device, DeviceGuard, DeviceMemory, OwnedStream, PinnedMemory};
use iccl_os::idle::poll;
use iccl_os::process;

use super::{Check, FailureFlags, MAX_TOKENS};
use crate::intra::StreamContext;
use crate::replay;

/// Poison is copied from this many bytes, and then doubled within the output.
const PATTERN_BYTES: usize = 4096;

/// A stream may share its hardware queue with the one that is held. So up to this many threads
/// try, [`ATTEMPT_INTERVAL`] apart, each on a stream of its own.
const ATTEMPTS: u32 = 8;
const ATTEMPT_INTERVAL: Duration = Duration::from_millis(50);

/// After this long, the runtime is taken to be waiting for the stream that is held.
const STUCK_TIMEOUT: Duration = Duration::from_secs(1);

pub(super) struct HostChecker {
    shared: Arc<Shared>,
    blocks: bool,
    /// The jobs that graphs call, which may be replayed for as long as the communicator lives.
    captured: Mutex<Vec<Arc<Job>>>,
}

struct Shared {
    device: Device,
    flags: FailureFlags,
    /// [`PATTERN_BYTES`] bytes of 0xFF.
    pattern: PinnedMemory,
    /// The stream of the first attempt. Ascend cannot create one while a thread of the program
    /// synchronises the device, and so waits for the stream that is held.
    stream: OwnedStream,
    /// The target of a test copy, which shows that a stream makes progress.
    test_byte: DeviceMemory,
    /// The host's copy of the tokens, and [`TokenSpec::stamp`]'s count.
    tokens: Option<PinnedMemory>,
    sums: Mutex<u64>,
    /// Set once an output was left unpoisoned, which happens only after the error has been
    /// reported.
    has_given_up: AtomicBool,
}

struct Job {
    shared: Arc<Shared>,
    task: Task,
    is_captured: bool,
}

enum Task {
    Begin(Box<BeginArgs>),
    Stamp { specs: Vec<TokenSpec>, ranks: usize },
    Check { outputs: Arc<[DeviceOutput]>, tokens: usize, error: usize, running: usize, holds: bool },
}

impl HostChecker {
    pub(super) fn new(
        current: &DeviceGuard,
        flags: &FailureFlags,
        needs_tokens: bool,
    ) -> Result<Self> {
        let pattern = PinnedMemory::new(current, PATTERN_BYTES)?;
        // SAFETY: it has just been allocated with that length, and no copy reads it yet.
        unsafe { pattern.as_ptr().write_bytes(0xff, PATTERN_BYTES) };
        let allocate = || PinnedMemory::new(current, MAX_TOKENS * size_of::<Token>());
        let shared = Arc::new(Shared {
            device: current.device(),
            flags: flags.clone(),
            pattern,
            stream: OwnedStream::new(current)?,
            test_byte: DeviceMemory::new(current, 1)?,
            tokens: needs_tokens.then(allocate).transpose()?,
            sums: Mutex::new(0),
            has_given_up: AtomicBool::new(false),
        });
        Ok(Self { shared, blocks: !current.has_host_functions(), captured: Mutex::default() })
    }

    pub(super) fn blocks(&self) -> bool {
        self.blocks
    }

    /// # Safety
    ///
    /// As for [`PoisonChecker::begin`](super::PoisonChecker::begin).
    pub(super) unsafe fn begin(&self, args: BeginArgs, context: StreamContext<'_>) -> Result<()> {
        // SAFETY: the caller keeps the addresses valid, and their words are only used atomically.
        unsafe { self.launch(Task::Begin(Box::new(args)), context) }
    }

    /// # Safety
    ///
    /// As for [`PoisonChecker::stamp`](super::PoisonChecker::stamp), whose tokens are at `tokens`.
    pub(super) unsafe fn stamp(
        &self,
        tokens: *mut Token,
        specs: &[TokenSpec],
        ranks: usize,
        context: StreamContext<'_>,
    ) -> Result<()> {
        let (copy, len) = (self.shared.tokens().cast(), specs.len() * size_of::<Token>());
        // SAFETY: both places have room for the tokens, and only this stream uses them meanwhile.
        unsafe {
            self.launch(Task::Stamp { specs: specs.into(), ranks }, context)?;
            context.copy(tokens.cast(), copy, len, CopyDirection::ToDevice)
        }
    }

    /// # Safety
    ///
    /// As for [`PoisonChecker::check`](super::PoisonChecker::check), whose tokens are at `tokens`.
    pub(super) unsafe fn check(
        &self,
        tokens: *mut Token,
        check: Check<'_>,
        holds: bool,
        context: StreamContext<'_>,
    ) -> Result<()> {
        let (copy, len) = (self.shared.tokens().cast(), check.tokens * size_of::<Token>());
        let task = Task::Check {
            outputs: check.outputs.into(),
            tokens: check.tokens,
            error: check.error.expose_provenance(),
            running: check.running.expose_provenance(),
            // A caller that is blocked here gets the error itself.
            holds: holds && !self.blocks,
        };
        // SAFETY: both copies of the tokens have room for `MAX_TOKENS`, and only this stream uses
        // them meanwhile. The caller keeps the outputs and the error word valid.
        unsafe {
            context.copy(copy, tokens.cast(), len, CopyDirection::ToHost)?;
            self.launch(task, context)
        }
    }

    /// # Safety
    ///
    /// The memory that `task` refers to is valid, and otherwise unused, when the stream reaches it.
    unsafe fn launch(&self, task: Task, context: StreamContext<'_>) -> Result<()> {
        let StreamContext { current, stream, is_captured } = context;
        let job = Arc::new(Job { shared: Arc::clone(&self.shared), task, is_captured });
        if self.blocks {
            current.synchronize_stream(stream)?;
            // SAFETY: the stream has just been synchronised, so it no longer uses the task's
            // memory.
            unsafe { job.run(false) };
            return Ok(());
        }
        let data = if is_captured {
            lock(&self.captured).push(Arc::clone(&job));
            Arc::as_ptr(&job)
        } else {
            Arc::into_raw(job)
        };
        // SAFETY: the job lives until it has run, or if it is captured for as long as `self`.
        unsafe { current.launch_host_function(host_function, data.cast_mut().cast(), stream) }
    }
}

impl Drop for HostChecker {
    fn drop(&mut self) {
        // The last reference must not be a host function's, since dropping it calls the runtime.
        _ = self.shared.device.enter().and_then(|current| current.synchronize());
    }
}

/// # Safety
///
/// `data` is a job that [`HostChecker::launch`] enqueued, and its stream has reached it.
unsafe extern "C" fn host_function(data: *mut c_void) {
    let job = data.cast_const().cast::<Job>();
    // SAFETY: the job is alive. Unless it is captured, this is its one call, which owns it.
    unsafe {
        (*job).run(true);
        if !(*job).is_captured {
            drop(Arc::from_raw(job));
        }
    }
}

impl Job {
    /// Runs the task. `can_hold` is true in a host function, which can hold its stream.
    ///
    /// # Safety
    ///
    /// The stream has reached the job and is waiting, so nothing else uses the tokens or the
    /// outputs.
    unsafe fn run(&self, can_hold: bool) {
        let (shared, flags) = (&self.shared, &self.shared.flags);
        let (outputs, tokens, error, running, holds) = match self.task {
            Task::Check { ref outputs, tokens, error, running, holds } => {
                (outputs, tokens, error, running, holds)
            }
            // SAFETY: `HostChecker::begin` was given addresses of the host, which are still valid.
            Task::Begin(ref args) => return unsafe { replay::on_host::begin(args, flags) },
            Task::Stamp { ref specs, ranks } => {
                let (has_failed, sums) = (flags.has_failed(), &mut *lock(&shared.sums));
                for (at, spec) in specs.iter().enumerate() {
                    let token = spec.stamp(has_failed, sums, ranks as u64);
                    // SAFETY: there is room for `MAX_TOKENS`, and `specs` has no more.
                    unsafe { shared.tokens().add(at).write(token) };
                }
                return;
            }
        };
        // SAFETY: the stream has just copied that many tokens there.
        let token = |at| unsafe { shared.tokens().add(at).read() };
        let error = ptr::with_exposed_provenance::<AtomicU64>(error);
        // SAFETY: it is null, or an aligned word that is valid until the stream has passed this.
        let has_error = unsafe { error.as_ref() }.is_some_and(|word| word.load(SeqCst) != 0);
        // SAFETY: it is null, or an aligned word that is valid until the stream has passed this.
        if let Some(word) = unsafe { ptr::with_exposed_provenance::<AtomicU64>(running).as_ref() } {
            word.store(0, SeqCst);
        }
        let is_confirmed = (0..tokens).map(token).all(|it| it.value == it.expected);
        if is_confirmed && !has_error && !flags.has_failed() {
            return;
        }
        flags.fail_by(has_error);
        if !can_hold {
            // SAFETY: the stream is idle and this thread is the one that enqueues on it, so nothing
            // else uses the outputs.
            _ = unsafe { shared.poison(outputs, &AtomicBool::new(false), &shared.stream) };
            return;
        }
        // SAFETY: this does not return while the other thread may write the outputs.
        if !unsafe { shared.poison_on_thread(outputs) } || holds {
            poll(|_| flags.hold().then_some(()));
        }
    }
}

impl Shared {
    fn tokens(&self) -> *mut Token {
        self.tokens.as_ref().map_or(ptr::null_mut(), PinnedMemory::as_ptr).cast()
    }

    /// Returns whether the outputs were poisoned. It gives up only once the error has been
    /// reported.
    ///
    /// # Safety
    ///
    /// The outputs are valid, and unused by anything else, until this returns.
    unsafe fn poison_on_thread(self: &Arc<Self>, outputs: &Arc<[DeviceOutput]>) -> bool {
        if self.has_given_up.load(SeqCst) {
            return false;
        }
        let (is_taken, (sender, outcomes)) = (Arc::new(AtomicBool::new(false)), mpsc::channel());
        let attempt = |number: u32| {
            let (shared, outputs) = (Arc::clone(self), Arc::clone(outputs));
            let (is_taken, sender) = (Arc::clone(&is_taken), sender.clone());
            process::spawn("iccl-poison", move || {
                let Ok(current) = shared.device.enter() else { return };
                current.ignore_captures();
                // Destroying it may wait for the stream that is held, so that follows the outcome.
                let Ok(created) = (number > 0).then(|| OwnedStream::new(&current)).transpose()
                else {
                    return;
                };
                let stream = created.as_ref().unwrap_or(&shared.stream);
                // SAFETY: if this thread sets `is_taken`, the loop below waits for its outcome, and
                // the outputs stay valid until then.
                if let Ok(Some(outcome)) = unsafe { shared.poison(&outputs, &is_taken, stream) } {
                    _ = sender.send(outcome.is_ok());
                }
            })
        };
        let mut attempts = 0;
        let is_poisoned = poll(|waited| {
            if let Ok(is_poisoned) = outcomes.try_recv() {
                return Some(is_poisoned);
            }
            let is_due = attempts < ATTEMPTS && waited >= attempts * ATTEMPT_INTERVAL;
            if is_due && !is_taken.load(SeqCst) {
                _ = attempt(attempts);
                attempts += 1;
            }
            let is_released = waited >= STUCK_TIMEOUT && self.flags.hold();
            let gives_up = is_released && !is_taken.swap(true, SeqCst);
            self.has_given_up.fetch_or(gives_up, SeqCst);
            gives_up.then_some(false)
        });
        self.flags.end_hold();
        is_poisoned
    }

    /// Fills `outputs` with 0xFF and returns the outcome, or returns `None` if another thread sets
    /// `is_taken` first.
    ///
    /// # Safety
    ///
    /// Unless that happens, the outputs are valid and unused by anything else until this returns.
    unsafe fn poison(
        &self,
        outputs: &[DeviceOutput],
        is_taken: &AtomicBool,
        stream: &OwnedStream,
    ) -> Result<Option<Result<()>>> {
        let current = &self.device.enter()?;
        // SAFETY: `stream` is borrowed for every use of `context`.
        let stream = unsafe { stream.get() };
        let context = StreamContext { current, stream, is_captured: false };
        // Test the stream first: a copy stuck behind the held stream would overwrite the output
        // after the program has moved on.
        // SAFETY: `self` owns both buffers, and each has at least one byte.
        unsafe {
            context.copy(self.test_byte.as_ptr(), self.pattern.as_ptr(), 1, CopyDirection::ToDevice)
        }?;
        current.synchronize_stream(context.stream)?;
        if is_taken.swap(true, SeqCst) {
            return Ok(None);
        }
        let queued = outputs.iter().try_for_each(|&DeviceOutput { address, len, .. }| {
            let (first, mut done) = (ptr::without_provenance_mut::<u8>(address), 0);
            while done < len {
                let (from, max_len, direction) = if done == 0 {
                    (self.pattern.as_ptr(), PATTERN_BYTES, CopyDirection::ToDevice)
                } else {
                    (first, done, CopyDirection::WithinDevice)
                };
                let step = max_len.min(len - done);
                // SAFETY: the target lies in the output, behind the bytes that are read.
                unsafe { context.copy(first.wrapping_add(done), from, step, direction) }?;
                done += step;
            }
            Ok(())
        });
        Ok(Some(queued.and(current.synchronize_stream(context.stream))))
    }
}
