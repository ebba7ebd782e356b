//! Keeps a call's output of `bool`s valid, whichever bytes were written to it.

use std::ptr::NonNull;
use std::slice;

use crate::buffer::Region;
use crate::element::Class;
use crate::memory::MemoryHint;

/// An output of `bool`s in host memory, which a call treats as bytes. A peer may send any byte, and
/// a call that fails may leave any. So dropping this turns every byte other than 0 into `true`.
///
/// It must be dropped before the program gets the buffer back, on every path.
pub(crate) enum BoolOutput {
    Slice(NonNull<[u8]>),
    /// A vector that gets its elements only once a message has been matched.
    Vec(NonNull<Vec<bool>>),
}

impl BoolOutput {
    /// Returns the guard for `output`, if it needs one.
    ///
    /// # Safety
    ///
    /// `output` must be writable when the guard is dropped, and nothing else may use it then.
    #[inline]
    pub(crate) unsafe fn of(output: Region) -> Option<Self> {
        let address = NonNull::new(output.address)?;
        match (output.class, output.hint) {
            (Class::Bool, MemoryHint::Host) => {
                Some(Self::Slice(NonNull::slice_from_raw_parts(address, output.len)))
            }
            (Class::BoolVec, _) => Some(Self::Vec(address.cast())),
            _ => None,
        }
    }
}

impl Drop for BoolOutput {
    fn drop(&mut self) {
        // SAFETY: the caller of `of` gives the guard the only access to these bytes, which were
        // initialised as `bool`s.
        let bytes = unsafe {
            match self {
                Self::Slice(bytes) => bytes.as_mut(),
                Self::Vec(vec) => {
                    let vec = vec.as_mut();
                    slice::from_raw_parts_mut(vec.as_mut_ptr().cast(), vec.len())
                }
            }
        };
        // Nearly every output is valid already, and need only be read.
        if bytes.iter().fold(0, |bits, byte| bits | byte) > 1 {
            bytes.iter_mut().for_each(|byte| *byte = u8::from(*byte != 0));
        }
    }
}
