//! Finds a vendor's library, or reports every place where it was looked for.

use std::path::{Path, PathBuf};
use std::{env, fs, iter};

use iccl_core::Vendor;
use libloading::Library;

use crate::drop_in::{self, NCCL, REAL_NCCL};
use crate::vendors::VendorSpec;

/// An open library. It is never closed, because vendors' libraries leave threads running.
pub(crate) struct Found {
    pub library: &'static Library,
    pub path: PathBuf,
    /// The vendor's directory in which it was found, unless it was on the loader's search path.
    pub root: Option<PathBuf>,
}

/// Some files to try.
struct Place {
    /// What the error calls it if none of them exists.
    name: String,
    paths: Vec<PathBuf>,
    /// See [`Found::root`].
    root: Option<PathBuf>,
}

/// Opens each of `files` until `accept` succeeds, and returns its result. The search covers the
/// directories that the vendor's variables name, then the loader's path, then what the drop-in
/// hides from the loader, then the default directories.
///
/// The error lists every place that was tried.
pub(crate) fn search<T>(
    spec: &VendorSpec,
    files: &[&str],
    accept: impl Fn(Found) -> Result<T, String>,
) -> Result<T, String> {
    let VendorSpec { vendor, root_variables: variables, default_roots, directories, .. } = *spec;
    let is_nvidias_nccl = vendor == Vendor::Nvidia && files == [NCCL];
    if is_nvidias_nccl && let Some(path) = drop_in::named_library() {
        let name = format!("{}, which {REAL_NCCL} names", path.display());
        return first_accepted([Place { name, paths: vec![path], root: None }], files, accept);
    }
    let in_directory = |directory: PathBuf, name, root| Place {
        name,
        paths: files.iter().map(|file| directory.join(file)).collect(),
        root,
    };
    let under = |root: PathBuf| {
        directories.iter().map(move |it| {
            in_directory(root.join(it), root.join(it).display().to_string(), Some(root.clone()))
        })
    };
    let named = variables.iter().filter_map(env::var_os).filter(|root| !root.is_empty());
    let named = named.filter_map(|root| std::path::absolute(root).ok()).flat_map(under);
    let by_name = in_directory(PathBuf::new(), "the loader's path (LD_LIBRARY_PATH)".into(), None);
    // The request by name may be what loads the drop-in, so this is evaluated after it.
    let hidden = iter::once_with(|| {
        let paths = (files == [NCCL]).then(|| drop_in::hidden_libraries(vendor))??;
        let name = "this process, the rest of the loader's path or Python's packages".into();
        Some(Place { name, paths, root: None })
    });
    let defaults = default_roots.iter().map(PathBuf::from).flat_map(under);
    let places = named.chain([by_name]).chain(hidden.flatten()).chain(defaults);
    first_accepted(places, files, accept).map_err(|problems| match variables.first() {
        Some(name) => format!("{problems}; {name} names the installation"),
        None if is_nvidias_nccl => format!("{problems}; {REAL_NCCL} names NVIDIA's file"),
        None => problems,
    })
}

fn first_accepted<T>(
    places: impl IntoIterator<Item = Place>,
    files: &[&str],
    accept: impl Fn(Found) -> Result<T, String>,
) -> Result<T, String> {
    let (mut absent, mut problems) = (Vec::new(), Vec::new());
    for Place { name, paths, root } in places {
        let before = problems.len();
        for path in paths {
            let found = |library| Found { library, path: path.clone(), root: root.clone() };
            match open(&path).map(|opened| opened.map(found).and_then(&accept)) {
                Some(Ok(accepted)) => return Ok(accepted),
                Some(Err(problem)) => problems.push(format!("{}: {problem}", path.display())),
                None => {}
            }
        }
        if problems.len() == before {
            absent.push(name);
        }
    }
    if !absent.is_empty() {
        problems.push(format!("there is no {} in {}", files.join(" or "), absent.join(", ")));
    }
    Err(problems.join("; "))
}

/// Whether the process has loaded any version of the library `file`, from anywhere.
pub(crate) fn is_loaded(file: &str) -> bool {
    let name = format!("/{}.so", file.split_once(".so").map_or(file, |(stem, _)| stem));
    fs::read("/proc/self/maps").is_ok_and(|maps| String::from_utf8_lossy(&maps).contains(&name))
}

/// Opens the library at `path`. Returns `None` if there is no such file.
fn open(path: &Path) -> Option<Result<&'static Library, String>> {
    // SAFETY: the file has the name of a vendor's library, and lies where the user or the system
    // put it. Its initialisers are trusted as those of a library that we had linked would be.
    match unsafe { Library::new(path) } {
        Ok(library) => Some(Ok(Box::leak(Box::new(library)))),
        Err(error) => {
            // The loader's error names the missing file, which may be a dependency of this one.
            let text = error.to_string();
            let own = text.strip_prefix(&format!("{}: ", path.display()));
            let is_absent = own.is_some_and(|text| text.starts_with("cannot open shared object"));
            (!is_absent).then(|| Err(own.unwrap_or(&text).into()))
        }
    }
}
