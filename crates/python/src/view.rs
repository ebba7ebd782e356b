//! Where an array's elements lie, whichever protocol has told us.

use std::ffi::c_void;
use std::{fmt, ptr};

use comm::{Memory, RawBuffer};

use crate::element::Element;

/// Contiguous elements. A view does not keep them alive.
#[derive(Clone, Copy)]
pub(crate) struct View {
    pub address: usize,
    pub len: usize,
    pub element: Element,
    /// The index of the array's device, or `None` for host memory.
    pub device: Option<usize>,
    pub is_writable: bool,
}

impl View {
    /// # Safety
    ///
    /// The elements outlive the calls that take the buffer, which write to them only if they are
    /// writable. If they are on a device, it is that of the calls' rank.
    #[inline]
    pub(crate) unsafe fn raw(&self) -> RawBuffer {
        let address = ptr::with_exposed_provenance_mut::<c_void>(self.address);
        let len = self.len.saturating_mul(self.element.parts);
        let memory = if self.device.is_some() { Memory::Device } else { Memory::Host };
        // SAFETY: the caller keeps the elements valid in that memory, and respects `is_writable`.
        // Python code that accesses them meanwhile gets unspecified values.
        unsafe {
            match self.element.record_size {
                Some(size) => RawBuffer::of_records(address, len, size),
                None => RawBuffer::new(address, len, self.element.dtype),
            }
            .in_memory(memory)
        }
    }
}

/// The order of contiguous elements in memory.
#[derive(Clone, PartialEq)]
pub(crate) enum Order {
    /// The last index varies fastest. That includes every array with at most one axis above 1.
    RowMajor,
    /// The first index varies fastest. An element's place then depends on the shape, so this has
    /// the lengths of the axes that are above 1.
    Fortran(Vec<i64>),
}

impl Order {
    /// Returns the order of an array whose adjacent elements have a stride of `unit`. Without
    /// `strides`, it is row-major.
    pub(crate) fn of<T: Copy + TryInto<i64>>(
        shape: &[T],
        strides: &[T],
        unit: i64,
    ) -> Result<Self, &'static str> {
        let wide = |&number: &T| number.try_into().unwrap_or(i64::MAX);
        let axes = || shape.iter().map(wide).zip(strides.iter().map(wide)).filter(|it| it.0 != 1);
        let next_stride = |expected: i64, (size, stride): (i64, i64)| {
            (stride == expected).then(|| expected.saturating_mul(size))
        };
        if axes().any(|it| it.0 == 0) || axes().rev().try_fold(unit, next_stride).is_some() {
            Ok(Self::RowMajor)
        } else if axes().try_fold(unit, next_stride).is_some() {
            Ok(Self::Fortran(axes().map(|it| it.0).collect()))
        } else {
            Err("is not contiguous")
        }
    }
}

impl fmt::Display for Order {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::RowMajor => f.write_str("row-major order"),
            Self::Fortran(shape) => write!(f, "Fortran order with the shape {shape:?}"),
        }
    }
}
