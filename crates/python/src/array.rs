//! The memory that a DLPack capsule describes.

use std::ffi::c_void;
use std::{fmt, ptr, slice};

use comm::{DataType, Device, Memory, RawBuffer, ReduceOp, Scale};
use dlpack_ffi::{
    DLDataType, DLDataTypeCode as Code, DLDeviceType as DeviceType, DLManagedTensor,
    DLManagedTensorVersioned, DLPACK_FLAG_BITMASK_IS_COPIED, DLPACK_FLAG_BITMASK_READ_ONLY,
    DLPACK_MAJOR_VERSION, DLTensor,
};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::types::PyCapsule;

use crate::error::reject;

/// A contiguous array, and the argument name to use for it in errors.
#[pyclass(frozen, module = "infiniccl._native")]
pub(crate) struct Array {
    /// The capsule is never marked as consumed, so its producer frees the tensor when it is
    /// dropped.
    _capsule: Py<PyCapsule>,
    pub name: PyBackedStr,
    pub element: Element,
    address: usize,
    len: usize,
    /// The index of the array's device, or `None` for host memory.
    pub device: Option<usize>,
    is_writable: bool,
}

#[pymethods]
impl Array {
    /// With `float8`, the capsule's bytes are the 8-bit floats of that name, for which its producer
    /// has no DLPack code.
    #[new]
    #[pyo3(signature = (capsule, name, float8=None))]
    fn new(
        capsule: Bound<'_, PyCapsule>,
        name: PyBackedStr,
        float8: Option<PyBackedStr>,
    ) -> PyResult<Self> {
        let problem = |problem: String| reject(&name, problem);
        let (mut tensor, flags) = open(&capsule).map_err(problem)?;
        if let Some(float8) = float8.as_deref() {
            let known = FLOAT8.iter().find(|&&(_, name)| name == float8);
            let unknown = || problem(format!("has an unsupported dtype: {float8}"));
            tensor.dtype.code = known.ok_or_else(unknown)?.0.0 as u8;
        }
        let device = match tensor.device.device_type {
            DeviceType::kDLCPU | DeviceType::kDLCUDAHost | DeviceType::kDLROCMHost => None,
            DeviceType::kDLCUDA
            | DeviceType::kDLCUDAManaged
            | DeviceType::kDLROCM
            | DeviceType::kDLExtDev => Some(tensor.device.device_id as usize),
            DeviceType(other) => {
                return Err(problem(format!(
                    "is on an unsupported device, of DLPack type {other}"
                )));
            }
        };
        let unwritable = DLPACK_FLAG_BITMASK_READ_ONLY | DLPACK_FLAG_BITMASK_IS_COPIED;
        Ok(Self {
            element: Element::of(tensor.dtype).map_err(problem)?,
            address: tensor.data.expose_provenance().wrapping_add(tensor.byte_offset as usize),
            // SAFETY: `capsule` is alive, and DLPack requires its tensor to have `ndim` sizes, and
            // as many strides or none.
            len: unsafe { contiguous_len(&tensor) }.map_err(problem)?,
            device,
            is_writable: flags & u64::from(unwritable) == 0,
            _capsule: capsule.unbind(),
            name,
        })
    }
}

impl Array {
    pub(crate) fn check_writable(&self) -> PyResult<()> {
        if self.is_writable { Ok(()) } else { Err(reject(&self.name, "is read-only")) }
    }

    /// Returns the array's one element as a scale. In host memory, it is read at once.
    ///
    /// # Safety
    ///
    /// `self` outlives the calls that have the scale.
    pub(crate) unsafe fn as_scale(&self) -> PyResult<Scale> {
        let Self { element, len, .. } = *self;
        if len != 1 || element.reduction(ReduceOp::Prod) != Some(ReduceOp::Prod) {
            let problem = format!("holds {len} x {element}, but must hold one real number");
            return Err(reject(&self.name, problem));
        }
        let address = ptr::with_exposed_provenance(self.address);
        // SAFETY: the capsule keeps its element valid in the memory that it names, and the caller
        // keeps `self` alive. Python code that writes it meanwhile gets unspecified values.
        Ok(unsafe {
            match self.device {
                Some(_) => Scale::on_device(address, element.dtype),
                None => Scale::read(address, element.dtype),
            }
        })
    }

    /// Returns the array as a buffer for a rank on the device `own`.
    ///
    /// # Safety
    ///
    /// `self` outlives the calls that take the buffer, and they write to it only if it is writable.
    pub(crate) unsafe fn buffer(&self, own: Device) -> PyResult<RawBuffer> {
        if let Some(index) = self.device.filter(|&index| own.index() != Some(index)) {
            let problem = format!("is on device {index}, but this rank is on {own}");
            return Err(reject(&self.name, problem));
        }
        let address = ptr::with_exposed_provenance_mut::<c_void>(self.address);
        let len = self.len.saturating_mul(self.element.parts);
        let memory = if self.device.is_some() { Memory::Device } else { Memory::Host };
        // SAFETY: the capsule keeps its elements valid in the memory that it names, and the caller
        // keeps `self` alive and respects `is_writable`. Python code that accesses them meanwhile
        // gets unspecified values.
        Ok(unsafe { RawBuffer::new(address, len, self.element.dtype).in_memory(memory) })
    }
}

