//! The options of a new communicator.

use std::io::{self, Write};
use std::process;

use comm::{ByDefault, Config, Device};
use pyo3::prelude::*;

use crate::error::OrRaise;
use crate::timeout::timeout_of;

#[pyclass(frozen, module = "infiniccl._native")]
pub(crate) struct Options(pub Config);

#[pymethods]
impl Options {
    #[new]
    #[pyo3(signature = (timeout, device, reproducible, holds_integers=false))]
    fn new(
        timeout: Option<f64>,
        device: Option<&str>,
        reproducible: Option<bool>,
        holds_integers: bool,
    ) -> PyResult<Self> {
        comm::init_logging_or(ByDefault::Warnings).or_raise()?;
        let mut config = Config::new();
        if let Some(reproducible) = reproducible {
            config = config.reproducible(reproducible);
        }
        if holds_integers {
            config = config.hold_poisoned_integers(end_process);
        }
        if let Some(seconds) = timeout {
            config = config.timeout(timeout_of(seconds)?);
        }
        if let Some(device) = device {
            config = config.device(device.parse::<Device>().or_raise()?);
        }
        Ok(Self(config))
    }
}

/// Ends the process after a failure that the program has not asked about. The program is waiting
/// for its stream inside torch, where no exception can be raised, and torch's own NCCL backend ends
/// the process in that case too. This aborts, since exit handlers would wait for the blocked
/// stream.
fn end_process(error: &comm::Error) {
    let why =
        "a call with an integer output has failed, and the program has not asked for its error";
    _ = writeln!(io::stderr(), "infiniccl: {error}\ninfiniccl: ending the process, since {why}");
    process::abort();
}
