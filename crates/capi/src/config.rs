//! Options for a new communicator.

use std::ffi::c_int;

use bytemuck::{Pod, Zeroable};
use comm::{Config, Device};
use iccl_ffi::error::{CError, Outcome};

use crate::timeout::timeout_of;
use crate::versioned::Versioned;

/// Options for a new communicator. Initialise this with `INFINICCL_CONFIG_INIT`. A field that is
/// zero has its default.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct infinicclConfig_t {
    /// The size of this struct as the program was compiled, which lets later versions add fields.
    pub struct_size: usize,
    /// How long joining, or a call, may wait without progress before it fails. The default is the
    /// variable `INFINICCL_TIMEOUT`, or else 600 seconds. `INFINITY` turns the timeout off.
    pub timeout_seconds: f64,
    /// If nonzero, the rank uses no device. By default it follows the variable `INFINICCL_DEVICE`,
    /// or else uses whichever device is present.
    pub host_only: c_int,
    /// If nonzero, reductions on devices are deterministic, and bitwise identical to those on CPUs.
    /// Every rank must pass the same value. The default is the variable `INFINICCL_REPRODUCIBLE`.
    pub reproducible: c_int,
}

impl Versioned for infinicclConfig_t {
    const BASE_SIZE: usize = 16;
}

/// Reads the options from a caller's struct.
///
/// # Safety
///
/// As for [`Versioned::read`].
pub(crate) unsafe fn read_config(config: *const infinicclConfig_t) -> Outcome<Config> {
    // SAFETY: the caller passes a `config` with as many readable bytes as it claims.
    let options = unsafe { infinicclConfig_t::read("config", config) }?;
    let mut config = Config::new();
    if options.host_only != 0 {
        config = config.device(Device::CPU);
    }
    if options.reproducible != 0 {
        config = config.reproducible(true);
    }
    match options.timeout_seconds {
        0.0 => Ok(config),
        seconds if seconds > 0.0 => Ok(config.timeout(timeout_of(seconds)?)),
        seconds => {
            let problem = format_args!("is {seconds}, but must be above 0, or 0 for the default");
            Err(CError::argument("config->timeout_seconds", problem))
        }
    }
}
