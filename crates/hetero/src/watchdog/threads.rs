//! The two threads that monitor a device's calls, since no caller may be waiting for them.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use iccl_core::Result;
use iccl_core::clock::Stopwatch;
use iccl_native::{DeviceWait, DeviceWork};
use iccl_os::process;

use super::BatchInfo;
use crate::dispatch::submit::Dispatcher;
use crate::rank::DeviceState;
use crate::replay::ReplayProgress;

const TICK: Duration = Duration::from_millis(50);

/// The number of ticks with a driver error after which the communicator fails. The driver also
/// returns errors while a process exits normally.
const MAX_DRIVER_ERRORS: u64 = 10;

/// How long a stream is held for a program that does not ask for the error. That program is taken
/// to be waiting for the stream.
const REPORT_TIMEOUT: Duration = Duration::from_secs(5);

/// `iccl-events` asks the driver which batches are complete, and may get stuck behind a `cudaFree`
/// that waits for the streams. `iccl-watchdog` never asks it, and so can always release them.
pub(crate) struct DeviceWatchdog {
    closing: Arc<AtomicBool>,
    threads: Vec<JoinHandle<()>>,
}

impl DeviceWatchdog {
    pub(crate) fn start(dispatcher: &Arc<Dispatcher>) -> Result<Self> {
        let mut watchdog = Self { closing: Arc::default(), threads: Vec::new() };
        let mut spawn = |name, body: fn(&Dispatcher, &AtomicBool)| {
            let (dispatcher, closing) = (Arc::clone(dispatcher), Arc::clone(&watchdog.closing));
            watchdog.threads.push(process::spawn(name, move || body(&dispatcher, &closing))?);
            Result::<()>::Ok(())
        };
        spawn("iccl-events", poll_events)?;
        if dispatcher.rank.device_state.is_some() {
            dispatcher.rank.service().heartbeat();
            spawn("iccl-watchdog", check_progress)?;
        }
        Ok(watchdog)
    }

    /// Makes the threads check now, without waiting for the next tick.
    pub(crate) fn wake(&self) {
        for thread in &self.threads {
            thread.thread().unpark();
        }
    }

    /// Like [`Self::wake`], for `iccl-events` alone.
    pub(crate) fn poll_events_now(&self) {
        self.threads.first().inspect(|thread| thread.thread().unpark());
    }
}

impl Drop for DeviceWatchdog {
    fn drop(&mut self) {
        self.closing.store(true, Release);
        self.wake();
        for thread in self.threads.drain(..) {
            _ = thread.join();
        }
    }
}

/// Calls `check` at every tick until it fails, and once more when closing. An unpark ends `sleep`.
fn every_tick(
    closing: &AtomicBool,
    sleep: impl Fn(Duration),
    mut check: impl FnMut() -> Result<()>,
) -> Result<()> {
    while !closing.load(Acquire) {
        sleep(TICK);
        check()?;
    }
    Ok(())
}

/// Times the batch that is running and looks for failures. After one, it releases the streams, aborts
/// the vendor library, and calls the language binding's hook if a stream stays held.
fn check_progress(dispatcher @ Dispatcher { rank, .. }: &Dispatcher, closing: &AtomicBool) {
    let Some(device_state) = &rank.device_state else { return };
    let alone = [rank.number()];
    let mut last_state = None;
    let mut stalled = Stopwatch::start();
    let members = if rank.island().is_empty() { &alone } else { rank.island() };
    let outcome = every_tick(closing, thread::park_timeout, || {
        rank.service().heartbeat();
        rank.status()?;
        dispatcher.wake_all_if_reaping();
        let (replays, oldest) = (&device_state.replays, device_state.events.oldest());
        replays.publish(rank.service());
        let ReplayProgress { started, collectives, running } = replays.words.progress();
        let number = oldest.as_ref().map(|it| it.0).filter(|_| running.is_none());
        // A replay that is running comes before every ordinary batch that has yet to pass.
        let (work, peer, calls, timeout) = match (running, oldest) {
            (Some((call, peer)), _) => (DeviceWork::ReplayedCall(call), peer, collectives, None),
            (None, Some((_, BatchInfo { call, peer, calls, timeout, .. }))) => {
                (DeviceWork::Call(call), peer, calls, timeout)
            }
            (None, None) if replays.order.is_awaited() => (DeviceWork::Replay, None, 0, None),
            (None, None) => {
                last_state = None;
                return Ok(());
            }
        };
        let begun = rank.host_calls_begun.load(Relaxed);
        let finished = rank.host_calls_finished.load(Relaxed);
        // A call to the host backend has its own deadline, and can better name the rank at fault.
        let state = Some((number, started, running.is_some(), finished));
        if begun != finished || last_state != state {
            last_state = state;
            stalled = Stopwatch::start();
        }
        rank.service().check_device_wait(&DeviceWait {
            work,
            peer,
            calls,
            members,
            waited: stalled.elapsed(),
            timeout: timeout.as_ref(),
        })
    });
    let Err(error) = outcome.and_then(|()| rank.service().check()) else { return };
    let failure = rank.fail(error);
    // `iccl-events` may be stuck until a watcher has been given the error.
    dispatcher.wake_ended();
    if let Some(library) = rank.library() {
        library.comms.abort();
    }
    let Some(on_unreported) = rank.settings.device.on_unreported_error else { return };
    let mut held = Stopwatch::start();
    _ = every_tick(closing, thread::park_timeout, || {
        if !rank.flags.is_holding() {
            held = Stopwatch::start();
        } else if held.elapsed() >= REPORT_TIMEOUT {
            on_unreported(&failure);
        }
        Ok(())
    });
}

/// Retires the batches that the streams have passed, has their watchers woken, and frees the buffers
/// of detached ones.
fn poll_events(dispatcher: &Dispatcher, closing: &AtomicBool) {
    let (rank, mut driver_errors) = (&dispatcher.rank, 0);
    let check = |device_state: &DeviceState| {
        let current = device_state.device.enter()?;
        current.ignore_captures();
        device_state.replays.order.answer_exit(&current);
        device_state.events.is_complete(&current, u64::MAX)
    };
    let sleep = |tick| dispatcher.poll_watched(tick);
    _ = every_tick(closing, sleep, || {
        if let Some(Err(error)) = rank.device_state.as_ref().map(check) {
            driver_errors += 1;
            if driver_errors == MAX_DRIVER_ERRORS {
                rank.fail(error);
            }
        }
        // A CPU rank has no `iccl-watchdog` thread to set the node's failure flag.
        if rank.device_state.is_none()
            && let Err(error) = rank.service().check()
        {
            rank.fail(error);
        }
        dispatcher.count_retired();
        dispatcher.reap_detached();
        Ok(())
    });
}
