//! Converts a number or an array to the scale of a sum.

use comm::{DataType, ReduceOp, Scale};
use iccl_core::OpKind;
use pyo3::prelude::*;

use crate::array::Array;
use crate::error::reject;

/// Returns `given` as a scale for the elements of `input`.
///
/// # Safety
///
/// If `given` is an array, it outlives the calls that have the scale.
pub(crate) unsafe fn scale_for(input: &Array, given: &Bound<'_, PyAny>) -> PyResult<Scale> {
    let element = input.element;
    if element.reduction(OpKind::AllReduce, ReduceOp::Sum) != Some(ReduceOp::Sum) {
        let problem = format!("holds {}, which has no scaled sum", input.type_name());
        return Err(reject(&input.name, problem));
    }
    if let Ok(array) = given.cast::<Array>() {
        // SAFETY: the caller keeps the array alive.
        return unsafe { array.get().as_scale() };
    }
    macro_rules! exactly {
        ($type:ty) => {
            given.extract::<$type>().map(Scale::new).ok()
        };
    }
    let scale = match element.dtype.product_type() {
        DataType::I8 => exactly!(i8),
        DataType::I16 => exactly!(i16),
        DataType::I32 => exactly!(i32),
        DataType::I64 => exactly!(i64),
        DataType::U8 => exactly!(u8),
        DataType::U16 => exactly!(u16),
        DataType::U32 => exactly!(u32),
        DataType::U64 => exactly!(u64),
        DataType::F64 => exactly!(f64),
        _ => given.extract::<f64>().map(|value| Scale::new(value as f32)).ok(),
    };
    scale.ok_or_else(|| {
        let wanted = if element.dtype.is_float() {
            "a real number".into()
        } else {
            format!("an integer that fits {element}")
        };
        reject("scale", format!("is {given:?}, but must be {wanted}, or an array of one element"))
    })
}
