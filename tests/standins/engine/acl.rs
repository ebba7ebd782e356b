//! The entry points and the rules that are Ascend's own, from `acl_rt.h` and the runtime's manual.

use std::cell::{Cell, RefCell};
use std::ffi::CString;
use std::ptr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};

use crate::argument::{Argument, Arguments};
use crate::copy::{WITHIN, copy, direction};
use crate::error::*;
use crate::memory::Origin;
use crate::queue::{Mark, Queue};
use crate::state::{State, state};
use crate::stream::{Point, Target};
use crate::{ccl, device, host_function, runtime};

const REPEAT_INITIALIZE: i32 = 100_002;
const STREAM_ABORT: i32 = 107_023;
const EVENT_SYNC: u64 = 1;
const COPY_ALIGNMENT: usize = 64;

/// Held while the device is synchronised, and while a stream is created, aborted or destroyed.
static STREAM_LIST: Mutex<()> = Mutex::new(());
/// The streams whose aborts have begun.
static ABORTING: Mutex<Vec<Arc<Queue>>> = Mutex::new(Vec::new());

thread_local! {
    static REASON: Cell<Option<&'static str>> = const { Cell::new(None) };
    /// The caller may read it until it asks again.
    static MESSAGE: RefCell<Option<CString>> = const { RefCell::new(None) };
}

pub(crate) fn serve(symbol: &str, entry: &str, arguments: Arguments) -> u64 {
    let outcome = match entry {
        "acl.take_message" => {
            MESSAGE.set(REASON.take().map(|reason| CString::new(reason).unwrap()));
            return MESSAGE.with_borrow(|it| it.as_ref().map_or(ptr::null(), |it| it.as_ptr()))
                as u64;
        }
        "acl.init" => init(arguments[0]),
        _ => device::require_init().and_then(|()| dispatch(entry, arguments)),
    };
    let Err(ApiError(code, reason)) = outcome else { return 0 };
    log_error(symbol, reason);
    REASON.set(Some(reason).filter(|it| !it.is_empty()));
    match code {
        REPEAT_INITIALIZE | STREAM_ABORT => code as u64,
        UNINITIALISED => 100_001,
        VALUE => 107_000,
        DEVICE => 107_001,
        CONTEXT => 107_002,
        HANDLE => 107_003,
        MEMORY => 207_001,
        NO_DEVICE => 207_004,
        _ => 507_000,
    }
}

fn init(configuration: Argument) -> Outcome {
    static IS_DONE: AtomicBool = AtomicBool::new(false);
    require(configuration.word() == 0, VALUE, "a configuration is not modelled")?;
    device::init(0)?;
    require(!IS_DONE.swap(true, SeqCst), REPEAT_INITIALIZE, "")
}

fn dispatch(entry: &str, arguments: Arguments) -> Outcome {
    let [first, second, third, ..] = arguments;
    let [a, b, c, d, e, f, ..] = arguments.map(Argument::word);
    host_function::require_other_thread()?;
    match entry {
        "device_count" | "set_device" | "exchange_capture_mode" => {
            return runtime::serve_blocking(entry, arguments);
        }
        "acl.uuid" => return second.put(device::uuid(a)?),
        "acl.bus_id" => return second.put_all(device::bus_id(a, third.int())?.as_bytes()),
        "acl.get_context" => {
            // Asking is no mistake, so there is no reason to print.
            let device = device::current().or(Err(ApiError(CONTEXT, "")))?;
            return first.put(device::context(device)?);
        }
        "acl.set_context" => {
            return require(a != 0, VALUE, "the context is null")
                .and_then(|()| device::set_context(a));
        }
        _ => device::current()?,
    };
    match entry {
        "acl.allocate" => {
            require(c <= 2, VALUE, "the policy is not modelled")?;
            first.put(state().allocate(Origin::Allocated, b, 0)?)
        }
        "acl.pointer_attributes" => {
            let [kind, device] = runtime::describe(&state(), a)?;
            second.put([device.max(0), kind, 4096, 0, 0, 0, 0])
        }
        "acl.copy" => {
            let direction = direction(e as i32)?;
            require(d <= b, VALUE, "the copy is longer than its destination")?;
            let is_aligned = direction != WITHIN || (a | c).is_multiple_of(COPY_ALIGNMENT);
            require(is_aligned, VALUE, "a copy within the device is not aligned to 64 bytes")?;
            copy(a, c, d, direction, Some(f))
        }
        "acl.query_event" => match Target::Event(a).query() {
            Err(ApiError(NOT_READY, _)) => second.put(0_i32),
            outcome => outcome.and_then(|()| second.put(1_i32)),
        },
        "acl.wait_event" => state().wait_for_sync_event(a, b),
        "acl.wait_value" => {
            let mut state = state();
            state.require_device_word(a).and_then(|()| state.wait_value(d, a, b, c))
        }
        "acl.write_value" => {
            let mut state = state();
            require(c == 0, VALUE, "unknown flags")?;
            state.require_device_word(a).and_then(|()| state.write_value(d, a, b, 0, false))
        }
        "synchronize_device" => {
            let _list = STREAM_LIST.lock().unwrap();
            let is_aborting = |end: &Mark| ABORTING.lock().unwrap().iter().any(|it| end.is_of(it));
            let ends = Target::Device.marks()?;
            require(ends.iter().all(|end| end.wait_unless(|| is_aborting(end))), STREAM_ABORT, "")?;
            require_health()
        }
        "create_queue" => {
            let _list = STREAM_LIST.lock().unwrap();
            let mut state = state();
            let stream = state.create_stream(crate::stream::NON_BLOCKING)?;
            state.streams.get(stream)?.queue.skip_failures(true);
            first.put(stream)
        }
        "acl.set_failure_mode" => {
            require(b <= 1, VALUE, "unknown mode")?;
            let mut state = state();
            let key = state.current_stream(a)?;
            state.streams.get(key).map(|stream| stream.queue.skip_failures(b == 0))
        }
        "acl.abort_stream" => {
            let key = state().current_stream(a)?;
            let queue = state().streams.get(key)?.queue.clone();
            ABORTING.lock().unwrap().push(queue.clone());
            let _list = STREAM_LIST.lock().unwrap();
            let end = queue.abort();
            ccl::stop_calls_on(&queue);
            end.wait();
            ABORTING.lock().unwrap().retain(|it| !Arc::ptr_eq(it, &queue));
            Ok(())
        }
        "acl.destroy_stream" => {
            state().current_stream(a)?;
            Target::Stream(a).synchronize()?;
            let _list = STREAM_LIST.lock().unwrap();
            state().destroy_stream(a)
        }
        _ => runtime::serve_blocking(entry, arguments),
    }
}

impl State {
    fn require_device_word(&self, address: usize) -> Outcome {
        let word = self.span(device::current()?, address, 8)?;
        require(word.is_on_device(), VALUE, "the word is not on the device")
    }

    fn wait_for_sync_event(&mut self, stream: usize, handle: usize) -> Outcome {
        let (key, event) = (self.current_stream(stream)?, self.events.get(handle)?);
        require(event.flags & EVENT_SYNC != 0, VALUE, "the event lacks ACL_EVENT_SYNC")?;
        match event.point.clone() {
            Some(Point::Live(mark)) if self.streams.get(key)?.position.is_none() => {
                self.submit(key, Arc::new(move || mark.wait_unless_aborted()))
            }
            _ => self.wait_event(stream, handle, 0),
        }
    }
}
