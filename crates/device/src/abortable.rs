//! A stream whose work can be aborted without touching the program's streams.
//!
//! Ascend's collective library has no abort. Its runtime can abort a stream, but that drops all the
//! stream's work, which on the program's stream would include our poison check. And a stream that
//! waits for an event of the aborted one may wait forever. So the library gets a stream of its own,
//! and the program's stream waits for a counter in device memory, which we can raise after an abort.

use std::ffi::c_uint;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, Weak};

use iccl_core::{Result, Stream, lock};
use iccl_os::idle::poll_uninterruptible;
use iccl_os::process::PerProcess;

use crate::abi::{StreamControl, call};
use crate::memory::unsupported;
use crate::{Device, DeviceGuard, DeviceMemory, Event, OwnedStream};

const AT_LEAST: c_uint = 0;
const STOP_ON_FAILURE: u64 = 1;
/// More than any count, in a comparison that wraps around.
const RELEASED: u64 = 1 << 62;

/// The process's abortable streams.
static STREAMS: PerProcess<Mutex<Streams>> = PerProcess::new();

type Streams = Vec<(Device, Weak<Progress>)>;

/// What other threads can see of an [`AbortableStream`].
struct Progress {
    /// Follows its latest part.
    end: Event,
    is_aborted: AtomicBool,
    is_released: AtomicBool,
}

/// A stream that runs parts of other streams' work. Dropping it waits for the whole device.
pub struct AbortableStream {
    /// It is dropped before anything waits for the device.
    progress: Arc<Progress>,
    /// The number of parts that are complete. Dropping it waits for the stream.
    counter: DeviceMemory,
    parts: AtomicU64,
    stream: OwnedStream,
    /// For [`Self::release_early`]. It may not be possible to create a stream by then.
    spare: OwnedStream,
    start: Event,
    control: &'static StreamControl,
}

impl AbortableStream {
    /// A new stream. A task that fails stops it, and by the runtime's rule the device's other
    /// streams too. Otherwise it would raise the counter as if the task had succeeded.
    pub fn new(current: &DeviceGuard) -> Result<Self> {
        let this = Self::continuing_on_failure(current)?;
        let stream = this.stream().as_raw();
        // SAFETY: `this` owns the stream.
        current.check(unsafe { call!(this.control.set_failure_mode, stream, STOP_ON_FAILURE) })?;
        Ok(this)
    }

    fn continuing_on_failure(current: &DeviceGuard) -> Result<Self> {
        let control = current.vendor_api().stream_control();
        let (is_aborted, is_released) = Default::default();
        let progress = Arc::new(Progress { end: Event::new(current)?, is_aborted, is_released });
        let mut streams = lock(STREAMS.get());
        streams.retain(|(_, progress)| progress.strong_count() > 0);
        streams.push((current.device, Arc::downgrade(&progress)));
        drop(streams);
        let this = Self {
            progress,
            control: control.ok_or_else(|| unsupported(current.device, "abort a stream"))?,
            counter: DeviceMemory::new(current, size_of::<u64>())?,
            parts: AtomicU64::new(0),
            stream: OwnedStream::new(current)?,
            spare: OwnedStream::new(current)?,
            start: Event::new(current)?,
        };
        this.write(current, 0, this.stream())?;
        current.synchronize_stream(this.stream()).map(|()| this)
    }

    /// Lets `enqueue` put work on this stream, as if it were on `outer`. Only one thread at a time
    /// may call this, and `enqueue` must not keep the stream. After an error, `outer` may wait until
    /// [`Self::release`].
    pub fn run(
        &self,
        current: &DeviceGuard,
        outer: Stream,
        enqueue: impl FnOnce(Stream) -> Result<()>,
    ) -> Result<()> {
        self.start.record(current, outer)?;
        self.start.make_stream_wait(current, self.stream())?;
        let part = self.parts.fetch_add(1, Relaxed) + 1;
        let enqueued =
            enqueue(self.stream()).and_then(|()| self.write(current, part, self.stream()));
        let enqueued = enqueued.and(self.progress.end.record(current, self.stream()));
        // This comes even after an error, since some of the work may be using the buffers.
        // SAFETY: the counter is an aligned word that lives until the device is idle, and a `Stream`
        // has a valid handle.
        let waited =
            unsafe { call!(self.control.wait, self.word(), part, AT_LEAST, outer.as_raw()) };
        enqueued.and(current.check(waited))
    }

