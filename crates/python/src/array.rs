//! An array that Python has lent to the library.

use std::ops::Deref;
use std::ptr;

use comm::{Device, RawBuffer, ReduceOp, Scale};
use iccl_core::{Layout, OpKind};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::types::PyCapsule;

use crate::buffer::{Contents, Export};
use crate::dlpack;
use crate::element::{BYTE_SWAPPED, Element};
use crate::error::reject;
use crate::view::{Order, View};

/// A contiguous array, and the argument name to use for it in errors.
#[pyclass(frozen, module = "infiniccl._native")]
pub(crate) struct Array {
    _owner: Owner,
    pub name: PyBackedStr,
    view: View,
    order: Order,
    /// The name of the element type, if the library does not know it.
    opaque: Option<String>,
}

/// What keeps the elements alive.
#[expect(dead_code, reason = "it is only dropped")]
enum Owner {
    Capsule(Py<PyCapsule>),
    Export(Export),
    Array(Py<Array>),
}

#[pymethods]
impl Array {
    /// With `float8`, the capsule's bytes are the 8-bit floats of that name, for which its producer
    /// has no DLPack code.
    #[new]
    #[pyo3(signature = (capsule, name, float8=None))]
    pub(crate) fn new(
        capsule: Bound<'_, PyCapsule>,
        name: PyBackedStr,
        float8: Option<PyBackedStr>,
    ) -> PyResult<Self> {
        let (mut view, order) = dlpack::read(&capsule).map_err(|it| reject(&name, it))?;
        if let Some(float8) = float8.as_deref() {
            let known = Element::named(float8).filter(|it| it.size() == view.element.size());
            let unknown = || reject(&name, format!("has an unsupported dtype: {float8}"));
            view.element = known.ok_or_else(unknown)?;
        }
        Ok(Self { _owner: Owner::Capsule(capsule.unbind()), name, view, order, opaque: None })
    }

    /// Borrows an immutable array, whose capsule may not say that it is.
    #[staticmethod]
    fn immutable(capsule: Bound<'_, PyCapsule>, name: PyBackedStr) -> PyResult<Self> {
        let mut array = Self::new(capsule, name, None)?;
        array.view.is_writable = false;
        Ok(array)
    }

    /// Borrows an object that has the buffer protocol. `dtype` names its element type, in place of
    /// its format. Ranks compare the names of types that the library does not know.
    #[staticmethod]
    #[pyo3(signature = (buffer, name, dtype=None))]
    fn of_buffer(
        buffer: &Bound<'_, PyAny>,
        name: PyBackedStr,
        dtype: Option<PyBackedStr>,
    ) -> PyResult<Self> {
        let (export, contents) = Export::new(buffer, dtype.as_deref())?;
        let Contents { view, order, opaque } = contents.map_err(|it| reject(&name, it))?;
        Ok(Self { _owner: Owner::Export(export), name, view, order, opaque })
    }

    /// Returns the same memory as pairs of a value and its index. If the elements are records, each is
    /// a pair. Otherwise two elements are. `value` names the type of the value if the index may have
    /// another, and the layout then differs from that of a plain array of this type.
    fn indexed(this: &Bound<'_, Self>, value: Option<PyBackedStr>) -> PyResult<Self> {
        let array = this.get();
        let (plain, is_record) = (array.element, array.element.record_size.is_some());
        let pair_name = value.as_deref().map(|it| format!("pairs of {it} and an integer"));
        let value = value.map_or(Some(plain), |it| Element::named(&it));
        let fits = |pair: &Element| !is_record || pair.size() == plain.size();
        let element = value.and_then(Element::indexed).filter(fits).ok_or_else(|| {
            let rule = "must be float32, float64, int32 or int64, with a signed index of its size";
            reject(&array.name, format!("holds {}, but a value {rule}", array.type_name()))
        })?;
        if !is_record && !array.len.is_multiple_of(2) {
            return Err(reject(
                &array.name,
                format!("has {} elements, but must hold pairs", array.len),
            ));
        }
        Ok(Self {
            _owner: Owner::Array(this.clone().unbind()),
            name: array.name.clone_ref(this.py()),
            view: View {
                element,
                len: if is_record { array.len } else { array.len / 2 },
                ..array.view
            },
            order: array.order.clone(),
            opaque: array.opaque.clone().or(pair_name),
        })
    }

