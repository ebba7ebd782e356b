//! Two threads that watch a device's calls, which no caller may be waiting for.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use iccl_bootstrap::process;
use iccl_core::Result;
use iccl_native::DeviceWait;

use super::Note;
use crate::fabric::Fabric;
use crate::rank::{Gear, Rank};

const TICK: Duration = Duration::from_millis(50);

type Duty = fn(&Rank, &Gear, &AtomicBool);

/// One thread asks the driver what the streams have passed, and may be stuck behind a `cudaFree`
/// that waits for those streams. The other never asks it, and so can always free them.
pub(crate) struct Sentinel {
    closing: Arc<AtomicBool>,
    threads: Vec<JoinHandle<()>>,
}

impl Sentinel {
    /// A CPU rank's has no threads.
    pub(crate) fn post(rank: &Arc<Rank>) -> Result<Self> {
        let mut sentinel = Self { closing: Arc::default(), threads: Vec::new() };
        let duties: [(_, Duty); 2] = [("iccl-sentinel", guard), ("iccl-ledger", keep_books)];
        for (name, duty) in duties.into_iter().filter(|_| rank.gear.is_some()) {
            let (rank, closing) = (Arc::clone(rank), Arc::clone(&sentinel.closing));
            let serve = move || rank.gear.iter().for_each(|gear| duty(&rank, gear, &closing));
            sentinel.threads.push(process::spawn(name, serve)?);
        }
        Ok(sentinel)
    }

    /// Has the threads look now.
    pub(crate) fn alert(&self) {
        self.threads.iter().for_each(|thread| thread.thread().unpark());
    }
}

impl Drop for Sentinel {
    fn drop(&mut self) {
        self.closing.store(true, Release);
        self.alert();
        self.threads.drain(..).for_each(|thread| _ = thread.join());
    }
}

/// Calls `look` at every tick until it fails, and once more when closing.
fn patrol(closing: &AtomicBool, mut look: impl FnMut() -> Result<()>) -> Result<()> {
    while !closing.load(Acquire) {
        thread::park_timeout(TICK);
        look()?;
    }
    Ok(())
}

fn guard(rank: &Rank, gear: &Gear, closing: &AtomicBool) {
    let (alone, mut moved) = ([rank.number()], (None, Instant::now()));
    let members = if rank.island().is_empty() { &alone } else { rank.island() };
    let verdict = patrol(closing, || {
        rank.status()?;
        let Some((number, Note { call, peer, calls })) = gear.ledger.oldest() else {
            return Ok(());
        };
        let [begun, ended] = rank.exchanges.each_ref().map(|count| count.load(Relaxed));
        // A call on the host has its own deadline, and knows better whom to blame.
        if begun != ended || moved.0 != Some((number, ended)) {
            moved = (Some((number, ended)), Instant::now());
        }
        rank.host.patrol_device(&DeviceWait {
            call,
            peer,
            calls,
            members,
            waited: moved.1.elapsed(),
        })
    });
    if let Err(error) = verdict.and_then(|()| rank.host.check()) {
        rank.fail(error);
        gear.fabric.iter().filter_map(Fabric::library).for_each(|library| library.comms.abort());
    }
}

fn keep_books(rank: &Rank, gear: &Gear, closing: &AtomicBool) {
    let verdict = gear.device.enter().and_then(|current| {
        current.ignore_captures();
        patrol(closing, || gear.ledger.has_passed(&current, u64::MAX).map(drop))
    });
    _ = verdict.map_err(|error| rank.fail(error));
}
