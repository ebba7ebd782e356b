//! The engine implements the stand-ins, which are fake vendor libraries for tests. Each vendor in a
//! process loads its own copy of it.

mod acl;
mod argument;
mod capture;
mod ccl;
mod copy;
mod counters;
mod device;
mod error;
mod event_nodes;
mod host_function;
mod ipc;
mod kernel;
mod memory;
mod number;
mod options;
mod poison;
mod queue;
mod reduce;
mod replay;
mod runtime;
mod scale;
#[path = "../src/slots.rs"]
mod slots;
mod state;
mod stream;
mod sys;
mod value;
#[path = "../src/vendor.rs"]
#[allow(unreachable_pub, reason = "the generator exports it")]
mod vendor;

use std::ffi::{CStr, c_char};

use argument::Arguments;

/// Handles a call of `symbol`, and returns its result: a code, or the address of a string.
///
/// # Safety
///
/// `symbol` and `entry` are C strings. `arguments` points to what `symbol` was given, followed by
/// zeros, and those that are host addresses are null or as valid as the vendor demands.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn standin_call(
    vendor: u32,
    symbol: *const c_char,
    entry: *const c_char,
    arguments: *const (),
) -> u64 {
    // SAFETY: the generated C stub passes two string literals and an array of twelve words.
    let (symbol, entry, arguments) = unsafe {
        (CStr::from_ptr(symbol), CStr::from_ptr(entry), arguments.cast::<Arguments>().read())
    };
    let (symbol, entry) = (symbol.to_str().unwrap(), entry.to_str().unwrap());
    let options = options::load(vendor::Vendor::ALL[vendor as usize]);
    counters::open();
    if let Some(&code) = options.failing.get(symbol) {
        return code as u64;
    }
    match entry.strip_prefix("ccl.") {
        Some(entry) => ccl::serve(symbol, entry, arguments),
        None if options.vendor == vendor::Vendor::Ascend => acl::serve(symbol, entry, arguments),
        None => runtime::serve(symbol, entry, arguments),
    }
}
