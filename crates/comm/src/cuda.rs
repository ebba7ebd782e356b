//! Implements the buffer traits for cudarc's slices.
//!
//! Asking a slice for its address on its own stream makes that stream wait for the slice's earlier
//! uses, and records the end of the stream as its latest use. A call therefore asks twice: before
//! it is enqueued, and after.
//!
//! A slice of `bool`s is no buffer, since cudarc would copy any byte that a call left to the host.

use std::ptr;
use std::sync::Arc;

use bytemuck::Pod;
use cudarc::driver::{CudaSlice, CudaStream, CudaView, CudaViewMut};
use cudarc::driver::{DevicePtr, DevicePtrMut, DeviceSlice};
use iccl_core::{Stream, Vendor};

use crate::Element;
use crate::buffer::{Buffer, BufferMut, Data, DataMut, Region, sealed};
use crate::memory::MemoryHint;

fn region<T: Pod>(address: u64, len: usize, stream: &CudaStream) -> Region {
    let index = stream.context().ordinal() as u32;
    let is_primary = stream.context().is_primary();
    // SAFETY: the slice keeps its stream alive, and a stream that is destroyed first finishes its
    // work. The handle is used only while the call holds the slice.
    let stream = Some(unsafe { Stream::from_raw(stream.cu_stream().cast()) });
    let hint = if is_primary {
        MemoryHint::Device { vendor: Vendor::Nvidia, index, stream }
    } else {
        MemoryHint::OtherContext
    };
    Region::of::<T>(ptr::without_provenance(address as usize), len, hint)
}

macro_rules! slices {
    (read $type:ty) => {
        impl<T: Pod> Data<T> for $type {}
        impl<T: Element> Buffer<T> for $type {}
        impl<T: Pod> sealed::Read for $type {
            fn region(&self) -> Region {
                let stream = DeviceSlice::stream(self);
                region::<T>(self.device_ptr(stream).0, self.len(), stream)
            }

            fn tracked(&self) -> Option<&dyn sealed::Read> {
                Some(self)
            }
        }
    };
    (write $type:ty) => {
        slices!(read $type);
        impl<T: Pod> DataMut<T> for $type {}
        impl<T: Element> BufferMut<T> for $type {}
        impl<T: Pod> sealed::Write for $type {
            fn region_mut(&mut self) -> Region {
                let (stream, len) = (Arc::clone(DeviceSlice::stream(self)), self.len());
                region::<T>(self.device_ptr_mut(&stream).0, len, &stream)
            }

            fn tracked_mut(&mut self) -> Option<&mut dyn sealed::Write> {
                Some(self)
            }
        }
    };
}

slices!(write CudaSlice<T>);
slices!(write CudaViewMut<'_, T>);
slices!(read CudaView<'_, T>);
