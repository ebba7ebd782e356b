//! Options for a new communicator.

use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use comm::Config;

use crate::failure::{Failure, Outcome};
use crate::versioned::Versioned;

/// Options for a new communicator. Start from `INFINICCL_CONFIG_INIT`; zero is always the default.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct infinicclConfig_t {
    /// The size of this struct as the program was compiled, which lets later versions add fields.
    pub struct_size: usize,
    /// How long joining, or a call, may wait without moving before it fails. The default is the
    /// variable `INFINICCL_TIMEOUT`, or else 600.
    pub timeout_seconds: f64,
}

impl Versioned for infinicclConfig_t {
    const BASE_SIZE: usize = 16;
}

/// The options in a caller's struct.
///
/// # Safety
///
/// As for [`Versioned::read`].
pub(crate) unsafe fn read_config(config: *const infinicclConfig_t) -> Outcome<Config> {
    // SAFETY: the caller's promise.
    match unsafe { infinicclConfig_t::read("config", config) }?.timeout_seconds {
        0.0 => Ok(Config::new()),
        seconds if seconds > 0.0 => {
            let timeout = Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX);
            Ok(Config::new().timeout(timeout.max(Duration::from_nanos(1))))
        }
        seconds => {
            let problem = format_args!("is {seconds}, but must be above 0, or 0 for the default");
            Err(Failure::argument("config->timeout_seconds", problem))
        }
    }
}
