//! Finds the real NCCL in a process in which `libnccl.so.2` is our drop-in, and keeps it from
//! calling the drop-in.

use std::collections::HashSet;
use std::ffi::{CStr, OsStr, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{self, Path, PathBuf};
use std::{env, fs};

use iccl_core::Vendor;
use iccl_core::settings::Env;
use iccl_os::loader::{self, Handle};
use libloading::Library;

/// The name of NCCL's file, and the SONAME of the drop-in.
pub(crate) const NCCL: &str = "libnccl.so.2";

/// The variable that names NVIDIA's library.
pub(crate) const REAL_NCCL: &str = "INFINICCL_REAL_NCCL";

/// The symbol that only the drop-in exports.
const MARKER: &CStr = c"infinicclNcclDropIn";

/// The file that [`REAL_NCCL`] names.
pub(crate) fn named_library() -> Option<PathBuf> {
    path::absolute(Env::process().get(REAL_NCCL)?).ok()
}

/// Checks that a vendor's `library` is no copy of the drop-in, and calls none.
pub(crate) fn separate(library: &Library) -> Result<(), String> {
    let address = |name: &CStr| {
        // SAFETY: any symbol's address is a valid raw pointer, and this one is never dereferenced.
        unsafe { library.get::<*const c_void>(name.to_bytes_with_nul()) }.ok().map(|it| it.addr())
    };
    if address(MARKER).is_some() {
        return Err("is InfiniCCL's drop-in".into());
    }
    // RCCL's functions have NCCL's names too.
    let (Some(_), Some(own)) = (Handle::DEFAULT.find_symbol(MARKER), address(c"ncclGetVersion"))
    else {
        return Ok(());
    };
    loader::bind_to_itself(own, &["nccl", "pnccl"])
        .map_err(|cause| format!("cannot be kept from calling the drop-in: {cause}"))?;
    let path = loader::object_of(own).unwrap_or_default();
    tracing::info!("the vendor library behind the drop-in is {}", path.to_string_lossy());
    Ok(())
}

/// If the loader answers a request for [`NCCL`] with the drop-in, returns the other files of that
/// name, the best for `vendor` first.
pub(crate) fn hidden_libraries(vendor: Vendor) -> Option<Vec<PathBuf>> {
    let marker = loader::reopen(c"libnccl.so.2", libc::RTLD_LOCAL)?.find_symbol(MARKER)?;
    let to_path = |name: &CStr| PathBuf::from(OsStr::from_bytes(name.to_bytes()));
    let drop_in = to_path(&loader::object_of(marker.addr().get())?);
    let loaded = Vec::from_iter(loader::loaded_objects().iter().map(|name| to_path(name)));

    let mut paths = Vec::from_iter(loaded.iter().filter(|it| has_name(it, "libnccl.so")).cloned());
    paths.extend(loader::search_path(NCCL));
    if vendor == Vendor::Nvidia {
        let in_wheel = |packages: PathBuf| packages.join("nvidia/nccl/lib").join(NCCL);
        paths.extend(python_package_directories(&loaded).map(in_wheel));
        let runtimes = loaded.iter().filter(|path| has_name(path, "libcudart.so"));
        paths.extend(runtimes.map(|runtime| runtime.with_file_name(NCCL)));
    }
    let mut seen = HashSet::<_>::from_iter(drop_in.canonicalize());
    paths.retain(|path| path.canonicalize().is_ok_and(|file| seen.insert(file)));
    Some(paths)
}

/// The directories in which pip may have installed NVIDIA's wheel: those from which the process has
/// loaded a package's library, and those of the interpreter that it runs.
fn python_package_directories(loaded: &[PathBuf]) -> impl Iterator<Item = PathBuf> {
    let in_use = loaded.iter().flat_map(|path| path.ancestors()).filter_map(|directory| {
        match directory.file_name()?.to_str()? {
            "site-packages" | "dist-packages" => Some(directory),
            // `pip install --target` takes a directory of any name.
            "nvidia" => directory.parent(),
            _ => None,
        }
    });
    // `/proc/self/exe` would lead out of a virtual environment. The second path is that of the
    // interpreter if the first is a script's.
    let programs = loader::executed_path().into_iter().chain(env::args_os().next().map(Into::into));
    let libraries = programs.filter(|program| has_name(program, "python"));
    let libraries = libraries.filter_map(|program| Some(program.parent()?.parent()?.join("lib")));
    let versions = libraries.flat_map(fs::read_dir).flatten().flatten().map(|entry| entry.path());
    let versions = versions.filter(|version| has_name(version, "python"));
    in_use.map(Path::to_owned).chain(versions.map(|version| version.join("site-packages")))
}

/// Whether the last component of `path` starts with `prefix`.
fn has_name(path: &Path, prefix: &str) -> bool {
    path.file_name().is_some_and(|name| name.as_bytes().starts_with(prefix.as_bytes()))
}
