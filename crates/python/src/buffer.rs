//! Reads an object through the buffer protocol.
//!
//! The protocol joined the stable ABI only in Python 3.11, so PyO3 hides it from a wheel for 3.9.
//! Its functions and its structure are the same in 3.9 and 3.10, and so are declared here.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::slice;

use pyo3::ffi::PyObject;
use pyo3::prelude::*;

use crate::element::{BYTE_SWAPPED, Element};
use crate::view::{Order, View};

/// `Py_buffer`.
#[repr(C)]
struct Raw {
    buf: *mut c_void,
    obj: *mut PyObject,
    len: isize,
    itemsize: isize,
    readonly: c_int,
    ndim: c_int,
    format: *const c_char,
    shape: *const isize,
    strides: *const isize,
    suboffsets: *const isize,
    internal: *mut c_void,
}

const PYBUF_FORMAT: c_int = 0x04;
const PYBUF_STRIDES: c_int = 0x18;

unsafe extern "C" {
    fn PyObject_GetBuffer(object: *mut PyObject, view: *mut Raw, flags: c_int) -> c_int;
    fn PyBuffer_Release(view: *mut Raw);
}

/// An object's memory, which it can neither free nor resize until this is dropped.
pub(crate) struct Export(Raw);

// SAFETY: an export is only released, and that is done with the GIL.
unsafe impl Send for Export {}
// SAFETY: a shared reference gives no access to it.
unsafe impl Sync for Export {}

/// The elements of an [`Export`].
pub(crate) struct Contents {
    pub view: View,
    pub order: Order,
    /// The name of the type, if it is opaque.
    pub opaque: Option<String>,
}

impl Export {
    /// Exports `object`. Its elements have the type that `dtype` names, or else that of its format.
    /// The inner error continues a sentence about the object.
    pub(crate) fn new(
        object: &Bound<'_, PyAny>,
        dtype: Option<&str>,
    ) -> PyResult<(Self, Result<Contents, &'static str>)> {
        // NumPy has no format for some types, such as dates.
        let flags = PYBUF_STRIDES | if dtype.is_none() { PYBUF_FORMAT } else { 0 };
        let mut raw = MaybeUninit::<Raw>::zeroed();
        // SAFETY: `object` is alive, this thread has the GIL, and `raw` has room for a `Py_buffer`.
        if unsafe { PyObject_GetBuffer(object.as_ptr(), raw.as_mut_ptr(), flags) } != 0 {
            return Err(PyErr::fetch(object.py()));
        }
        // SAFETY: the exporter has filled `raw`. Its shape and strides may point into it, so they
        // are read before it moves, which the protocol allows.
        Ok(unsafe {
            let contents = contents(raw.assume_init_ref(), dtype);
            (Self(raw.assume_init()), contents)
        })
    }
}

/// # Safety
///
/// `raw` is where `PyObject_GetBuffer` has filled it, and has not been released.
unsafe fn contents(raw: &Raw, dtype: Option<&str>) -> Result<Contents, &'static str> {
    let list = |first: *const isize| match usize::try_from(raw.ndim) {
        // SAFETY: `first` is the export's non-null list of sizes or strides, with `ndim` entries.
        Ok(ndim) if !first.is_null() => unsafe { slice::from_raw_parts(first, ndim) },
        _ => &[],
    };
    let order = Order::of(list(raw.shape), list(raw.strides), raw.itemsize as i64)?;
    // SAFETY: a format that is not null is a C string, which lives as long as the export.
    let format = if raw.format.is_null() { c"B" } else { unsafe { CStr::from_ptr(raw.format) } };
    let size = u32::try_from(raw.itemsize).map_err(|_| "has elements of 4 GiB or more")?;
    // ctypes gives this format to a type that it cannot describe, which may even hold pointers.
    if dtype.is_none() && format == c"B" && size != 1 {
        return Err("has items of an unknown type, as a union of ctypes has; \
                    to move its bytes, pass `memoryview(it).cast('B')`");
    }
    let known =
        dtype.map_or_else(|| Element::of_format(format.to_bytes(), size as usize), Element::named);
    let opaque = match (known, dtype) {
        (Some(_), _) => None,
        (None, Some(name)) => Some(name.into()),
        (None, None) if has_pointers(format.to_bytes()) => {
            return Err("holds Python objects or other pointers");
        }
        (None, None) => Some(name_of(&format.to_string_lossy())),
    };
    let element = known.unwrap_or(Element::opaque(size));
    let view = View {
        address: raw.buf.expose_provenance(),
        len: (raw.len as usize).checked_div(element.size()).unwrap_or(0),
        element,
        device: None,
        is_writable: raw.readonly == 0,
    };
    Ok(Contents { view, order, opaque })
}

/// Names the type that has `format`.
fn name_of(format: &str) -> String {
    let other_order: &[_] = if cfg!(target_endian = "little") { &['>', '!'] } else { &['<'] };
    let prefix = if format.starts_with(other_order) { BYTE_SWAPPED } else { "" };
    format!("{prefix}items of the format '{format}'")
}

/// Whether `format` has pointers that Python would follow: to objects, strings, values or functions.
fn has_pointers(format: &[u8]) -> bool {
    let has_pointer = |types: &[u8]| {
        (0..types.len()).any(|index| match types[index..] {
            [b'Z', b'e' | b'f' | b'd' | b'g', ..] => false,
            [b'O' | b'z' | b'Z' | b'&' | b'X', ..] => true,
            _ => false,
        })
    };
    // The text between two colons is the name of a field.
    format.split(|&letter| letter == b':').step_by(2).any(has_pointer)
}

impl Drop for Export {
    fn drop(&mut self) {
        // SAFETY: the interpreter that made the export is still there, even if it is shutting down.
        // The export is released once, with the GIL.
        unsafe { Python::attach_unchecked(|_| PyBuffer_Release(&raw mut self.0)) }
    }
}
