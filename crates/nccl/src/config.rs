//! NCCL's option structs. Most of their fields tune NCCL's kernels, and mean nothing here.

use std::ffi::{c_int, c_uint};
use std::ptr;

use bytemuck::{Pod, Zeroable};
use iccl_ffi::arguments::non_null;
use iccl_ffi::error::{CError, Outcome};

const MAGIC: c_uint = 0xcafe_beef;
/// `NCCL_CONFIG_UNDEF_INT`.
const UNSET: c_int = c_int::MIN;

/// What each of the structs starts with.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Header {
    /// The size of the struct in the release that the program was compiled for.
    size: usize,
    magic: c_uint,
    version: c_uint,
}

impl Header {
    /// Returns how many bytes follow the header of the argument `name`.
    ///
    /// # Safety
    ///
    /// Unless it is null or misaligned, `header` is readable.
    pub(crate) unsafe fn fields_len(name: &str, header: *const Self) -> Outcome<usize> {
        // SAFETY: `non_null` checks the address, and the caller keeps it readable.
        let Self { size, magic, .. } = unsafe { non_null(name, header)?.read() };
        size.checked_sub(size_of::<Self>()).filter(|_| magic == MAGIC).ok_or_else(|| {
            CError::argument(name, "has not been initialized with its macro from nccl.h")
        })
    }

    /// Reads the fields that follow the header. Those that the program's struct lacks stay zero.
    ///
    /// # Safety
    ///
    /// Unless it is null or misaligned, `header` has as many readable bytes as it claims.
    unsafe fn fields<T: Pod>(header: *const Self) -> Outcome<T> {
        let mut fields = T::zeroed();
        // SAFETY: the length is within both structs, and any bytes make a `Pod`.
        unsafe {
            let len = Self::fields_len("config", header)?.min(size_of::<T>());
            ptr::copy_nonoverlapping(header.add(1).cast::<u8>(), (&raw mut fields).cast(), len);
        }
        Ok(fields)
    }
}

/// Returns whether an `ncclConfig_t` asks for a non-blocking communicator. A null one leaves it
/// `inherited`. As in NCCL, `NCCL_COMM_BLOCKING` overrides both.
///
/// # Safety
///
/// As for [`Header::fields`].
pub(crate) unsafe fn is_non_blocking(config: *const Header, inherited: bool) -> Outcome<bool> {
    // SAFETY: the caller passes a struct that is as long as it claims.
    let asked = match (!config.is_null()).then(|| unsafe { Header::fields(config) }).transpose()? {
        None => inherited,
        Some(0) => true,
        Some(1 | UNSET) => false,
        Some(other) => {
            let problem = format_args!("is {other}, but must be 0 or 1");
            return Err(CError::argument("config->blocking", problem));
        }
    };
    let blocking = iccl_core::settings::Env::process().switch("NCCL_COMM_BLOCKING")?;
    Ok(blocking.map_or(asked, |blocking| !blocking))
}

/// The fields of an `ncclCollConfig_t`. Pointers are kept as addresses.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct CollectiveFields {
    extensions: usize,
    tuning: [c_int; 4],
    algorithms: usize,
    forces_algorithms: c_int,
    cta_policy: c_int,
    profiler_tag: u64,
    launch_event: usize,
}

/// Checks an `ncclCollConfig_t`, and returns the event that it wants recorded, if any.
///
/// # Safety
///
/// As for [`Header::fields`], and the struct's strings are null or readable.
#[cold]
pub(crate) unsafe fn launch_event(config: *const Header) -> Outcome<Option<usize>> {
    // SAFETY: the caller passes a struct that is as long as it claims.
    let fields: CollectiveFields = unsafe { Header::fields(config) }?;
    let algorithms = ptr::with_exposed_provenance::<u8>(fields.algorithms);
    // SAFETY: a string that is not null has at least its NUL.
    let first = unsafe { algorithms.as_ref() };
    // A list that starts with `^` only rules algorithms out, as XLA's does.
    if fields.forces_algorithms != 0 && !matches!(first, None | Some(0 | b'^')) {
        let problem = "names NCCL's algorithms, which InfiniCCL does not have; \
                       leave it null, or set `forceAlgSelection` to 0";
        return Err(CError::argument("config->algSelection", problem));
    }
    Ok(Some(fields.launch_event).filter(|&event| event != 0))
}

/// Returns whether an `ncclEncryptionConfig_t` asks for encryption.
///
/// # Safety
///
/// As for [`Header::fields`].
pub(crate) unsafe fn asks_for_encryption(config: *const Header) -> Outcome<bool> {
    // SAFETY: the caller passes a struct that is as long as it claims.
    Ok(unsafe { Header::fields::<c_int>(config) }? != 0)
}
