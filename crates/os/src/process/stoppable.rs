//! A thread that belongs to a value, and ends when that is dropped.

use std::os::unix::thread::JoinHandleExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::{JoinHandle, Thread};

use iccl_core::Result;

/// Tells a [`StoppableThread`] when to return.
#[derive(Default)]
pub struct StopFlag(AtomicBool);

impl StopFlag {
    /// Whether the thread has been asked to stop.
    #[inline]
    pub fn is_set(&self) -> bool {
        self.0.load(SeqCst)
    }
}

/// A named thread that is stopped and joined when this is dropped.
pub struct StoppableThread {
    stop_flag: Arc<StopFlag>,
    thread: Thread,
    handle: Option<JoinHandle<()>>,
}

impl StoppableThread {
    /// Starts a thread like [`spawn`](super::spawn). `work` must check the flag before it parks.
    pub fn spawn(name: &str, work: impl FnOnce(&StopFlag) + Send + 'static) -> Result<Self> {
        let stop_flag = Arc::<StopFlag>::default();
        let shared = Arc::clone(&stop_flag);
        let handle = super::spawn(name, move || work(&shared))?;
        Ok(Self { stop_flag, thread: handle.thread().clone(), handle: Some(handle) })
    }

    /// The thread, for others to unpark.
    pub fn thread(&self) -> &Thread {
        &self.thread
    }

    /// Sets the flag, unparks the thread and joins it. `wake` runs once the flag is set, and must
    /// end any other kind of sleep. If the thread itself calls this, it is detached instead.
    pub fn stop(&mut self, wake: impl FnOnce()) {
        let Some(handle) = self.handle.take() else { return };
        self.stop_flag.0.store(true, SeqCst);
        wake();
        self.thread.unpark();
        if handle.as_pthread_t() as usize != super::this_thread() {
            _ = handle.join();
        }
    }
}

impl Drop for StoppableThread {
    fn drop(&mut self) {
        self.stop(|| ());
    }
}
