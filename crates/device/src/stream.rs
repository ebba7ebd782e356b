//! Enqueues work on streams, and orders streams with events.
//!
//! Whoever creates a [`Stream`] guarantees that its handle is valid. The runtime checks that it
//! belongs to the current device.

use std::ffi::{c_uint, c_void};

use iccl_core::{Result, Stream};

use crate::abi::{CopyDirection, Handle, HostFunction, StreamMemOps, call};
use crate::memory::unsupported;
use crate::{Device, DeviceGuard, PinnedMemory};

pub(crate) const AT_LEAST: c_uint = 0;

/// A stream that does not synchronise with the default one.
pub struct OwnedStream {
    device: Device,
    stream: Stream,
}

/// A point in a stream.
pub struct Event {
    device: Device,
    pub(crate) handle: Handle,
}

// SAFETY: runtimes let any thread use an event.
unsafe impl Send for Event {}
// SAFETY: the handle never changes, and runtimes synchronise concurrent calls on an event.
unsafe impl Sync for Event {}

impl OwnedStream {
    /// A new stream.
    pub fn new(current: &DeviceGuard) -> Result<Self> {
        let handle = current.check(current.vendor_api().create_stream())?;
        // SAFETY: the stream was just created, and only `Self::get` hands it out, whose caller does
        // not use it after the drop.
        Ok(Self { device: current.device, stream: unsafe { Stream::from_raw(handle) } })
    }

    /// The stream.
    ///
    /// # Safety
    ///
    /// It is not used after `self` has been dropped.
    pub unsafe fn get(&self) -> Stream {
        self.stream
    }
}

impl Drop for OwnedStream {
    fn drop(&mut self) {
        let destroy = self.device.runtime.common.destroy_stream;
        // SAFETY: the stream is ours, and nobody uses it again.
        self.device.release(|| unsafe { call!(destroy, self.stream.as_raw()) });
    }
}

impl Event {
    /// Creates an event, which counts as complete until it is recorded.
    pub fn new(current: &DeviceGuard) -> Result<Self> {
        let handle = current.check(current.vendor_api().create_event())?;
        Ok(Self { device: current.device, handle })
    }

    /// Records the event after all the work that is on `stream` now.
    #[inline]
    pub fn record(&self, current: &DeviceGuard, stream: Stream) -> Result<()> {
        // SAFETY: `self` owns the event.
        unsafe { current.record_event(self.handle, stream) }
    }

    /// Makes `stream` wait for the event's latest recording.
    #[inline]
    pub fn make_stream_wait(&self, current: &DeviceGuard, stream: Stream) -> Result<()> {
        // SAFETY: `self` owns the event, and a `Stream` has a valid handle.
        current.check(unsafe { current.vendor_api().wait_for_event(stream.as_raw(), self.handle) })
    }

    /// Whether the stream has passed the event.
    pub fn is_complete(&self, current: &DeviceGuard) -> Result<bool> {
        // SAFETY: `self` owns the event.
        current.check(unsafe { current.vendor_api().is_complete(self.handle) })
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        let destroy = self.device.runtime.common.destroy_event;
        // SAFETY: the event is ours, and nobody uses it again.
        self.device.release(|| unsafe { call!(destroy, self.handle) });
    }
}

impl DeviceGuard {
    /// Enqueues a copy of `len` bytes.
    ///
    /// # Safety
    ///
    /// Both ranges are where `direction` says, do not overlap, and stay valid until the stream has
    /// passed the copy.
    #[inline]
    pub unsafe fn copy(
        &self,
        to: *mut u8,
        from: *const u8,
        len: usize,
        direction: CopyDirection,
        stream: Stream,
    ) -> Result<()> {
        if len == 0 {
            return Ok(());
        }
        // SAFETY: the caller passes disjoint ranges in the memory that `direction` names, and keeps
        // them valid until the stream has passed the copy.
        self.check(unsafe { self.vendor_api().copy(to, from, len, direction, stream.as_raw()) })
    }

    /// Blocks until `stream` is idle.
    pub fn synchronize_stream(&self, stream: Stream) -> Result<()> {
        // SAFETY: a `Stream` has a valid handle.
        self.check(unsafe { call!(self.device.runtime.common.synchronize_stream, stream.as_raw()) })
    }

    /// Records an event of the program's after all the work that is on `stream` now.
    ///
    /// # Safety
    ///
    /// `event` is a live event of this device.
    pub unsafe fn record_event(&self, event: *mut c_void, stream: Stream) -> Result<()> {
        // SAFETY: the caller passes a live event, and a `Stream` has a valid handle.
        self.check(unsafe { self.vendor_api().record(event, stream.as_raw()) })
    }

