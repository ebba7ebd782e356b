//! How a task or a thread is told that a request has ended.

use std::sync::{Arc, Mutex};
use std::task::Waker;

use crate::lock;

/// One wait for one or more requests, on any communicators. It lasts until this is dropped.
///
/// A waker may run any code, even when it is only dropped. So backends keep only `Weak` references
/// to a watcher, and upgrade them only where they hold no lock.
#[derive(Debug)]
pub struct Watcher {
    waker: Mutex<Option<Waker>>,
    has_deadline: bool,
}

impl Watcher {
    /// Begins a wait. If it `has_deadline` of its own, it does not count towards the timeout of a
    /// send or a receive.
    pub fn new(has_deadline: bool) -> Arc<Self> {
        Arc::new(Self { waker: Mutex::new(None), has_deadline })
    }

    /// Whether the wait ends by itself.
    pub fn has_deadline(&self) -> bool {
        self.has_deadline
    }

    /// Sets the waker for the next [`Self::wake`]. Call this before each look at the requests, so
    /// that no wake-up is lost.
    pub fn arm(&self, waker: &Waker) {
        let waker = waker.clone();
        let replaced = lock(&self.waker).replace(waker);
        drop(replaced);
    }

    /// Calls the waker, unless that has been done since [`Self::arm`]. The caller holds no lock.
    pub fn wake(&self) {
        let waker = lock(&self.waker).take();
        if let Some(waker) = waker {
            waker.wake();
        }
    }
}