    /// The number of elements.
    #[getter]
    fn count(&self) -> usize {
        self.len
    }

    #[getter(is_writable)]
    fn writable(&self) -> bool {
        self.is_writable
    }

    #[getter]
    pub(crate) fn is_fortran(&self) -> bool {
        self.order != Order::RowMajor
    }
}

impl Deref for Array {
    type Target = View;

    fn deref(&self) -> &View {
        &self.view
    }
}

impl Array {
    pub(crate) fn type_name(&self) -> String {
        self.opaque.clone().unwrap_or_else(|| self.element.to_string())
    }

    /// Returns what the ranks must agree on, beyond the type of the parts. With `original`, this is
    /// a row-major copy of an array of that shape in Fortran order.
    pub(crate) fn layout(&self, original: Option<&[i64]>) -> Layout {
        let shape = match &self.order {
            Order::Fortran(shape) => Some(&shape[..]),
            Order::RowMajor => original,
        };
        let name = self.opaque.as_deref();
        Layout::of_array(name, name.is_some_and(|it| it.contains(BYTE_SWAPPED)), shape)
    }

    pub(crate) fn check_writable(&self) -> PyResult<()> {
        if self.is_writable { Ok(()) } else { Err(reject(&self.name, "is read-only")) }
    }

    pub(crate) fn check_row_major(&self) -> PyResult<()> {
        let problem = "is not contiguous in row-major order, but in Fortran order, which this call \
                       cannot use";
        if self.is_fortran() { Err(reject(&self.name, problem)) } else { Ok(()) }
    }

    /// Checks that a rank on the device `own` can use the array.
    pub(crate) fn check_device(&self, own: Device) -> PyResult<()> {
        match self.device.filter(|&index| own.index() != Some(index)) {
            Some(index) => {
                Err(reject(&self.name, format!("is on device {index}, but this rank is on {own}")))
            }
            None => Ok(()),
        }
    }

    /// Checks that elements keep their type and their place if they are copied from `input`.
    pub(crate) fn check_matches(&self, input: &Self) -> PyResult<()> {
        let problem = if (self.element, &self.opaque) != (input.element, &input.opaque) {
            format!("holds {}, but `{}` holds {}", self.type_name(), input.name, input.type_name())
        } else if self.order != input.order {
            format!("is in {}, but `{}` is in {}", self.order, input.name, input.order)
        } else {
            return Ok(());
        };
        Err(reject(&self.name, problem))
    }

    /// Returns the array's one element as a scale. In host memory, it is read at once.
    ///
    /// # Safety
    ///
    /// `self` outlives the calls that have the scale.
    pub(crate) unsafe fn as_scale(&self) -> PyResult<Scale> {
        let View { element, len, .. } = self.view;
        if len != 1 || element.reduction(OpKind::AllReduce, ReduceOp::Prod) != Some(ReduceOp::Prod)
        {
            let problem =
                format!("holds {len} x {}, but must hold one real number", self.type_name());
            return Err(reject(&self.name, problem));
        }
        let address = ptr::with_exposed_provenance(self.address);
        // SAFETY: the owner keeps its element valid in the memory that the view names, and the
        // caller keeps `self` alive. Python code that writes it meanwhile gets unspecified values.
        Ok(unsafe {
            match self.device {
                Some(_) => Scale::on_device(address, element.dtype),
                None => Scale::read(address, element.dtype),
            }
        })
    }

    /// Returns a row-major array as a buffer for a rank on the device `own`.
    ///
    /// # Safety
    ///
    /// `self` outlives the calls that take the buffer, and they write to it only if it is writable.
    pub(crate) unsafe fn buffer(&self, own: Device) -> PyResult<RawBuffer> {
        self.check_row_major()?;
        self.check_device(own)?;
        // SAFETY: the caller keeps `self`, and so the owner, alive, and respects `is_writable`. The
        // device was checked above.
        Ok(unsafe { self.raw() })
    }
}
