//! Reads torch's plain tensors, for the fast paths. The extension does not link to torch.
//!
//! A tensor is plain if its memory holds its elements in row-major order. torch refuses to export
//! one that is sparse, nested or on the meta device, and the other exceptions are checked here.

use std::mem::MaybeUninit;
use std::sync::OnceLock;

use dlpack_ffi::{DLPACK_MAJOR_VERSION, DLPackDLTensorFromPyObjectNoSync, DLPackExchangeAPI};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::types::PyCapsule;

use crate::array::Array;
use crate::dlpack;
use crate::fast_path::imported;
use crate::view::{Order, View};

/// What we need of torch, once the program has imported it.
static TORCH: OnceLock<Torch> = OnceLock::new();

struct Torch {
    /// `Tensor` and `Parameter`. Another subclass may only wrap tensors, and have no memory.
    classes: [Py<PyAny>; 2],
    to_dlpack: Py<PyAny>,
    /// From DLPack's C exchange API, which older versions lack. It allocates nothing.
    describe: DLPackDLTensorFromPyObjectNoSync,
}

/// Returns the elements of `object`, if it is a plain tensor in host memory. A reference to
/// `object` keeps them alive.
#[inline]
pub(crate) fn view(object: &Bound<'_, PyAny>) -> Option<View> {
    let torch = Torch::of(object)?;
    let (view, order) = match torch.describe {
        Some(describe) => {
            let mut tensor = MaybeUninit::uninit();
            // SAFETY: this thread has the GIL, and `object` is an instance of the class that gave
            // the function. On success it has filled in `tensor`, whose lists stay valid until
            // Python code runs again.
            unsafe {
                if describe(object.as_ptr().cast(), tensor.as_mut_ptr()) != 0 {
                    pyo3::ffi::PyErr_Clear();
                    return None;
                }
                dlpack::read_tensor(tensor.assume_init_ref(), 0)
            }
        }
        None => dlpack::read(&torch.capsule(object)?),
    }
    .ok()?;
    (view.device.is_none() && order == Order::RowMajor && !is_lazy(object, &view)).then_some(view)
}

/// Lends `object` to the library, if it is a plain tensor on any device.
pub(crate) fn array(object: &Bound<'_, PyAny>, name: PyBackedStr) -> Option<Array> {
    let array = Array::new(Torch::of(object)?.capsule(object)?, name, None).ok()?;
    (!array.is_fortran() && !is_lazy(object, &array)).then_some(array)
}

/// Whether autograd tracks `tensor`, whose own `__dlpack__` then refuses to export it.
#[inline]
pub(crate) fn requires_grad(tensor: &Bound<'_, PyAny>) -> bool {
    is_set(tensor.getattr(intern!(tensor.py(), "requires_grad")))
}

/// Whether torch has yet to negate or conjugate the elements, which it exports as they are.
#[inline]
fn is_lazy(tensor: &Bound<'_, PyAny>, view: &View) -> bool {
    let (py, is_complex) = (tensor.py(), view.element.parts == 2);
    is_set(tensor.call_method0(intern!(py, "is_neg")))
        || is_complex && is_set(tensor.call_method0(intern!(py, "is_conj")))
}

/// An error counts as true, so that the general path reports it.
#[inline]
fn is_set(flag: PyResult<Bound<'_, PyAny>>) -> bool {
    flag.and_then(|flag| flag.is_truthy()).unwrap_or(true)
}

impl Torch {
    /// Returns `None` unless `object` has one of the plain classes.
    #[inline]
    fn of(object: &Bound<'_, PyAny>) -> Option<&'static Self> {
        let torch = TORCH.get().or_else(|| Self::find(object.py()))?;
        let class = object.get_type_ptr().cast();
        torch.classes.iter().any(|it| it.as_ptr() == class).then_some(torch)
    }

    #[cold]
    fn find(py: Python<'_>) -> Option<&'static Self> {
        let module = imported(intern!(py, "torch"))?;
        let get = |part, name| module.getattr(part).ok()?.getattr(name).ok();
        let (tensor, parameter) = (module.getattr("Tensor").ok()?, get("nn", "Parameter")?);
        let to_dlpack = get("_C", "_to_dlpack")?.unbind();
        let describe = describer(&tensor);
        let torch = Self { classes: [tensor, parameter].map(Bound::unbind), to_dlpack, describe };
        Some(TORCH.get_or_init(|| torch))
    }

    fn capsule<'py>(&self, tensor: &Bound<'py, PyAny>) -> Option<Bound<'py, PyCapsule>> {
        self.to_dlpack.bind(tensor.py()).call1((tensor,)).ok()?.cast_into().ok()
    }
}

fn describer(class: &Bound<'_, PyAny>) -> DLPackDLTensorFromPyObjectNoSync {
    let capsule = class.getattr("__dlpack_c_exchange_api__").ok()?.cast_into::<PyCapsule>().ok()?;
    let api = capsule.pointer_checked(Some(c"dlpack_exchange_api")).ok()?;
    let api = api.cast::<DLPackExchangeAPI>().as_ptr();
    // SAFETY: DLPack gives this name only to a table that lives as long as the process. Every
    // version starts with the header, and the rest is read only if the version is ours.
    unsafe {
        if (*api).header.version.major == DLPACK_MAJOR_VERSION {
            (*api).dltensor_from_py_object_no_sync
        } else {
            None
        }
    }
}
