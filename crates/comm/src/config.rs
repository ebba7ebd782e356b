//! Options for a new communicator, and the choice of its backend.

use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::Duration;

use iccl_bootstrap::{Invitation, Launch, Meeting};
use iccl_core::link::Network;
use iccl_core::settings::MAX_TIMEOUT;
use iccl_core::{Backend, Context, Error, Fault, MAX_RANKS, Result, Settings};
use iccl_native::Native;

use crate::trace::{Trace, Traced};
use crate::validate::{Place, no_such_rank};
use crate::{Communicator, UniqueId, networks};

/// Options for a new [`Communicator`]. What is set here wins over the `INFINICCL_*` variables.
///
/// ```
/// let world = comm::Config::new().timeout(std::time::Duration::from_secs(30)).world()?;
/// # Ok::<(), comm::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Config {
    timeout: Option<Duration>,
}

impl Config {
    /// No options.
    pub fn new() -> Self {
        Self::default()
    }

    /// How long joining, or a call, may wait without moving before it fails. It must not be zero.
    ///
    /// The default is `INFINICCL_TIMEOUT`, or else 600 seconds.
    #[must_use]
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    /// [`Communicator::world`] with these options.
    pub fn world(&self) -> Result<Communicator> {
        let settings = self.settings()?;
        let launch = Launch::detect()?;
        let joined = networks::offer(Some(&launch), &settings)
            .and_then(|network| connect(launch.meeting(settings.timeout)?, &settings, network));
        joined.inspect_err(|_| iccl_bootstrap::mpi::note_failure())
    }

    /// [`Communicator::join`] with these options.
    pub fn join(&self, id: &UniqueId, rank: usize, size: usize) -> Result<Communicator> {
        check_size(size)?;
        if rank >= size {
            return Err(no_such_rank("rank", rank, size));
        }
        let settings = self.settings()?;
        connect(id.0.meeting(rank, size), &settings, networks::offer(None, &settings)?)
    }

    /// [`Communicator::threads`] with these options.
    pub fn threads(&self, size: usize) -> Result<Vec<Communicator>> {
        check_size(size)?;
        let (settings, invitation) = (&self.settings()?, &Invitation::local()?);
        let network = &networks::offer(None, settings)?;
        // The errors that follow the first are only its echoes.
        let first_error = OnceLock::new();
        let first = |error: Error| first_error.get_or_init(|| error).clone();
        thread::scope(|scope| {
            let joining = (0..size).map(|rank| {
                let join = move || {
                    connect(invitation.meeting(rank, size), settings, network.clone())
                        .map_err(first)
                };
                thread::Builder::new().spawn_scoped(scope, join).context("start a thread")
            });
            let joining: Vec<_> = joining.collect::<Result<_>>()?;
            let panicked = |_| Err(Fault::Internal("a rank panicked while joining".into()).into());
            joining.into_iter().map(|rank| rank.join().unwrap_or_else(panicked)).collect()
        })
    }

    fn settings(&self) -> Result<Settings> {
        let mut settings = Settings::from_env()?;
        match self.timeout {
            Some(Duration::ZERO) => return Err(Fault::argument("timeout", "is zero")),
            Some(timeout) => settings.timeout = timeout.min(MAX_TIMEOUT),
            None => {}
        }
        Ok(settings)
    }
}

fn check_size(size: usize) -> Result<()> {
    if !(1..=MAX_RANKS).contains(&size) {
        return Err(Fault::argument("size", format!("is {size}, but must be 1 to {MAX_RANKS}")));
    }
    Ok(())
}

fn connect(
    meeting: Meeting<'_>,
    settings: &Settings,
    network: Option<Arc<dyn Network>>,
) -> Result<Communicator> {
    let place = Place { rank: meeting.rank, size: meeting.size };
    let mut backend: Box<dyn Backend> = Box::new(Native::connect(meeting, settings, network)?);
    if let Some(path) = &settings.trace {
        backend = Traced::wrap(backend, Trace::open(path, place.rank)?);
    }
    Ok(Communicator { backend: backend.into(), place })
}
