//! A buffer on any vendor's device.

use std::ffi::c_void;
use std::fmt;

use iccl_core::{ErrorDetail, Result, Stream};
use iccl_device::{CopyDirection, DeviceMemory};

use crate::bools::BoolOutput;
use crate::buffer::{Buffer, BufferMut, Data, DataMut, Region, sealed};
use crate::element::{describe, type_name};
use crate::memory::MemoryHint;
use crate::{Device, Element, Plain};

/// A buffer on any vendor's device, or in host memory for [`Device::CPU`]. It lets the same program
/// run on ranks with different hardware.
///
/// Reading, writing or dropping a buffer on an accelerator first waits for all the streams of that
/// device.
///
/// ```
/// use comm::{Communicator, DeviceBuffer, ReduceOp};
///
/// let world = Communicator::world()?;
/// let mut gradient = DeviceBuffer::from_slice(world.device(), &[1.0_f32; 1024])?;
/// world.all_reduce_in_place(&mut gradient, ReduceOp::Avg)?;
/// world.synchronize()?;
/// assert_eq!(gradient.to_vec()?, [1.0; 1024]);
/// # Ok::<(), comm::Error>(())
/// ```
#[doc(alias("cudaMalloc", "ncclMemAlloc"))]
pub struct DeviceBuffer<T>(Storage<T>);

enum Storage<T> {
    Host(Vec<T>),
    Device { memory: DeviceMemory, len: usize },
}

impl<T: Plain> DeviceBuffer<T> {
    /// Allocates `len` zeros on `device`.
    ///
    /// # Errors
    ///
    /// Fails if the device or the host is out of memory.
    pub fn zeroed(device: Device, len: usize) -> Result<Self> {
        let zeros = zeros(len)?;
        if device == Device::CPU {
            Ok(Self(Storage::Host(zeros)))
        } else {
            Self::from_slice(device, &zeros)
        }
    }

    /// Allocates a copy of `elements` on `device`.
    pub fn from_slice(device: Device, elements: &[T]) -> Result<Self> {
        let Some(device) = device.0 else { return Ok(Self(Storage::Host(elements.into()))) };
        let memory = DeviceMemory::from_bytes(&device.enter()?, bytemuck::cast_slice(elements))?;
        Ok(Self(Storage::Device { memory, len: elements.len() }))
    }

    /// Overwrites the buffer with `elements`.
    ///
    /// # Errors
    ///
    /// Fails if the length of `elements` differs from the buffer's.
    pub fn copy_from_slice(&mut self, elements: &[T]) -> Result<()> {
        if elements.len() != self.len() {
            let problem =
                format!("has {} elements, but the buffer has {}", elements.len(), self.len());
            return Err(ErrorDetail::argument("elements", problem));
        }
        match &mut self.0 {
            Storage::Host(own) => own.copy_from_slice(elements),
            Storage::Device { memory, .. } => {
                let current = memory.device().enter()?;
                current.synchronize()?;
                // SAFETY: the lengths are equal, the device is idle, and `self` is borrowed.
                unsafe { memory.write(&current, bytemuck::cast_slice(elements)) }?;
            }
        }
        Ok(())
    }

    /// Copies the elements to host memory. They are a call's result only if its communicator has
    /// not failed, so check [`Communicator::synchronize`](crate::Communicator::synchronize) first.
    pub fn to_vec(&self) -> Result<Vec<T>> {
        let (memory, mut copy) = match &self.0 {
            Storage::Host(elements) => return Ok(elements.clone()),
            Storage::Device { memory, len } => (memory, zeros::<T>(*len)?),
        };
        let (current, stream) = (memory.device().enter()?, Stream::default());
        current.synchronize()?;
        let (len, to) = (size_of_val(&*copy), sealed::Write::region_mut(&mut copy));
        // SAFETY: `copy` outlives the guard, which is dropped once the stream has been synchronized.
        let bools = unsafe { BoolOutput::of(to) };
        // SAFETY: `copy` was allocated with the `len` elements that `memory` holds, and the stream
        // is synchronized below, before `copy` is returned.
        unsafe { current.copy(to.address, memory.as_ptr(), len, CopyDirection::ToHost, stream) }?;
        current.synchronize_stream(stream)?;
        drop(bools);
        Ok(copy)
    }

    /// Returns the number of elements.
    pub fn len(&self) -> usize {
        sealed::Read::region(self).len
    }

    /// Returns whether the buffer has no elements.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Returns the device that holds the buffer.
    pub fn device(&self) -> Device {
        match &self.0 {
            Storage::Host(_) => Device::CPU,
            Storage::Device { memory, .. } => Device(Some(memory.device())),
        }
    }

    /// Returns the device address of the first element, for use in the program's own kernels.
    pub fn as_mut_ptr(&mut self) -> *mut c_void {
        sealed::Write::region_mut(self).address.cast()
    }
}

pub(crate) fn zeros<T: Plain>(len: usize) -> Result<Vec<T>> {
    bytemuck::try_zeroed_vec(len).map_err(|()| {
        let action = format!("allocate {len} x {}", type_name(describe::<T>()));
        ErrorDetail::System { action, cause: "out of memory".into() }.into()
    })
}

impl<T: Plain> Data<T> for DeviceBuffer<T> {}
impl<T: Element> Buffer<T> for DeviceBuffer<T> {}
impl Buffer<bool> for DeviceBuffer<bool> {}
impl<T: Plain> sealed::Read for DeviceBuffer<T> {
    #[inline]
    fn region(&self) -> Region {
        match &self.0 {
            Storage::Host(elements) => elements.region(),
            Storage::Device { memory, len } => {
                let (vendor, index) = (memory.device().vendor(), memory.device().index() as u32);
                let hint = MemoryHint::Device { vendor, index, stream: None };
                Region::of::<T>(memory.as_ptr().cast(), *len, hint)
            }
        }
    }
}

impl<T: Plain> DataMut<T> for DeviceBuffer<T> {}
impl<T: Element> BufferMut<T> for DeviceBuffer<T> {}
impl BufferMut<bool> for DeviceBuffer<bool> {}
impl<T: Plain> sealed::Write for DeviceBuffer<T> {
    #[inline]
    fn region_mut(&mut self) -> Region {
        match &mut self.0 {
            Storage::Host(elements) => elements.region_mut(),
            Storage::Device { .. } => sealed::Read::region(self),
        }
    }
}

impl<T: Plain> fmt::Debug for DeviceBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} x {} on {}", self.len(), type_name(describe::<T>()), self.device())
    }
}
