//! The integers of atomics and waits, whose type C gives as a value.

use std::ffi::c_void;

use comm::rma::Word;
use iccl_ffi::error::{CError, Outcome};

/// Evaluates `$body` with `$word` as the type that `$datatype` names.
macro_rules! with_word {
    ($datatype:expr, $word:ident => $body:expr) => {
        match iccl_ffi::operation::DataTypeCode::check($datatype)? {
            comm::DataType::I32 => with_word!(@ i32, $word, $body),
            comm::DataType::U32 => with_word!(@ u32, $word, $body),
            comm::DataType::I64 => with_word!(@ i64, $word, $body),
            comm::DataType::U64 => with_word!(@ u64, $word, $body),
            other => Err(iccl_ffi::error::CError::argument(
                "datatype",
                format_args!("is {other}, but a word is an integer of 32 or 64 bits"),
            )),
        }
    };
    (@ $type:ty, $word:ident, $body:expr) => {{
        type $word = $type;
        $body;
        Ok(())
    }};
}

pub(crate) use with_word;

/// # Safety
///
/// Unless it is null, `pointer` is readable.
#[inline]
pub(crate) unsafe fn read<W: Word>(name: &str, pointer: *const c_void) -> Outcome<W> {
    // SAFETY: the pointer is not null, so the caller keeps a `W` readable there.
    let word = (!pointer.is_null()).then(|| unsafe { pointer.cast::<W>().read_unaligned() });
    word.ok_or_else(|| CError::argument(name, "is null"))
}

/// # Safety
///
/// Unless it is null, `pointer` is writable.
#[inline]
pub(crate) unsafe fn write_unless_null<W: Word>(pointer: *mut c_void, word: W) {
    if !pointer.is_null() {
        // SAFETY: the pointer is not null, so the caller keeps a `W` writable there.
        unsafe { pointer.cast::<W>().write_unaligned(word) };
    }
}
