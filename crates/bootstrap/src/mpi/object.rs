//! Finds MPI among the shared objects of this process.

use std::ffi::{CStr, CString, OsStr, c_int, c_void};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::ptr::NonNull;

/// Profilers wrap the `MPI_` names, but only the library itself has the `PMPI_` ones.
const MARK: &CStr = c"PMPI_Initialized";

/// The shared object that implements MPI. It stays loaded from here on.
pub(super) struct Object {
    pub path: PathBuf,
    /// `RTLD_DEFAULT` if the library is a part of the program.
    handle: *mut c_void,
}

// SAFETY: the loader's functions may be called from any thread, and the handle is never closed.
unsafe impl Send for Object {}
// SAFETY: as above.
unsafe impl Sync for Object {}

impl Object {
    pub(super) fn find() -> Option<Self> {
        // Where there are two, the one that the program's calls reach comes first.
        let mark = look_up(libc::RTLD_DEFAULT, MARK).or_else(|| {
            loaded_objects()
                .iter()
                .filter(|path| is_named_like_mpi(path))
                .find_map(|path| look_up(reopen(path, libc::RTLD_LOCAL)?.as_ptr(), MARK))
        })?;
        let path = object_of(mark.as_ptr())?;
        // Some builds of Open MPI have plug-ins that expect its symbols in the global scope.
        let handle = reopen(&path, libc::RTLD_GLOBAL).map_or(libc::RTLD_DEFAULT, NonNull::as_ptr);
        Some(Self { path: OsStr::from_bytes(path.as_bytes()).into(), handle })
    }

    /// Whether this object, rather than another MPI in the process, has `name`.
    pub(super) fn defines(&self, name: &CStr) -> bool {
        look_up(self.handle, name).is_some()
    }

    /// The address that `name` has for the program. That may be outside this object: the linker
    /// copies Open MPI's predefined handles into a program that uses them.
    pub(super) fn symbol(&self, name: &CStr) -> Option<NonNull<c_void>> {
        look_up(libc::RTLD_DEFAULT, name).or_else(|| look_up(self.handle, name))
    }
}

/// Keeps the object that holds `address` loaded, whoever calls `dlclose`.
pub(super) fn pin(address: *const c_void) {
    _ = object_of(address).map(|path| reopen(&path, libc::RTLD_LOCAL));
}

pub(super) fn look_up(handle: *mut c_void, name: &CStr) -> Option<NonNull<c_void>> {
    // SAFETY: within this module's parent, a handle is `RTLD_DEFAULT` or one that is never closed.
    NonNull::new(unsafe { libc::dlsym(handle, name.as_ptr()) })
}

fn reopen(path: &CStr, scope: c_int) -> Option<NonNull<c_void>> {
    let flags = libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE | scope;
    // SAFETY: `RTLD_NOLOAD` loads nothing, so no foreign initialiser runs.
    NonNull::new(unsafe { libc::dlopen(path.as_ptr(), flags) })
}

fn object_of(address: *const c_void) -> Option<CString> {
    let mut info = MaybeUninit::<libc::Dl_info>::zeroed();
    // SAFETY: `dladdr` takes any address. It leaves the name null or sets it to a C string.
    unsafe {
        libc::dladdr(address, info.as_mut_ptr());
        let name = info.assume_init().dli_fname;
        (!name.is_null()).then(|| CStr::from_ptr(name).into())
    }
}

fn loaded_objects() -> Vec<CString> {
    unsafe extern "C" fn note(info: *mut libc::dl_phdr_info, _: usize, to: *mut c_void) -> c_int {
        // SAFETY: the loader passes a valid description, and `to` is the vector below.
        unsafe {
            if !(*info).dlpi_name.is_null() {
                (*to.cast::<Vec<CString>>()).push(CStr::from_ptr((*info).dlpi_name).into());
            }
        }
        0
    }
    let mut paths = Vec::<CString>::new();
    // SAFETY: `note` gets the vector that it expects, and nothing else uses that meanwhile.
    unsafe { libc::dl_iterate_phdr(Some(note), (&raw mut paths).cast()) };
    paths
}

fn is_named_like_mpi(path: &CStr) -> bool {
    let name = path.to_bytes().rsplit(|&byte| byte == b'/').next();
    name.is_some_and(|name| name.starts_with(b"libmpi"))
}
