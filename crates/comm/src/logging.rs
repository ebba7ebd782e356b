//! `INFINICCL_LOG`.

use std::io;

use iccl_core::Result;
use iccl_core::settings::Env;
use tracing::level_filters::LevelFilter;

/// Sends the library's log to standard error, at the level that `INFINICCL_LOG` names.
///
/// This does nothing if the variable is unset, or if the program already has a `tracing`
/// subscriber, which then gets the events instead.
///
/// # Errors
///
/// If `INFINICCL_LOG` is not a level.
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
        let log = tracing_subscriber::fmt().with_max_level(level).log_internal_errors(false);
        // An earlier subscriber is the only way for this to fail.
        _ = tracing::subscriber::set_global_default(
            log.with_ansi(false).with_writer(io::stderr).finish(),
        );
    }
    Ok(())
}
