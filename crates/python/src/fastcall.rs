//! Methods that take their arguments straight from the interpreter's stack.
//!
//! That convention, `METH_FASTCALL`, has existed since Python 3.7 but joined the stable ABI in
//! 3.10. In a wheel for 3.9, PyO3's methods get a new tuple and dictionary for each call instead.

use std::ffi::{CString, c_int};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::OnceLock;
use std::{mem, ptr, slice};

use iccl_core::OpKind;
use pyo3::ffi::{self, PyObject};
use pyo3::panic::PanicException;
use pyo3::prelude::*;
use pyo3::types::{PyTuple, PyType};

use crate::fast_path::Method;

const METH_FASTCALL: c_int = 0x80;

type Entry = unsafe extern "C" fn(
    *mut PyObject,
    *const *mut PyObject,
    isize,
    *mut PyObject,
) -> *mut PyObject;

/// A C function has no closure, so each kind of operation has an entry point of its own.
const ENTRIES: [Entry; 16] = {
    macro_rules! entries {
        ($($kind:literal)*) => { [$(entry::<$kind>),*] };
    }
    entries!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15)
};
const _: () = assert!(OpKind::ALL.len() <= ENTRIES.len());

static METHODS: [OnceLock<Method>; ENTRIES.len()] = [const { OnceLock::new() }; ENTRIES.len()];

/// The arguments of a call of a method.
pub(crate) struct Frame<'a, 'py> {
    pub this: &'a Bound<'py, PyAny>,
    pub positional: &'a [Bound<'py, PyAny>],
    /// The names of the keyword arguments, and their values.
    keywords: Option<(&'a Bound<'py, PyTuple>, &'a [Bound<'py, PyAny>])>,
}

impl<'a, 'py> Frame<'a, 'py> {
    #[inline]
    pub(crate) fn keywords(
        &self,
    ) -> impl Iterator<Item = (Borrowed<'a, 'py, PyAny>, &'a Bound<'py, PyAny>)> + use<'a, 'py>
    {
        self.keywords.into_iter().flat_map(|(names, values)| names.iter_borrowed().zip(values))
    }
}

/// Returns a method descriptor for `class` that calls `method`, and has the name of `kind`.
pub(crate) fn define<'py>(
    class: &Bound<'py, PyType>,
    kind: OpKind,
    doc: &str,
    method: Method,
) -> PyResult<Bound<'py, PyAny>> {
    // If the package is imported anew, the first method serves its classes too.
    _ = METHODS[kind as usize].set(method);
    // SAFETY: the interpreter casts this back to the type that the flags below name, as in C.
    let function = unsafe { mem::transmute::<Entry, ffi::PyCFunction>(ENTRIES[kind as usize]) };
    let definition = Box::new(ffi::PyMethodDef {
        ml_name: CString::new(kind.name())?.into_raw(),
        ml_meth: ffi::PyMethodDefPointer { PyCFunction: function },
        ml_flags: METH_FASTCALL | ffi::METH_KEYWORDS,
        ml_doc: CString::new(doc)?.into_raw(),
    });
    // SAFETY: this thread has the GIL. The definition and its strings are never freed, and its
    // function has the signature that its flags call for. The result is a new reference, or null.
    unsafe {
        let descriptor = ffi::PyDescr_NewMethod(class.as_type_ptr(), Box::into_raw(definition));
        Bound::from_owned_ptr_or_err(class.py(), descriptor)
    }
}

/// # Safety
///
/// Only the interpreter calls this, through a descriptor from [`define`].
unsafe extern "C" fn entry<const KIND: usize>(
    this: *mut PyObject,
    values: *const *mut PyObject,
    positional: isize,
    names: *mut PyObject,
) -> *mut PyObject {
    // SAFETY: these are the arguments that the interpreter passed.
    unsafe { enter(&METHODS[KIND], this, values, positional as usize, names) }
}

/// # Safety
///
/// This thread has the GIL. `this` is an object, and `names` is null or a tuple. `values` has
/// `positional` objects, and then one for each name. All stay alive until this returns.
#[inline(never)]
unsafe fn enter(
    method: &OnceLock<Method>,
    this: *mut PyObject,
    values: *const *mut PyObject,
    positional: usize,
    names: *mut PyObject,
) -> *mut PyObject {
    // SAFETY: the caller has the GIL, which `Python::attach` would take a second time. PyO3 does not
    // know that, so it postpones the release of any `Py` that is dropped until its next call.
    let py = unsafe { Python::assume_attached() };
    // SAFETY: the caller passes these objects.
    let (this, names) = unsafe {
        let names = Borrowed::from_ptr_or_opt(py, names).map(|it| it.cast_unchecked::<PyTuple>());
        (Borrowed::from_ptr(py, this), names)
    };
    let count = positional + names.map_or(0, |names| names.len());
    let values = match count {
        0 => &[],
        // SAFETY: `values` has `count` objects, and is null only if that is 0. A `Bound` is a
        // transparent wrapper of a pointer to an object, and those in a slice are not dropped.
        _ => unsafe { slice::from_raw_parts(values.cast(), count) },
    };
    let (positional, named) = values.split_at(positional);
    let frame = Frame { this: &this, positional, keywords: names.as_deref().map(|it| (it, named)) };
    let call = AssertUnwindSafe(|| method.get().map(|method| method.call(&frame)));
    match catch_unwind(call) {
        Ok(Some(Ok(result))) => return result.into_ptr(),
        Ok(Some(Err(error))) => error.restore(py),
        Ok(None) | Err(_) => PanicException::new_err("a call of infiniccl panicked").restore(py),
    }
    ptr::null_mut()
}
