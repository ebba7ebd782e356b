//! Who started this process, as which rank, and how it finds the others.

mod slurm;
mod variables;

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use iccl_core::settings::Env;
use iccl_core::{Context, Fault, Result};

use self::variables::{Place, Way};
use crate::meeting::Alone;
use crate::mpi::Library;
use crate::rendezvous::{self, Venue};
use crate::{Claim, Invitation, Key, Meeting, Socket};

/// This process's place in a launched job.
#[derive(Clone)]
pub struct Launch {
    /// This process's rank.
    pub rank: usize,
    /// The number of processes.
    pub size: usize,
    /// This process's number on its host.
    pub local_rank: Option<usize>,
    /// The MPI whose world this is, if the process has one.
    pub mpi: Option<Library>,
    launcher: Option<&'static str>,
    way: Way,
    /// Made of the secret and of whatever tells this job from others.
    job: Key,
}

impl Launch {
    /// Reads the launcher's variables. If it is MPI's and the process has an MPI library, this
    /// initialises that.
    pub fn detect() -> Result<Self> {
        let env = Env::process();
        let place = variables::read(&env)?;
        let is_mpis = |library: &Library| match &place {
            Some(place) if place.is_ours => false,
            Some(place) if place.serves_mpi => true,
            // A program that has started MPI under a launcher which we do not know.
            _ => library.is_running() && library.world().is_ok_and(|(_, size)| size > 1),
        };
        let mpi = Library::loaded().filter(is_mpis);
        let mut launch = Self::of(place, &env);
        if let Some(library) = mpi {
            let (rank, size) = library.world()?;
            if let Some(launcher) = launch.launcher.filter(|_| size == 1 && launch.size > 1) {
                return Err(Fault::Usage(format!(
                    "{launcher} started {} processes, but this one has loaded {library}, to which \
                     it is alone; start it with that MPI's own launcher",
                    launch.size
                ))
                .into());
            }
            launch = Self { rank, size, mpi, launcher: launch.launcher.or(Some("MPI")), ..launch };
        }
        Ok(launch)
    }

    /// What the launcher's variables say. Unlike [`Self::detect`], this starts nothing.
    pub fn peek() -> Result<Self> {
        Ok(Self::of(variables::read(&Env::process())?, &Env::process()))
    }

    fn of(place: Option<Place>, env: &Env<'_>) -> Self {
        let launcher = place.as_ref().map(|place| place.launcher);
        let Place { rank, size, local_rank, way, job, .. } = place.unwrap_or_else(Place::alone);
        let secret = Key::from_secret(env.get("INFINICCL_SECRET").unwrap_or_default());
        let job = secret.derive("job", job.as_bytes());
        Self { rank, size, local_rank, mpi: None, launcher, way, job }
    }

    /// The launcher's name.
    pub fn launcher(&self) -> Option<&'static str> {
        self.launcher
    }

    /// Meets the other processes. Their n-th calls meet each other.
    pub fn meeting(&self, timeout: Duration) -> Result<Meeting<'static>> {
        static MEETINGS: AtomicU64 = AtomicU64::new(0);
        let number = MEETINGS.fetch_add(1, Ordering::Relaxed);
        let (rank, size, deadline) = (self.rank, self.size, Instant::now() + timeout);
        if size == 1 {
            return Ok(Meeting { rank, size, key: Key::random()?, exchange: Box::new(Alone) });
        }
        let venue = match (self.mpi, &self.way) {
            (Some(library), _) => return self.meet_through(library, deadline),
            (None, Way::Host) => Venue::Host,
            (None, Way::Port { host, ports, descriptor }) => {
                let inherited = descriptor.filter(|_| rank == 0).map(inherited_listener);
                let (host, ports) = (host.clone(), ports.clone());
                Venue::Port { host, ports, inherited: inherited.transpose()? }
            }
            (None, Way::Store(store)) => {
                if let Some(library) = store.substitute()? {
                    return self.meet_through(library, deadline);
                }
                let open = || Invitation::open_as(Claim::new(rank, size), deadline);
                let mine = (rank == 0).then(open).transpose()?;
                return Ok(store.share(mine, rank, number, deadline)?.meeting(rank, size));
            }
        };
        Ok(rendezvous::meeting(venue, self.job.derive("world", &number.to_le_bytes()), rank, size))
    }

    fn meet_through(&self, library: Library, deadline: Instant) -> Result<Meeting<'static>> {
        let Self { rank, size, job: key, .. } = *self;
        let mut meeting = Meeting { rank, size, key, exchange: library.exchange() };
        meeting.key = Key(meeting.swap_cards(Key::random().map(|key| key.0), deadline)?[0]);
        Ok(meeting)
    }
}

/// One copy serves every meeting, and is never closed.
fn inherited_listener(descriptor: i32) -> Result<Arc<Socket>> {
    static LISTENER: OnceLock<Result<Arc<Socket>>> = OnceLock::new();
    let adopt = || {
        let listener = Socket::inherited_listener(descriptor).map(Arc::new);
        listener.context(format_args!("use INFINICCL_RENDEZVOUS_FD={descriptor}"))
    };
    LISTENER.get_or_init(adopt).clone()
}

impl fmt::Debug for Launch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let launcher = self.launcher.unwrap_or("no launcher");
        write!(f, "rank {} of {} under {launcher}", self.rank, self.size)
    }
}
