//! Shows variables to a library that can be configured only through the environment.
//!
//! `setenv` may free the array that another thread is reading. Here that array is never changed:
//! `environ` points to a copy for a while, and no copy is ever freed.

use std::ffi::{CStr, c_char};
use std::ptr;
use std::sync::Mutex;
use std::sync::atomic::{AtomicPtr, Ordering};

use iccl_core::lock;

/// The address of a `NAME=value`, or 0 at the end of an array.
type Entry = usize;

unsafe extern "C" {
    /// An `AtomicPtr` has the layout of the C library's `char **`.
    safe static environ: AtomicPtr<Entry>;
}

/// The latest copy, which is used again as long as the environment stays the same.
struct Copy {
    entries: Vec<Entry>,
    array: usize,
}

static LATEST: Mutex<Option<Copy>> = Mutex::new(None);

/// Runs `work` while `getenv` finds `variables`, each a `NAME=value`, in place of the program's.
/// Other threads may read the environment meanwhile. `work` must not call this function.
pub fn with_variables<T>(variables: &[&'static CStr], work: impl FnOnce() -> T) -> T {
    if variables.is_empty() {
        return work();
    }
    let mut latest = lock(&LATEST);
    let ours = Vec::from_iter(variables.iter().map(|it| it.as_ptr().expose_provenance()));
    let original = environ.load(Ordering::Acquire);
    let is_hidden = |&entry: &Entry| ours.iter().any(|&it| name_of(it) == name_of(entry));
    let (hidden, kept): (Vec<_>, Vec<_>) = current_entries().into_iter().partition(is_hidden);
    let entries = [kept, ours.clone()].concat();
    let copy = latest.take().filter(|copy| copy.entries == entries);
    let copy = copy.unwrap_or_else(|| Copy { array: leak(&entries).expose_provenance(), entries });
    let array = ptr::with_exposed_provenance_mut(copy.array);
    environ.store(array, Ordering::Release);

    let outcome = work();

    let mut now = current_entries();
    if environ.load(Ordering::Acquire) == array && now == copy.entries {
        environ.store(original, Ordering::Release);
        *latest = Some(copy);
    } else {
        // The library has set a variable itself, which may have freed the original array.
        now.retain(|entry| !ours.contains(entry));
        environ.store(leak(&[now, hidden].concat()), Ordering::Release);
    }
    outcome
}

fn leak(entries: &[Entry]) -> *mut Entry {
    [entries, &[0]].concat().leak().as_mut_ptr()
}

fn current_entries() -> Vec<Entry> {
    let array = environ.load(Ordering::Acquire);
    if array.is_null() {
        return Vec::new();
    }
    // SAFETY: the array ends with a null pointer. As for `getenv`, no other thread may be in `setenv`.
    (0..).map(|index| unsafe { array.add(index).read() }).take_while(|&entry| entry != 0).collect()
}

fn name_of(entry: Entry) -> &'static [u8] {
    // SAFETY: every entry is from the environment or from a `&'static CStr`, and the C library does
    // not free a string while it is in the environment.
    let text = unsafe { CStr::from_ptr(ptr::with_exposed_provenance::<c_char>(entry)) };
    text.to_bytes().split(|&byte| byte == b'=').next().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use std::env;

    use super::*;

    #[test]
    fn variables_are_seen_only_meanwhile_and_the_copy_is_used_again() {
        let before = Vec::from_iter(env::vars_os());
        let look = || {
            let [added, hiding] = ["ICCL_ADDED", "CARGO_PKG_NAME"].map(|it| env::var(it).unwrap());
            assert_eq!((&*added, &*hiding), ("1", "another"));
            environ.load(Ordering::Acquire)
        };
        let variables = [c"ICCL_ADDED=1", c"CARGO_PKG_NAME=another"];
        assert_eq!(with_variables(&variables, look), with_variables(&variables, look));
        assert_eq!(Vec::from_iter(env::vars_os()), before);
    }
}