/// Returns a capsule's tensor and its flags.
fn open(capsule: &Bound<'_, PyCapsule>) -> Result<(DLTensor, u64), String> {
    if capsule.is_valid_checked(Some(c"dltensor"))
        && let Ok(managed) = capsule.pointer_checked(Some(c"dltensor"))
    {
        // SAFETY: DLPack gives this name to a live `DLManagedTensor` only.
        return Ok((unsafe { managed.cast::<DLManagedTensor>().as_ref() }.dl_tensor, 0));
    }
    let managed = capsule.pointer_checked(Some(c"dltensor_versioned"));
    let managed = managed.map_err(|_| "gave a capsule that is not DLPack's, or is used up")?;
    let managed = managed.cast::<DLManagedTensorVersioned>().as_ptr();
    // SAFETY: DLPack gives this name only to a live `DLManagedTensorVersioned`. Every version
    // starts with its version number, and the other fields are read only if that is ours.
    unsafe {
        match (*managed).version.major {
            DLPACK_MAJOR_VERSION => Ok(((*managed).dl_tensor, (*managed).flags)),
            other => Err(format!("uses version {other} of DLPack, which is not supported")),
        }
    }
}

/// # Safety
///
/// `tensor` has `ndim` sizes, and as many strides or none.
unsafe fn contiguous_len(tensor: &DLTensor) -> Result<usize, String> {
    let list = |first: *mut i64| match usize::try_from(tensor.ndim) {
        // SAFETY: `first` is the tensor's non-null list of sizes or strides, with `ndim` entries.
        Ok(ndim) if !first.is_null() => unsafe { slice::from_raw_parts(first, ndim) },
        _ => &[],
    };
    let (shape, strides) = (list(tensor.shape), list(tensor.strides));
    if shape.contains(&0) {
        return Ok(0);
    }
    let mut len = 1_i64;
    for (axis, &size) in shape.iter().enumerate().rev() {
        if size > 1 && strides.get(axis).is_some_and(|&stride| stride != len) {
            return Err("is not contiguous in row-major order".into());
        }
        len = len.checked_mul(size).filter(|&len| len > 0).ok_or("has an impossible shape")?;
    }
    Ok(len as usize)
}

/// DLPack's 8-bit floats, and the names that PyTorch, JAX and ml_dtypes give them.
const FLOAT8: [(Code, &str); 8] = [
    (Code::kDLFloat8_e3m4, "float8_e3m4"),
    (Code::kDLFloat8_e4m3, "float8_e4m3"),
    (Code::kDLFloat8_e4m3b11fnuz, "float8_e4m3b11fnuz"),
    (Code::kDLFloat8_e4m3fn, "float8_e4m3fn"),
    (Code::kDLFloat8_e4m3fnuz, "float8_e4m3fnuz"),
    (Code::kDLFloat8_e5m2, "float8_e5m2"),
    (Code::kDLFloat8_e5m2fnuz, "float8_e5m2fnuz"),
    (Code::kDLFloat8_e8m0fnu, "float8_e8m0fnu"),
];

fn float8_name(code: Code) -> Option<&'static str> {
    FLOAT8.iter().find(|&&(known, _)| known == code).map(|&(_, name)| name)
}

/// An array's element type, expressed as `parts` values of a type that the library knows. A complex
/// number has two parts.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Element {
    code: Code,
    pub dtype: DataType,
    pub parts: usize,
}

impl Element {
    fn of(DLDataType { code, bits, lanes }: DLDataType) -> Result<Self, String> {
        use DataType::*;
        let code = Code(code.into());
        let (candidates, parts): (&[_], _) = match code {
            Code::kDLInt => (&[I8, I16, I32, I64], 1),
            Code::kDLUInt => (&[U8, U16, U32, U64], 1),
            Code::kDLFloat => (&[F16, F32, F64], 1),
            Code::kDLBfloat => (&[Bf16], 1),
            Code::kDLComplex => (&[F16, F32, F64], 2),
            Code::kDLFloat8_e4m3fn => (&[F8E4M3], 1),
            Code::kDLFloat8_e5m2 => (&[F8E5M2], 1),
            _ if code == Code::kDLBool || float8_name(code).is_some() => (&[U8], 1),
            _ => (&[], 1),
        };
        let fits = |dtype: &&DataType| lanes == 1 && 8 * dtype.size() * parts == usize::from(bits);
        let found = candidates.iter().find(fits).map(|&dtype| Self { code, dtype, parts });
        found.ok_or_else(|| {
            format!("has an unsupported dtype: {lanes} x {bits} bits of DLPack type {}", code.0)
        })
    }

    /// Returns the operator on the parts that implements `op` on the elements, if there is one.
    pub(crate) fn reduction(self, op: ReduceOp) -> Option<ReduceOp> {
        use ReduceOp::*;
        match (self.code, op) {
            (Code::kDLInt | Code::kDLUInt | Code::kDLFloat | Code::kDLBfloat, _)
            | (Code::kDLFloat8_e4m3fn | Code::kDLFloat8_e5m2, _)
            | (Code::kDLComplex, Sum | Avg) => Some(op),
            (Code::kDLBool, Sum | Max) => Some(Max),
            (Code::kDLBool, Prod | Min) => Some(Min),
            _ => None,
        }
    }
}

impl fmt::Display for Element {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(name) = float8_name(self.code) {
            return f.write_str(name);
        }
        let family = match self.code {
            Code::kDLBool => return f.write_str("bool"),
            Code::kDLInt => "int",
            Code::kDLUInt => "uint",
            Code::kDLBfloat => "bfloat",
            Code::kDLComplex => "complex",
            _ => "float",
        };
        write!(f, "{family}{}", 8 * self.dtype.size() * self.parts)
    }
}