    /// Blocks until this stream is idle.
    pub fn synchronize(&self, current: &DeviceGuard) -> Result<()> {
        current.synchronize_stream(self.stream())
    }

    /// Stops the work that is running, and drops what is enqueued. [`Self::release`] must follow.
    pub fn abort(&self, current: &DeviceGuard) -> Result<()> {
        self.progress.is_aborted.store(true, SeqCst);
        // SAFETY: `self` owns the stream.
        current.check(unsafe { call!(self.control.abort, self.stream().as_raw()) })
    }

    /// Lets all outer streams go on, after the last [`Self::run`] and an abort.
    pub fn release(&self, current: &DeviceGuard) -> Result<()> {
        let written = self.write(current, RELEASED, self.stream());
        self.progress.is_released.store(true, SeqCst);
        written
    }

    /// Lets the outer streams go on while this one may still be running, because its abort is
    /// waiting for them.
    pub fn release_early(&self, current: &DeviceGuard) -> Result<()> {
        // SAFETY: the handle is used only while `self` is borrowed.
        self.write(current, RELEASED, unsafe { self.spare.get() })
    }

    /// `stream` is one of the two that `self` owns.
    fn write(&self, current: &DeviceGuard, count: u64, stream: Stream) -> Result<()> {
        // SAFETY: a `Stream` has a valid handle, and `self` owns an aligned word that lives until
        // the device is idle.
        current.check(unsafe { call!(self.control.write, self.word(), count, 0, stream.as_raw()) })
    }

    fn word(&self) -> *mut u64 {
        self.counter.as_ptr().cast()
    }

    fn stream(&self) -> Stream {
        // SAFETY: it is used only while `self` is borrowed.
        unsafe { self.stream.get() }
    }
}

impl DeviceGuard {
    /// Waits until this device's abortable streams are idle or released. Synchronising the device
    /// before then would keep them from being aborted.
    pub(crate) fn wait_for_abortable_streams(&self) {
        let streams = lock(STREAMS.get());
        let own = streams.iter().filter(|(device, _)| *device == self.device);
        let own = Vec::from_iter(own.filter_map(|(_, progress)| progress.upgrade()));
        drop(streams);
        for Progress { end, is_aborted, is_released } in own.iter().map(Arc::as_ref) {
            // An abort may complete the event, so that is read first.
            let is_idle = || end.is_complete(self).unwrap_or(true) && !is_aborted.load(SeqCst);
            poll_uninterruptible(|_| (is_released.load(SeqCst) || is_idle()).then_some(()));
        }
    }

    /// Whether an [`AbortableStream`] works. A device may lack what its runtime has, so the first
    /// call tries one, and waits for the device.
    pub fn can_abort_streams(&self) -> bool {
        let attempt = || {
            let (inner, outer) =
                (AbortableStream::continuing_on_failure(self)?, OwnedStream::new(self)?);
            // SAFETY: `outer` outlives both uses.
            let stream = unsafe { outer.get() };
            inner.run(self, stream, |_| Ok(())).inspect_err(|_| _ = inner.release(self))?;
            self.synchronize_stream(stream)?;
            inner.abort(self).and(inner.release(self))
        };
        let log = |error: &_| tracing::debug!(%error, "streams cannot be aborted");
        *self.device.data.can_abort_streams.get_or_init(|| attempt().inspect_err(log).is_ok())
    }
}
