//! Where the loader would look for a library if none of that name were loaded.

use std::ffi::{CStr, OsStr, c_char, c_int, c_uint};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{fs, ptr};

const RTLD_DI_SERINFO: c_int = 4;
const RTLD_DI_SERINFOSIZE: c_int = 5;

/// glibc's `Dl_serinfo`. Its `Dl_serpath`s follow it, and then their names.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Header {
    bytes: usize,
    count: c_uint,
}

#[repr(C)]
struct Directory {
    name: *const c_char,
    flags: c_uint,
}

/// The paths that the loader would try for the program's library `file`, in its order: the
/// program's run path and `LD_LIBRARY_PATH`, the cache of `ldconfig`, and the system's directories.
pub fn search_path(file: &str) -> Vec<PathBuf> {
    let mut paths = Vec::from_iter(directories().iter().map(|directory| directory.join(file)));
    let is_system = |path: &PathBuf| {
        ["/lib", "/lib64", "/usr/lib", "/usr/lib64"].iter().any(|it| path.starts_with(it))
    };
    let first_system = paths.iter().rposition(|path| !is_system(path)).map_or(0, |last| last + 1);
    paths.splice(first_system..first_system, cached(file));
    paths
}

/// Every format of the cache has its paths as C strings.
fn cached(file: &str) -> Vec<PathBuf> {
    let cache = fs::read("/etc/ld.so.cache").unwrap_or_default();
    let strings = cache.split(|&byte| byte == 0).map(|it| Path::new(OsStr::from_bytes(it)));
    strings.filter(|path| path.is_absolute() && path.ends_with(file)).map(Path::to_owned).collect()
}

fn directories() -> Vec<PathBuf> {
    let mut header = Header::default();
    // SAFETY: a null name opens the program, which loads nothing. The first query fills in a header.
    // The second gets a buffer that starts with that header and has the size that it states. It
    // fills in `count` directories, whose names are C strings in the same buffer.
    unsafe {
        let program = libc::dlopen(ptr::null(), libc::RTLD_LAZY);
        if program.is_null()
            || libc::dlinfo(program, RTLD_DI_SERINFOSIZE, (&raw mut header).cast()) != 0
        {
            return Vec::new();
        }
        let mut buffer = vec![header; header.bytes / size_of::<Header>() + 1];
        if libc::dlinfo(program, RTLD_DI_SERINFO, buffer.as_mut_ptr().cast()) != 0 {
            return Vec::new();
        }
        let first = buffer.as_ptr().add(1).cast::<Directory>();
        let names = (0..header.count as usize).map(|nth| CStr::from_ptr((*first.add(nth)).name));
        names.map(|name| OsStr::from_bytes(name.to_bytes()).into()).collect()
    }
}

#[cfg(all(test, target_env = "gnu"))]
mod tests {
    use super::*;
    use crate::loader::loaded_objects;

    #[test]
    fn the_path_leads_to_the_c_library_that_was_loaded() {
        let objects = loaded_objects();
        let mut objects = objects.iter().map(|it| Path::new(OsStr::from_bytes(it.to_bytes())));
        let loaded = objects.find(|path| path.ends_with("libc.so.6")).unwrap();
        assert!(search_path("libc.so.6").iter().any(|path| path == loaded), "{loaded:?}");
    }
}
