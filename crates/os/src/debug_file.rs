//! The file of `NCCL_DEBUG_FILE`, to which the drop-in writes its log.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{self, PathBuf};
use std::sync::OnceLock;

use iccl_core::nccl_variables::NcclVariables;
use iccl_core::{Context, Result};

static OPENED: OnceLock<(PathBuf, File)> = OnceLock::new();

/// Opens the file, if NCCL's variables name one. Call it once.
pub fn open() -> Result<()> {
    let system = rustix::system::uname();
    let hostname = system.nodename().to_string_lossy();
    let Some(name) = NcclVariables::followed().debug_file(&hostname, std::process::id()) else {
        return Ok(());
    };
    let open = || -> io::Result<_> {
        // Ranks may share the file, and must then not overwrite each other's lines.
        let file = File::options().create(true).append(true).open(&name)?;
        // This marks it as in use, where the file system has locks.
        _ = file.try_lock_shared();
        // `/dev/stdout` is a link, and what it leads to is not ours to empty.
        if fs::symlink_metadata(&name)?.is_file() {
            file.set_len(0)?;
        }
        Ok((path::absolute(&name)?, file))
    };
    _ = OPENED.set(open().context(format_args!("open NCCL_DEBUG_FILE, which is {name}"))?);
    Ok(())
}

/// The file, if it is open.
pub fn get() -> Option<&'static File> {
    OPENED.get().map(|(_, file)| file)
}

/// Adds `.infiniccl` to the file's name. Call this before using a vendor library that reads the same
/// variable, since that empties the file and then writes over what others add.
pub fn leave_name_to_vendor() {
    let Some((path, file)) = OPENED.get() else { return };
    let identity = |it: fs::Metadata| it.is_file().then(|| (it.dev(), it.ino()));
    let [named, ours] = [fs::symlink_metadata(path), file.metadata()].map(|it| identity(it.ok()?));
    // Another rank with the same file may have renamed it already.
    if named.is_some() && named == ours {
        let mut renamed = path.clone().into_os_string();
        renamed.push(".infiniccl");
        // An older file of that name is replaced, unless a rank that is running writes to it.
        let is_in_use = File::open(&renamed).is_ok_and(|it| it.try_lock().is_err());
        if !is_in_use {
            _ = fs::rename(path, renamed);
        }
    }
}
