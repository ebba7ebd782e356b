//! Queries to the dynamic loader about the shared objects in this process.

mod rebind;
mod search_path;

use std::ffi::{CStr, CString, OsStr, c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::ptr::NonNull;

pub use rebind::bind_to_itself;
pub use search_path::search_path;

/// Keeps the shared object that contains `address` loaded, even if somebody calls `dlclose` on it.
pub fn pin(address: *const c_void) {
    _ = object_of(address.addr()).map(|path| reopen(&path, libc::RTLD_LOCAL));
}

/// A scope in which to look up symbols. It stays valid for as long as the process lives.
pub struct Handle(*mut c_void);

// SAFETY: the loader's functions may be called from any thread, and the handle is never closed.
unsafe impl Send for Handle {}
// SAFETY: the only use of a shared handle is `dlsym`, which is thread-safe.
unsafe impl Sync for Handle {}

impl Handle {
    /// The program's global scope, `RTLD_DEFAULT`.
    pub const DEFAULT: Self = Self(libc::RTLD_DEFAULT);

    /// Returns the address of the symbol `name`, if this scope has one.
    pub fn find_symbol(&self, name: &CStr) -> Option<NonNull<c_void>> {
        // SAFETY: the handle is `RTLD_DEFAULT`, or comes from `reopen` and is never closed.
        NonNull::new(unsafe { libc::dlsym(self.0, name.as_ptr()) })
    }
}

/// Opens a shared object that is already loaded, and keeps it loaded for good. `scope` is
/// `RTLD_LOCAL` or `RTLD_GLOBAL`.
pub fn reopen(path: &CStr, scope: c_int) -> Option<Handle> {
    let flags = libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE | scope;
    // SAFETY: `RTLD_NOLOAD` loads nothing, so no foreign initialiser runs.
    let handle = unsafe { libc::dlopen(path.as_ptr(), flags) };
    (!handle.is_null()).then_some(Handle(handle))
}

/// Returns the path of the shared object that contains `address`.
pub fn object_of(address: usize) -> Option<CString> {
    let mut info = MaybeUninit::<libc::Dl_info>::zeroed();
    // SAFETY: `dladdr` takes any address. It leaves the name null or sets it to a C string.
    unsafe {
        libc::dladdr(std::ptr::without_provenance(address), info.as_mut_ptr());
        let name = info.assume_init().dli_fname;
        (!name.is_null()).then(|| CStr::from_ptr(name).into())
    }
}

/// Returns the path by which the program was started, with its links unresolved.
pub fn executed_path() -> Option<PathBuf> {
    // SAFETY: this entry is 0, or the address of a C string that lasts as long as the process.
    let name = unsafe {
        let address = libc::getauxval(libc::AT_EXECFN) as usize;
        (address != 0).then(|| CStr::from_ptr(std::ptr::with_exposed_provenance::<c_char>(address)))
    };
    name.map(|name| OsStr::from_bytes(name.to_bytes()).into())
}

/// Returns the paths of all loaded shared objects.
pub fn loaded_objects() -> Vec<CString> {
    unsafe extern "C" fn push_path(
        info: *mut libc::dl_phdr_info,
        _: usize,
        to: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader passes a valid description, and `to` is the vector below.
        unsafe {
            if !(*info).dlpi_name.is_null() {
                (*to.cast::<Vec<CString>>()).push(CStr::from_ptr((*info).dlpi_name).into());
            }
        }
        0
    }
    let mut paths = Vec::<CString>::new();
    // SAFETY: `push_path` gets the vector that it expects, and nothing else uses that meanwhile.
    unsafe { libc::dl_iterate_phdr(Some(push_path), (&raw mut paths).cast()) };
    paths
}
