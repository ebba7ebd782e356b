//! Config structs that can grow without breaking programs that were compiled earlier, or later.

use std::ptr;

use bytemuck::Pod;
use iccl_ffi::arguments::non_null;
use iccl_ffi::error::{CError, Outcome};

/// A C struct that starts with `size_t struct_size`.
///
/// Fields are only ever appended, and zero in a new one means the earlier behaviour. [`Pod`] rules
/// out padding, where a new field would meet an old caller's stray bytes.
pub(crate) trait Versioned: Pod {
    /// The size of the struct as it was first released.
    const BASE_SIZE: usize;

    /// Reads as much as both the caller and this library know, and leaves the rest zero.
    ///
    /// # Safety
    ///
    /// Unless it is null or misaligned, `config` has as many readable bytes as it claims, or
    /// [`Self::BASE_SIZE`] if it claims 0.
    unsafe fn read(name: &str, config: *const Self) -> Outcome<Self> {
        const { assert!(size_of::<usize>() <= Self::BASE_SIZE && Self::BASE_SIZE <= size_of::<Self>()) };
        let config = non_null(name, config.cast::<usize>())?;
        // SAFETY: every version starts with its size.
        let size = match unsafe { config.read() } {
            0 => Self::BASE_SIZE,
            size if size >= Self::BASE_SIZE => size.min(size_of::<Self>()),
            size => {
                let problem = format_args!("is {size}, but must be at least {}", Self::BASE_SIZE);
                return Err(CError::argument(&format!("{name}->struct_size"), problem));
            }
        };
        let mut known = Self::zeroed();
        // SAFETY: `size` is within both structs, and any bytes make a `Pod`. No reference to the
        // caller's struct is formed, since it may be shorter than ours.
        unsafe {
            ptr::copy_nonoverlapping(config.as_ptr().cast::<u8>(), (&raw mut known).cast(), size)
        };
        Ok(known)
    }
}

#[cfg(test)]
mod tests {
    use bytemuck::Zeroable;

    use super::*;

    /// A struct that has grown twice.
    #[derive(Clone, Copy, Pod, Zeroable)]
    #[repr(C)]
    struct Grown {
        struct_size: usize,
        first: u64,
        later: [u32; 2],
    }

    impl Versioned for Grown {
        const BASE_SIZE: usize = 16;
    }

    fn read(struct_size: usize) -> Option<(u64, [u32; 2])> {
        let words = [struct_size, 5, 0x7_0000_0007, 9];
        // SAFETY: no test claims more than these 32 bytes.
        let config = unsafe { Grown::read("config", words.as_ptr().cast()) }.ok()?;
        Some((config.first, config.later))
    }

    #[test]
    fn only_what_both_sides_know_is_read() {
        assert_eq!(read(0), Some((5, [0, 0])));
        assert_eq!(read(15), None);
        assert_eq!(read(16), Some((5, [0, 0])));
        assert_eq!(read(20), Some((5, [7, 0])));
        assert_eq!(read(24), Some((5, [7, 7])));
        assert_eq!(read(32), Some((5, [7, 7])));
    }
}
