//! The watchers that wait for a proxy or a stream. A device cannot wake a thread, so the thread that
//! polls events looks at their batches, the more often the shorter they have waited.

use std::collections::HashMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use iccl_core::{RequestId, Watcher, lock};
use iccl_os::Backoff;

use crate::dispatch::submit::Dispatcher;
use crate::dispatch::work::Work;
use crate::unordered::Message;

const BACKOFF: Backoff = Backoff::new(16, Duration::from_micros(20), Duration::from_millis(2));

/// By the request's id and the watcher's address.
pub(crate) type Watches = HashMap<(usize, usize), Watch>;

/// A watcher, and the parts of a [`Work`] that the host backend does not cover.
pub(crate) struct Watch {
    watcher: Weak<Watcher>,
    since: Instant,
    collective_job: u64,
    message_job: u64,
    on_device: Option<u64>,
    /// The receives to upload, until their streams have been seen to reach them. They are weak,
    /// since dropping a message calls the driver.
    uploads: Vec<Weak<Message>>,
}

impl Watch {
    pub(crate) fn new(work: &Work, watcher: &Arc<Watcher>) -> Self {
        let &Work { collective_job, message_job, on_device, .. } = work;
        let (watcher, since) = (Arc::downgrade(watcher), Instant::now());
        let uploads = work.uploads().map(Arc::downgrade).collect();
        Self { watcher, since, collective_job, message_job, on_device, uploads }
    }
}

impl Dispatcher {
    /// Adds `watch`, and returns whether the communicator has failed, which may not wake it.
    pub(crate) fn watch(&self, request_id: &RequestId, watch: Watch) -> bool {
        lock(&self.watches).entry((request_id.0, watch.watcher.as_ptr().addr())).or_insert(watch);
        self.has_failed()
    }

    /// Sleeps for at most about `tick`, and meanwhile polls the watched batches. This calls the
    /// driver.
    pub(crate) fn poll_watched(&self, tick: Duration) {
        let start = Instant::now();
        if lock(&self.watches).is_empty() {
            thread::park_timeout(tick);
        }
        while start.elapsed() < tick && !lock(&self.watches).is_empty() {
            // A driver that keeps failing is noticed at the ticks.
            _ = self.retire_passed();
            self.poll_uploads();
            if let Some(waited) = self.wake_ended() {
                thread::park_timeout(BACKOFF.after(waited));
            }
        }
    }

    /// Clears the uploads of each watch whose streams have reached them all. This calls the driver,
    /// and so holds no lock meanwhile.
    fn poll_uploads(&self) {
        let watches = lock(&self.watches);
        let waiting = watches.iter().filter(|(_, watch)| !watch.uploads.is_empty());
        let waiting = Vec::from_iter(waiting.map(|(&key, watch)| (key, watch.uploads.clone())));
        drop(watches);
        for (key, uploads) in waiting {
            if !uploads.iter().filter_map(Weak::upgrade).any(|it| it.is_behind_stream(&self.rank))
                && let Some(watch) = lock(&self.watches).get_mut(&key)
            {
                watch.uploads.clear();
            }
        }
    }

    /// Has all watchers woken to test their own batches, if `iccl-events` is freeing buffers. That
    /// may wait for a stream, which waits for what a task does once it has been woken.
    pub(crate) fn wake_all_if_reaping(&self) {
        if !self.is_reaping.load(Relaxed) {
            return;
        }
        let watchers = Vec::from_iter(lock(&self.watches).drain().map(|(_, watch)| watch.watcher));
        if !watchers.is_empty() {
            self.rank.service().wake(watchers);
        }
    }

    /// Has the watchers woken whose batches have been seen to end, and returns the shortest time for
    /// which another has waited. This does not call the driver.
    pub(crate) fn wake_ended(&self) -> Option<Duration> {
        let mut watches = lock(&self.watches);
        // This is read under the lock, so that it is no older than any watch.
        let oldest = self.rank.device_state.as_ref().and_then(|it| Some(it.events.oldest()?.0));
        let has_failed = self.has_failed();
        let has_ended = |watch: &Watch| {
            self.collectives.has_finished(watch.collective_job)
                && self.messages.has_finished(watch.message_job)
                && watch.uploads.is_empty()
                && watch.on_device.zip(oldest).is_none_or(|(number, oldest)| number < oldest)
        };
        watches.retain(|_, watch| watch.watcher.strong_count() > 0);
        let ended = watches.extract_if(|_, watch| has_failed || has_ended(watch));
        let ended = Vec::from_iter(ended.map(|(_, watch)| watch.watcher));
        let latest = watches.values().map(|watch| watch.since).max();
        drop(watches);
        if !ended.is_empty() {
            self.rank.service().wake(ended);
        }
        latest.map(|since| since.elapsed())
    }
}
