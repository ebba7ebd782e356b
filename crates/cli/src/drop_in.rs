//! `--nccl`: finds this installation's drop-in `libnccl.so.2`, and makes ranks load it.

use std::ffi::{OsStr, OsString};
use std::fs::DirBuilder;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{DirBuilderExt, symlink};
use std::path::{Path, PathBuf};
use std::{env, io};

use iccl_core::{Context, ErrorDetail, Result};
use iccl_os::loader;

const SONAME: &str = "libnccl.so.2";

/// Some programs, such as those on cudarc, open NCCL by this name. The loader knows a preloaded
/// library only by its SONAME, so a file of this name must be on its search path.
const UNVERSIONED: &str = "libnccl.so";

/// The variables from which programs take the path of NCCL.
const PATH_VARIABLES: [&str; 2] = ["VLLM_NCCL_SO_PATH", "SGLANG_NCCL_SO_PATH"];

/// The drop-in of the installation that this code is part of.
pub(crate) fn installed() -> Result<PathBuf> {
    let own = loader::object_of((installed as *const ()).addr()).unwrap_or_default();
    let own = Path::new(OsStr::from_bytes(own.to_bytes()));
    let (places, advice) = if own.extension().is_some_and(|it| it == "so") {
        let in_wheel = own.with_file_name("lib").join(SONAME);
        (vec![in_wheel], "build the wheel with pip or python/build_wheel.py, and not maturin alone")
    } else {
        let program = env::current_exe().context("find this program's file")?;
        let prefix = program.ancestors().nth(2).unwrap_or(Path::new("/"));
        let built = program.with_file_name("libinfiniccl_nccl.so");
        let advice = "scripts/install.sh installs it, and `cargo build -p iccl-nccl` builds it";
        (vec![prefix.join("lib/infiniccl").join(SONAME), built], advice)
    };
    let found = places.iter().filter_map(|path| path.canonicalize().ok()).find(|it| it.is_file());
    found.ok_or_else(|| {
        let places = Vec::from_iter(places.iter().map(|path| path.display().to_string()));
        let cause = format!("there is no {}; {advice}", places.join(" or "));
        ErrorDetail::System { action: format!("find the drop-in {SONAME}"), cause }.into()
    })
}

/// A path to the drop-in `libnccl.so.2` that `LD_PRELOAD` can hold. `libnccl.so` is beside it.
///
/// # Errors
///
/// If the drop-in is not installed, or if it needs links that cannot be made.
pub fn drop_in_path() -> Result<PathBuf> {
    let file = installed()?;
    if is_preloadable(&file) && leads_to(&file.with_file_name(UNVERSIONED), &file) {
        return Ok(file);
    }
    make_links(&file).or_else(|cause| {
        if is_preloadable(&file) {
            tracing::warn!("programs that open {UNVERSIONED} will not get the drop-in: {cause}");
            return Ok(file);
        }
        let action = format!("preload {}", file.display());
        let cause =
            format!("LD_PRELOAD cannot hold a path with {SEPARATORS_IN_WORDS}, and {cause}");
        Err(ErrorDetail::System { action, cause }.into())
    })
}

/// The variables that make a process load the drop-in. `current` returns the value that one would
/// otherwise have.
pub(crate) fn variables(
    current: impl Fn(&str) -> Option<OsString>,
) -> Result<Vec<(&'static str, OsString)>> {
    let path = drop_in_path()?;
    // Sanitizers must stay first, and profilers ahead of the NCCL that they wrap.
    let is_nccl = |entry: &Path| {
        entry.file_name().is_some_and(|it| it.as_bytes().starts_with(UNVERSIONED.as_bytes()))
    };
    let preload = insert(&path, &current("LD_PRELOAD").unwrap_or_default(), b" :", is_nccl);
    let directory = path.parent().unwrap_or(&path);
    let search = insert(directory, &current("LD_LIBRARY_PATH").unwrap_or_default(), b":", |_| true);
    let named = PATH_VARIABLES.map(|name| (name, path.clone().into()));
    Ok([("LD_PRELOAD", preload), ("LD_LIBRARY_PATH", search)].into_iter().chain(named).collect())
}

/// Returns `list` with `new` in it once: before the first entry that it `precedes`, or else last.
fn insert(new: &Path, list: &OsStr, separators: &[u8], precedes: fn(&Path) -> bool) -> OsString {
    let (new, list) = (new.as_os_str().as_bytes(), list.as_bytes());
    let mut entries = Vec::from_iter(list.split(|byte| separators.contains(byte)));
    // An empty entry of a list of directories is the working directory, but an empty list has none.
    entries.retain(|&entry| entry != new && !list.is_empty());
    let index = entries.iter().position(|entry| precedes(OsStr::from_bytes(entry).as_ref()));
    entries.insert(index.unwrap_or(entries.len()), new);
    OsString::from_vec(entries.join(&b':'))
}

const SEPARATORS_IN_WORDS: &str = "a space, a colon, a semicolon or a dollar sign";

/// The loader splits its variables at the first three of these, and expands words after the last.
fn is_preloadable(path: &Path) -> bool {
    !path.as_os_str().as_bytes().iter().any(|byte| b" :;$".contains(byte))
}

fn leads_to(link: &Path, file: &Path) -> bool {
    link.canonicalize().is_ok_and(|target| target == file)
}

/// Gives `file` both of NCCL's names in a directory under the user's home, and returns the first.
/// A wheel cannot hold links, and Cargo builds the file under another name.
fn make_links(file: &Path) -> Result<PathBuf, String> {
    let home = env::home_dir().filter(|home| home.is_absolute() && is_preloadable(home));
    let home = home.ok_or("there is no home directory with a plain path for links to it")?;
    let mut hasher = DefaultHasher::new();
    file.hash(&mut hasher);
    let directory = home.join(format!(".infiniccl/nccl/{:016x}", hasher.finish()));
    let make = || -> io::Result<()> {
        DirBuilder::new().recursive(true).mode(0o700).create(&directory)?;
        for link in [SONAME, UNVERSIONED].map(|name| directory.join(name)) {
            // Another process may have made it.
            symlink(file, &link)
                .or_else(|it| if leads_to(&link, file) { Ok(()) } else { Err(it) })?;
        }
        Ok(())
    };
    make().map_err(|cause| {
        format!("no link to it can be made in {}: {cause}", directory.display())
    })?;
    Ok(directory.join(SONAME))
}
