//! Prints the library's log as `INFINICCL_LOG` asks, or in the drop-in as NCCL's variables do.

mod default_subscriber;

use std::io::{self, Write};
use std::sync::Once;

use iccl_core::Result;
use iccl_core::nccl_variables::{NcclDebug, NcclVariables};
use iccl_core::settings::Env;
use iccl_os::{debug_file, process};
use tracing::level_filters::LevelFilter;
use tracing::subscriber::set_global_default;

use self::default_subscriber::DefaultSubscriber;

/// What is printed while `INFINICCL_LOG` is unset.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ByDefault {
    /// For Python and the command lines, which show their errors themselves.
    Warnings,
    /// For C, whose programs may only look at result codes.
    WarningsAndFailures,
}

/// Sends the library's log to standard error, at the level that `INFINICCL_LOG` names.
///
/// This does nothing if the variable is unset, or if the program already has a `tracing`
/// subscriber, which then gets the events instead.
///
/// # Errors
///
/// Fails if `INFINICCL_LOG` is not the name of a level.
#[doc(alias = "NCCL_DEBUG")]
pub fn init_logging() -> Result<()> {
    let levels = [
        ("off", LevelFilter::OFF),
        ("error", LevelFilter::ERROR),
        ("warn", LevelFilter::WARN),
        ("info", LevelFilter::INFO),
        ("debug", LevelFilter::DEBUG),
        ("trace", LevelFilter::TRACE),
    ];
    if let Some(level) = Env::process().choice("INFINICCL_LOG", &levels)? {
        log_from(level);
    }
    Ok(())
}

fn log_from(level: LevelFilter) {
    let log = tracing_subscriber::fmt().with_max_level(level).log_internal_errors(false);
    // An earlier subscriber is the only way for this to fail.
    _ = set_global_default(log.with_ansi(false).with_writer(|| Output).finish());
}

/// Does what [`init_logging`] does, and prints `shown` if the variable is unset. The bindings and
/// the command-line programs use this. Only the first call sets the default.
#[doc(hidden)]
pub fn init_logging_or(shown: ByDefault) -> Result<()> {
    static DEFAULT: Once = Once::new();
    process::fill_standard_streams();
    let asked = init_logging();
    // Install the default even if the level is malformed, so that this error is printed.
    DEFAULT.call_once(|| init_default(shown));
    asked
}

fn init_default(shown: ByDefault) {
    let env = Env::process();
    let opened = if env.get("INFINICCL_LOG").is_none() { debug_file::open() } else { Ok(()) };
    match NcclVariables::followed().debug() {
        Some(NcclDebug::Trace) => log_from(LevelFilter::TRACE),
        Some(NcclDebug::Info) => log_from(LevelFilter::INFO),
        debug => {
            // A launcher inside `icclrun`, such as torchrun, sets only the second of these.
            let is_first =
                ["INFINICCL_RANK", "RANK"].iter().all(|it| env.get(it).is_some_and(|it| it == "0"));
            let shows_version = debug.is_some() || (is_first && NcclVariables::are_followed());
            _ = set_global_default(DefaultSubscriber::new(shown, shows_version));
        }
    }
    if let Err(error) = opened {
        tracing::warn!("the log goes to standard error: {error}");
    }
}

/// A writer to `NCCL_DEBUG_FILE` or standard error that raises no signal if the write fails.
struct Output;

impl Write for Output {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        process::write_without_signals(|| match debug_file::get() {
            Some(mut file) => file.write(bytes),
            None => io::stderr().write(bytes),
        })
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
