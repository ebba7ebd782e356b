//! One-sided communication, or remote memory access (RMA). A rank reads, writes and atomically
//! updates another rank's memory, and that rank makes no matching call.
//!
//! All ranks create a [`Window`] together, and each contributes a part of its memory. A [`Context`]
//! then issues puts, gets and atomics to any [`Place`] in the window, which is a rank and an
//! offset. The model and the names `fence` and `quiet` are OpenSHMEM's.
//!
//! ```
//! use comm::rma::{Compare, Context, Signal, Window};
//!
//! let world = comm::Communicator::world()?;
//! // A word for the signal, and then room for two values.
//! let (window, context) = (Window::new(&world, 16)?, Context::default_of(&world)?);
//! let right = (world.rank() + 1) % world.size();
//! context.put_signal(&[1.5_f32, 2.5], window.at(right, 8), window.at(right, 0), Signal::Set(1))?;
//!
//! window.wait(0, Compare::Equal, 1_u64)?;
//! let mut halo = [0.0_f32; 2];
//! window.read(8, &mut halo)?;
//! assert_eq!(halo, [1.5, 2.5]);
//! // No rank releases its part while another may still use it.
//! world.barrier()?;
//! # Ok::<(), comm::Error>(())
//! ```
//!
//! Operations are unordered unless a [`fence`](Context::fence), a [`quiet`](Context::quiet) or a
//! signal orders them. Operations that race leave some mix of their bytes, but never cause
//! undefined behaviour. Offsets are in bytes. Windows, and the buffers of their operations, must be
//! in host memory.

mod context;
mod transfer;
mod window;
mod word;

pub use context::Context;
use iccl_core::{ErrorDetail, Memory, Result};
pub use transfer::Transfer;
pub use window::{Place, Window};
pub use word::{Atomic, Compare, Signal, Word};

use crate::Communicator;
use crate::buffer::Region;

impl Communicator {
    /// Returns the bytes of the argument `name`, which must be in host memory.
    #[inline]
    fn host_bytes(&self, name: &'static str, region: Region) -> Result<*mut [u8]> {
        let Region { address, len, dtype, .. } = region;
        let bytes =
            len.checked_mul(region.element_size()).filter(|&bytes| isize::try_from(bytes).is_ok());
        let problem = match bytes {
            Some(0) => return Ok(std::ptr::slice_from_raw_parts_mut(std::ptr::dangling_mut(), 0)),
            None => format!("has {len} elements of {dtype}, whose bytes overflow"),
            Some(_) if address.is_null() => "is null".into(),
            Some(bytes)
                if self.resolver.is_known_host((region, Region::NONE))
                    || self.resolver.locate(name, region, "this rank")? == Memory::Host =>
            {
                return Ok(std::ptr::slice_from_raw_parts_mut(address, bytes));
            }
            Some(_) => format!("at {address:p} is on a device, but windows take only host memory"),
        };
        Err(ErrorDetail::argument(name, problem))
    }

    /// Notifies the other nodes of a failure before it is returned, since the caller may exit at
    /// once.
    #[cold]
    fn flush_failure(&self, error: crate::Error) -> crate::Error {
        _ = self.backend.health().check();
        error
    }
}
