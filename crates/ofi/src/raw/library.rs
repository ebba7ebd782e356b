//! The few functions that `libfabric.so.1` exports. All others are reached through its objects.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::ManuallyDrop;
use std::sync::OnceLock;

use iccl_core::settings::Env;
use iccl_core::{Error, ErrorDetail, Result};
use iccl_os::process::{self, ForkGuard};

use super::parameters;
use super::sys::{GetInfo, fi_fabric_attr, fi_info, fid_fabric};
use super::verbs::Verbs;
use crate::adapters::Sysfs;

const SONAME: &str = "libfabric.so.1";

/// The oldest version of the interface that has all we need.
const MIN_VERSION: u32 = release(1, 9);

/// The newest version whose manual this crate follows.
const MAX_VERSION: u32 = release(1, 18);

pub(super) const fn release(major: u32, minor: u32) -> u32 {
    major << 16 | minor
}

/// The inverse of [`release`], as text.
pub(super) fn show(release: u32) -> String {
    format!("{}.{}", release >> 16, release & 0xffff)
}

pub(super) struct Library {
    /// The version of the interface to ask for.
    pub version: u32,
    /// The library's own version.
    pub release: u32,
    /// Whether the caller has only inherited the library, and the adapters that it has opened.
    pub fork_guard: ForkGuard,
    /// `None` on a node without an RDMA adapter.
    pub verbs: Option<Verbs>,
    variables: Vec<&'static CStr>,
    pub getinfo: GetInfo,
    pub dupinfo: unsafe extern "C" fn(*const fi_info) -> *mut fi_info,
    pub freeinfo: unsafe extern "C" fn(*mut fi_info),
    pub fabric:
        unsafe extern "C" fn(*mut fi_fabric_attr, *mut *mut fid_fabric, *mut c_void) -> c_int,
    strerror: unsafe extern "C" fn(c_int) -> *const c_char,
}

static LIBRARY: OnceLock<Result<Library>> = OnceLock::new();

impl Library {
    /// Loads the library on first use. It is never unloaded.
    pub(super) fn get() -> Result<&'static Self> {
        // One of Debian's providers takes over SIGINT, SIGTERM and SIGSEGV as it is loaded.
        let load = || process::keeping_signal_handlers(Self::load);
        LIBRARY.get_or_init(load).as_ref().map_err(Clone::clone)
    }

    /// Runs `call`, in which libfabric may read its parameters.
    pub(super) fn with_parameters<T>(&self, call: impl FnOnce() -> T) -> T {
        process::with_variables(&self.variables, call)
    }

    fn load() -> Result<Self> {
        let missing = |cause: libloading::Error| ErrorDetail::System {
            action: "load libfabric; install it, or add its directory to LD_LIBRARY_PATH".into(),
            cause: cause.to_string(),
        };
        // SAFETY: the library of this name is libfabric, these are the types that its headers give
        // its functions, and it is never unloaded.
        unsafe {
            let library = ManuallyDrop::new(libloading::Library::new(SONAME).map_err(missing)?);
            let found = library.get::<extern "C" fn() -> u32>(b"fi_version").map_err(missing)?();
            if found < MIN_VERSION {
                let problem =
                    format!("libfabric is version {}, and must be 1.9 or later", show(found));
                return Err(ErrorDetail::Unsupported(problem).into());
            }
            let has_adapter = !Sysfs::real().active_adapters().is_empty();
            let verbs = has_adapter.then(Verbs::query).flatten();
            let variables =
                verbs.as_ref().map(|it| parameters::variables(found, it, &Env::process()));
            Ok(Self {
                version: found.min(MAX_VERSION),
                release: found,
                fork_guard: ForkGuard::current(),
                verbs,
                variables: variables.unwrap_or_default(),
                getinfo: *library.get(b"fi_getinfo").map_err(missing)?,
                dupinfo: *library.get(b"fi_dupinfo").map_err(missing)?,
                freeinfo: *library.get(b"fi_freeinfo").map_err(missing)?,
                fabric: *library.get(b"fi_fabric").map_err(missing)?,
                strerror: *library.get(b"fi_strerror").map_err(missing)?,
            })
        }
    }
}

/// The error of `call`, whose `code` may have either sign.
#[cold]
pub(super) fn error(call: &str, code: c_int) -> Error {
    let code = code.saturating_abs();
    // SAFETY: `fi_strerror` takes any number, and returns a C string that lasts.
    let explain = |library: &Library| unsafe { text((library.strerror)(code)) };
    let text = Library::get().map(explain).unwrap_or_default();
    ErrorDetail::Vendor { call: call.into(), code, text }.into()
}

/// Turns what `call` returned into a result.
pub(super) fn check(call: &str, code: c_int) -> Result<()> {
    if code < 0 { Err(error(call, code)) } else { Ok(()) }
}

/// Unwraps a function of an object's table, which a provider may leave out.
#[inline]
pub(super) fn require_fn<F>(call: &str, function: Option<F>) -> Result<F> {
    function.ok_or_else(|| error(call, libc::ENOSYS))
}

/// # Safety
///
/// `string` is null or a C string.
pub(super) unsafe fn text(string: *const c_char) -> String {
    if string.is_null() {
        return String::new();
    }
    // SAFETY: `string` is not null, so this function requires it to be a C string.
    unsafe { CStr::from_ptr(string) }.to_string_lossy().into_owned()
}
