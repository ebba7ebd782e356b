//! Reads a NumPy array's own fields, for the fast path.
//!
//! For each export through the buffer protocol, NumPy allocates and prints a format. These fields
//! are part of its ABI instead: its headers compile their offsets into every extension. The arrays
//! of a version whose ABI we do not know take the general path.

use std::ffi::{c_char, c_int, c_long, c_void};
use std::slice;
use std::sync::OnceLock;

use dlpack_ffi::DLDataTypeCode as Code;
use pyo3::ffi::PyObject;
use pyo3::intern;
use pyo3::prelude::*;

use crate::element::Element;
use crate::fast_path::imported;
use crate::view::View;

const KNOWN_VERSIONS: [&str; 2] = ["1.", "2."];

/// The start of `PyArrayObject_fields`.
#[repr(C)]
struct Fields {
    head: PyObject,
    data: *mut c_void,
    nd: c_int,
    dimensions: *const isize,
    strides: *const isize,
    base: *mut PyObject,
    descr: *const Descr,
    flags: c_int,
}

/// The start of `PyArray_Descr`.
#[repr(C)]
struct Descr {
    head: PyObject,
    typeobj: *mut PyObject,
    kind: c_char,
    letter: c_char,
    byteorder: u8,
    flags: c_char,
    type_num: c_int,
}

const C_CONTIGUOUS: c_int = 0x1;
const WRITEABLE: c_int = 0x400;
/// NumPy sets this on broadcast views, which it exports as read-only.
const WARN_ON_WRITE: c_int = c_int::MIN;

/// The class `ndarray`, once the program has imported NumPy. It is `None` for an unknown version.
static NDARRAY: OnceLock<Option<Py<PyAny>>> = OnceLock::new();

/// Returns the elements of `object`, if it is a row-major `ndarray` of numbers in this machine's
/// byte order. A reference to `object` keeps them alive.
#[inline]
pub(crate) fn view(object: &Bound<'_, PyAny>) -> Option<View> {
    let ndarray = NDARRAY.get().or_else(|| find_ndarray(object.py()))?.as_ref()?;
    if object.get_type_ptr().cast() != ndarray.as_ptr() {
        return None;
    }
    // SAFETY: `object` is an `ndarray` of a version that starts with these fields, and so is its
    // dtype. It has `nd` dimensions. Nothing changes them while this thread has the GIL.
    let (array, descr, shape) = unsafe {
        let array = &*object.as_ptr().cast::<Fields>();
        let nd = array.nd as usize;
        let shape = if nd == 0 { &[] } else { slice::from_raw_parts(array.dimensions, nd) };
        (array, &*array.descr, shape)
    };
    let other_order = if cfg!(target_endian = "little") { b'>' } else { b'<' };
    if array.flags & C_CONTIGUOUS == 0 || descr.byteorder == other_order {
        return None;
    }
    Some(View {
        address: array.data.expose_provenance(),
        len: shape.iter().fold(1, |len, &size| len.wrapping_mul(size as usize)),
        element: element(descr.type_num)?,
        device: None,
        is_writable: array.flags & (WRITEABLE | WARN_ON_WRITE) == WRITEABLE,
    })
}

/// Returns the type that has `number` in `NPY_TYPES`.
#[inline]
fn element(number: c_int) -> Option<Element> {
    const LONG: usize = c_long::BITS as usize;
    match number {
        0 => Element::new(Code::kDLBool, 8),
        1 => Element::new(Code::kDLInt, 8),
        2 => Element::new(Code::kDLUInt, 8),
        3 => Element::new(Code::kDLInt, 16),
        4 => Element::new(Code::kDLUInt, 16),
        5 => Element::new(Code::kDLInt, 32),
        6 => Element::new(Code::kDLUInt, 32),
        7 => Element::new(Code::kDLInt, LONG),
        8 => Element::new(Code::kDLUInt, LONG),
        9 => Element::new(Code::kDLInt, 64),
        10 => Element::new(Code::kDLUInt, 64),
        11 => Element::new(Code::kDLFloat, 32),
        12 => Element::new(Code::kDLFloat, 64),
        14 => Element::new(Code::kDLComplex, 64),
        15 => Element::new(Code::kDLComplex, 128),
        23 => Element::new(Code::kDLFloat, 16),
        _ => None,
    }
}

#[cold]
fn find_ndarray(py: Python<'_>) -> Option<&'static Option<Py<PyAny>>> {
    let numpy = imported(intern!(py, "numpy"))?;
    let version: String = numpy.getattr("__version__").ok()?.extract().ok()?;
    let is_known = KNOWN_VERSIONS.iter().any(|major| version.starts_with(major));
    let ndarray = numpy.getattr("ndarray").ok()?.unbind();
    Some(NDARRAY.get_or_init(|| is_known.then_some(ndarray)))
}
