//! Who started this process, as which rank, and how it finds the others.

mod alone;
mod ancestors;
mod innermost;
mod launcher;
mod number;
mod placement;
mod slurm;
#[cfg(test)]
mod tests;

use std::fmt;
use std::sync::Once;

use bytemuck::{Pod, Zeroable};
use iccl_core::clock::Deadline;
use iccl_core::settings::Env;
use iccl_core::{Error, ErrorDetail, Result, Settings};
use iccl_os::random;

use self::ancestors::Ancestors;
use self::innermost::Detector;
use self::launcher::Launcher;
use self::number::BootstrapNumber;
use self::placement::{Discovery, Placement};
use crate::broker::Broker;
use crate::mpi::Library;
use crate::{Bootstrap, Hello, Key, Rendezvous, secret, store};

/// This process's rank in a launched job, and how it finds the other ranks.
#[derive(Clone)]
pub struct Launch {
    /// This process's rank.
    pub rank: usize,
    /// The number of processes.
    pub size: usize,
    /// This process's index among the ranks of its node.
    pub local_rank: Option<usize>,
    /// The MPI whose world this is, if the process has one.
    pub mpi: Option<Library>,
    launcher: Option<Launcher>,
    discovery: Discovery,
    /// A name that tells this job from others.
    job: String,
}

impl Launch {
    /// Reads the launcher's variables. If the launcher is an MPI launcher and the process has an
    /// MPI library, this initialises MPI.
    pub fn detect() -> Result<Self> {
        let (env, library) = (Env::process(), Library::loaded());
        let ask_size = || match library.map(|library| library.world()).transpose()? {
            Some((_, size @ 2..)) => Ok(size),
            _ => ask_pmix(),
        };
        let placement =
            read(&Detector { env: &env, ancestors: &Ancestors::read(), ask_size: &ask_size })?;
        let has_peers = |it: Library| it.is_running() && it.world().is_ok_and(|(_, size)| size > 1);
        let uses_mpi = match placement.launcher {
            Some(Launcher::Icclrun) => false,
            // A program may also have started MPI under a launcher which we do not know.
            _ => placement.serves_mpi || library.is_some_and(has_peers),
        };
        let mut launch = Self::from_placement(placement);
        if let Some(library) = library.filter(|_| uses_mpi) {
            let (rank, size) = library.world()?;
            if let Some(launcher) = launch.launcher().filter(|_| size == 1 && launch.size > 1) {
                return Err(ErrorDetail::Usage(format!(
                    "{launcher} started {} processes, but this one has loaded {library}, which \
                     sees only one process; start it with that MPI's own launcher",
                    launch.size
                ))
                .into());
            }
            launch = Self { rank, size, mpi: Some(library), ..launch };
        }
        if launch.size == 1
            && let Some(warning) = alone::check(&env, launch.launcher())?
        {
            static WARNING: Once = Once::new();
            WARNING.call_once(|| tracing::warn!("{warning}"));
        }
        Ok(launch)
    }

    /// Reads the launcher's variables. Unlike [`Self::detect`], this does not initialise MPI.
    pub fn peek() -> Result<Self> {
        let (env, ancestors) = (&Env::process(), &Ancestors::read());
        read(&Detector { env, ancestors, ask_size: &ask_pmix }).map(Self::from_placement)
    }

    fn from_placement(placement: Placement) -> Self {
        let Placement { launcher, rank, size, local_rank, discovery, job, .. } = placement;
        Self { rank, size, local_rank, mpi: None, launcher, discovery, job }
    }

