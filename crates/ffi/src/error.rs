//! Turns an error or a panic into a result code and this thread's last error message.

use std::any::Any;
use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int};
use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::Status;

/// The result of a C function's body.
pub type Outcome<T = ()> = Result<T, CError>;

/// A result code, its message and its culprit. They are boxed, so that an [`Outcome`] is returned
/// in registers.
#[derive(Clone, Debug)]
pub struct CError(Box<(Status, String, Option<usize>)>);

/// `comm`'s names for arguments, and the header's where they differ.
const C_NAMES: &[(&str, &str)] = &[
    ("input", "sendbuff"),
    ("output", "recvbuff"),
    ("buffer", "buff"),
    ("blocks", "displs"),
    ("input_blocks", "sdispls"),
    ("output_blocks", "rdispls"),
    ("size", "nranks"),
    ("scale", "scalar"),
    ("excluded", "excludeRanksList"),
];

/// The size of the last error message, including its NUL. A longer message is truncated.
const MESSAGE_BYTES: usize = 2048;

thread_local! {
    // An array needs no destructor, so it still works in `atexit` handlers, and never moves.
    static LAST_ERROR: Cell<[u8; MESSAGE_BYTES]> = const { Cell::new([0; MESSAGE_BYTES]) };
    static LAST_CULPRIT: Cell<Option<usize>> = const { Cell::new(None) };
}

impl CError {
    /// An error that blames no rank.
    #[cold]
    pub fn new(code: Status, message: impl Display) -> Self {
        Self(Box::new((code, message.to_string(), None)))
    }

    /// Rejects the argument `name`. `problem` continues a sentence that starts with the name.
    #[cold]
    pub fn argument(name: &str, problem: impl Display) -> Self {
        Self::new(Status::INVALID_ARGUMENT, format_args!("`{name}` {problem}"))
    }

    /// Rejects a call that cannot be made now, or at all.
    #[cold]
    pub fn usage(message: impl Display) -> Self {
        Self::new(Status::INVALID_USAGE, message)
    }

    /// Converts `error`, and calls the argument that it rejects `name`.
    #[cold]
    pub fn renamed(error: &comm::Error, name: &str) -> Self {
        let rust_name = format!("`{}`", error.argument().unwrap_or(name));
        let message = error.to_string().replacen(&rust_name, &format!("`{name}`"), 1);
        Self::of(error, message)
    }

    #[cold]
    fn of(error: &comm::Error, message: String) -> Self {
        Self(Box::new((Status::of(error.kind()), message, error.culprit())))
    }

    #[cold]
    pub(crate) fn of_panic(payload: Box<dyn Any + Send>) -> Self {
        let text = payload.downcast_ref::<String>().map(String::as_str);
        let text = text.or(payload.downcast_ref::<&str>().copied()).unwrap_or("a panic");
        let message = format_args!("internal error, please report it: {text}");
        Self::new(Status::INTERNAL_ERROR, message)
    }

    /// Returns this error, with `context` in front of its message.
    #[cold]
    pub fn context(&self, context: impl Display) -> Self {
        let (code, message, culprit) = &*self.0;
        Self(Box::new((*code, format!("{context}: {message}"), *culprit)))
    }

    /// Makes this the thread's last error, and returns its code.
    #[cold]
    pub fn report(self) -> Status {
        let (code, message, culprit) = *self.0;
        // A program's first call may be the one that fails.
        _ = init_logging();
        // The log's rate limit is per call site. Two sites keep rejected calls from crowding out a
        // communicator's failure.
        if code == Status::INVALID_ARGUMENT || code == Status::INVALID_USAGE {
            tracing::error!(target: "infiniccl::rejected", "{message}");
        } else {
            tracing::error!("{message}");
        }
        set_last_error(&message);
        LAST_CULPRIT.set(culprit);
        code
    }
}

impl From<comm::Error> for CError {
    #[cold]
    fn from(error: comm::Error) -> Self {
        match C_NAMES.iter().find(|(rust_name, _)| error.argument() == Some(rust_name)) {
            Some((_, c_name)) => Self::renamed(&error, c_name),
            None => Self::of(&error, error.to_string()),
        }
    }
}

/// Starts the log, which by default shows each warning and failure once.
pub fn init_logging() -> comm::Result<()> {
    comm::init_logging_or(comm::ByDefault::WarningsAndFailures)
}

/// Makes `message` this thread's last error message.
pub fn set_last_error(message: &str) {
    let end = (0..MESSAGE_BYTES).rfind(|&end| message.is_char_boundary(end)).unwrap_or(0);
    let mut text = [0; MESSAGE_BYTES];
    text[..end].copy_from_slice(&message.as_bytes()[..end]);
    LAST_ERROR.set(text);
}

/// Returns a copy of this thread's last error message.
pub fn last_message() -> String {
    let text = LAST_ERROR.get();
    CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy().into_owned()
}

/// Returns this thread's last error message, at an address that stays valid as long as the thread.
pub fn last_error() -> *const c_char {
    LAST_ERROR.with(|text| text.as_ptr().cast_const().cast())
}

/// Returns the culprit of this thread's last error, or -1.
pub fn last_culprit() -> c_int {
    LAST_CULPRIT.get().map_or(-1, |rank| rank as c_int)
}

/// Runs `body`, and turns a panic into an error.
#[inline(always)]
pub fn catch_panic(body: impl FnOnce() -> Outcome) -> Outcome {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|panic| Err(CError::of_panic(panic)))
}

/// Runs `body` as the exported `function`.
#[inline(always)]
pub fn entry(function: &str, body: impl FnOnce() -> Outcome) -> Status {
    match catch_panic(body) {
        Ok(()) => Status::SUCCESS,
        Err(error) => error.context(function).report(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_an_internal_error() {
        assert_eq!(entry("f", || panic!("slot {}", 7)), Status::INTERNAL_ERROR);
        assert_eq!(last_message(), "f: internal error, please report it: slot 7");
    }

    #[test]
    fn a_long_message_is_cut_between_characters() {
        CError::usage("é".repeat(MESSAGE_BYTES)).report();
        assert_eq!(last_message(), "é".repeat(MESSAGE_BYTES / 2 - 1));
    }
}