    /// Makes `later` wait for all the work that is on `earlier` now.
    pub fn order(&self, earlier: Stream, later: Stream) -> Result<()> {
        let event = Event::new(self)?;
        event.record(self, earlier)?;
        event.make_stream_wait(self, later)
    }

    /// The id of the graph capture that `stream` is in, if any.
    #[inline]
    pub fn capture(&self, stream: Stream) -> Result<Option<u64>> {
        // SAFETY: the handle is valid.
        self.check(unsafe { self.device.runtime.common.capture.of(stream.as_raw()) })
    }

    /// Whether the runtime has [`Self::launch_host_function`].
    pub fn has_host_functions(&self) -> bool {
        self.device.runtime.common.launch_host_function.is_some()
    }

    /// Makes a thread of the runtime call `function(data)` when `stream` reaches this point. The
    /// stream waits for it to return.
    ///
    /// # Safety
    ///
    /// That call is sound on any thread, and at each replay if the stream is being captured.
    pub unsafe fn launch_host_function(
        &self,
        function: HostFunction,
        data: *mut c_void,
        stream: Stream,
    ) -> Result<()> {
        let launch = self.device.runtime.common.launch_host_function;
        let launch = launch.ok_or_else(|| unsupported(self.device, "call a host function"))?;
        // SAFETY: a `Stream` has a valid handle, and the caller has made `function(data)` sound on
        // any thread and at every replay.
        self.check(unsafe { call!(launch, stream.as_raw(), function, data) })
    }

    /// Whether [`Self::wait_for_word`] and the writes of words work. A device may lack them even
    /// if its runtime has them, so the first call tries them, and waits for the device.
    pub fn has_stream_waits(&self) -> bool {
        let attempt = || -> Result<bool> {
            let (pinned, stream) = (PinnedMemory::new(self, 8)?, OwnedStream::new(self)?);
            let word = pinned.as_ptr().cast::<u64>();
            // SAFETY: the word is pinned and aligned, and is read once the stream is idle.
            unsafe {
                self.write_word(word, 1, stream.stream)?;
                self.wait_for_word(word, 1, stream.stream)?;
                self.write_low_half(word, 2, stream.stream)?;
                self.synchronize_stream(stream.stream)?;
                Ok(word.read_volatile() == 2)
            }
        };
        let log = |error: &_| tracing::debug!(%error, "no stream waits");
        *self
            .device
            .data
            .has_stream_waits
            .get_or_init(|| attempt().inspect_err(log).unwrap_or(false))
    }

    /// Makes `stream` wait until `word` is at least `value`.
    ///
    /// # Safety
    ///
    /// `word` is an aligned [device address](PinnedMemory::device_address) of memory that stays
    /// pinned until the stream has passed this. The host accesses it only atomically.
    pub unsafe fn wait_for_word(&self, word: *mut u64, value: u64, stream: Stream) -> Result<()> {
        let wait = self.stream_mem_ops()?.wait;
        // SAFETY: the caller keeps the aligned word pinned, and the host accesses it only
        // atomically.
        self.check(unsafe { call!(wait, stream.as_raw(), word, value, AT_LEAST) })
    }

    /// Enqueues a write of `word`, which becomes visible only after the stream's earlier work.
    ///
    /// # Safety
    ///
    /// As for [`Self::wait_for_word`].
    pub unsafe fn write_word(&self, word: *mut u64, value: u64, stream: Stream) -> Result<()> {
        let write = self.stream_mem_ops()?.write;
        // SAFETY: the caller keeps the aligned word pinned, and the host accesses it only
        // atomically.
        self.check(unsafe { call!(write, stream.as_raw(), word, value, 0) })
    }

    /// [`Self::write_word`] for the low half of `word`.
    ///
    /// # Safety
    ///
    /// As for [`Self::wait_for_word`].
    pub unsafe fn write_low_half(&self, word: *mut u64, value: u32, stream: Stream) -> Result<()> {
        let write = self.stream_mem_ops()?.write_half;
        // SAFETY: the caller keeps the aligned word pinned, and the host accesses it only
        // atomically. The low half comes first, since these devices' hosts are little-endian.
        self.check(unsafe { call!(write, stream.as_raw(), word.cast(), value, 0) })
    }

    fn stream_mem_ops(&self) -> Result<StreamMemOps> {
        let stream_mem_ops = self.device.runtime.common.stream_mem_ops;
        stream_mem_ops.ok_or_else(|| unsupported(self.device, "wait for a value or write one"))
    }
}