    /// The launcher's name.
    pub fn launcher(&self) -> Option<&'static str> {
        self.launcher.map(|launcher| launcher.spec().name).or(self.mpi.and(Some("MPI")))
    }

    /// The launcher as the source of the ranks' handles, if it is an `icclrun` that replaces ranks.
    pub fn broker(&self) -> Result<Option<Broker>> {
        match self.launcher {
            Some(Launcher::Icclrun) => Broker::read(&Env::process(), self.rank, self.size),
            _ => Ok(None),
        }
    }

    /// Adds this rank and the detected launcher to a start-up error.
    pub fn explain(&self, error: Error) -> Error {
        match self.launcher() {
            Some(_) if error.argument().is_none() => {
                ErrorDetail::extend(&error, format!(" (this is {self:?})"))
            }
            _ => error,
        }
    }

    /// Bootstraps a communicator of all processes of the job. The n-th call of each process matches
    /// the n-th call of the others, not counting those in which the ranks did not all meet.
    pub fn bootstrap(&self, deadline: &Deadline) -> Result<Bootstrap<'static>> {
        let number = BootstrapNumber::take();
        self.bootstrap_as(number.value, deadline).map(|bootstrap| number.attach(bootstrap))
    }

    fn bootstrap_as(&self, number: u64, deadline: &Deadline) -> Result<Bootstrap<'static>> {
        let (rank, size, me) = (self.rank, self.size, Hello::new(self.rank, self.size));
        let name = [&number.to_le_bytes(), self.job.as_bytes()].concat();
        let secret = secret::of_icclrun().filter(|_| self.launcher == Some(Launcher::Icclrun));
        let rendezvous = match (self.mpi, &self.discovery) {
            _ if size == 1 => return Bootstrap::alone(),
            (Some(library), _) => return self.bootstrap_through_mpi(library, deadline),
            (None, Discovery::Local) => Rendezvous::on_this_node(secret::local(secret, &name)),
            (None, Discovery::Named(root)) => {
                return root.join(&self.job, name, secret, me, deadline);
            }
            (None, Discovery::Store(store)) => match store.substitute()? {
                Some(library) => return self.bootstrap_through_mpi(library, deadline),
                None => {
                    let rendezvous = store.rendezvous(me, number, deadline)?;
                    // Finding rank 0 may have used up the time. If this rank gave up now, the others
                    // would wait for it just long enough to use up that of its next attempt too.
                    return rendezvous.join(rank, size, &deadline.extended(deadline.waited()));
                }
            },
            (None, Discovery::Unknown) => {
                let problem = "the launcher gives its ranks no way to find each other; set \
                               INFINICCL_RENDEZVOUS to rank 0's host and a port, as in node1:29500";
                return Err(ErrorDetail::Unsupported(problem.into()).into());
            }
        };
        rendezvous.join(rank, size, deadline)
    }

    fn bootstrap_through_mpi(
        &self,
        library: Library,
        deadline: &Deadline,
    ) -> Result<Bootstrap<'static>> {
        #[derive(Clone, Copy, Pod, Zeroable)]
        #[repr(C)]
        struct KeyInfo {
            key: [u8; 32],
            secret: u64,
        }
        let (rank, size, key) = (self.rank, self.size, secret::of_variable());
        let mut bootstrap = Bootstrap { rank, size, key, oob: library.oob() };
        let mine = random().map(|fresh| KeyInfo { key: fresh, secret: key.fingerprint() });
        let records = bootstrap.allgather(mine, deadline)?;
        match records.iter().position(|record| record.secret != records[0].secret) {
            Some(rank) => Err(secret::mismatch(rank)),
            None => Ok(Bootstrap { key: Key(records[0].key), ..bootstrap }),
        }
    }
}

/// The placement that the innermost launcher gives this process.
fn read(detector: &Detector<'_>) -> Result<Placement> {
    let env = detector.env;
    let Some(launcher) = detector.innermost()? else { return Ok(Placement::alone()) };
    Placement::read(detector, launcher).map_err(|error| {
        ErrorDetail::extend(
            &error,
            format!(" (the launcher was taken to be {})", launcher.describe(env)),
        )
    })
}

fn ask_pmix() -> Result<usize> {
    store::pmix_job_size(&Deadline::after(Settings::from_env()?.timeout))
}

impl fmt::Debug for Launch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let launcher = self.launcher().unwrap_or("no launcher");
        write!(f, "rank {} of {} under {launcher}", self.rank, self.size)
    }
}
