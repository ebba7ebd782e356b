//! Who started this process, and as which rank.

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};

use iccl_core::settings::Env;
use iccl_core::{Fault, MAX_RANKS, Result};

use crate::{Key, Meeting, rendezvous};

/// This process's place in a launched job.
#[derive(Clone)]
pub struct Launch {
    /// This process's rank.
    pub rank: usize,
    /// The number of processes.
    pub size: usize,
    /// This process's number on its host.
    pub local_rank: Option<usize>,
    job: Option<Key>,
}

impl Launch {
    /// Reads the launcher's variables.
    pub fn detect() -> Result<Self> {
        Self::read(&Env::process())
    }

    fn read(env: &Env<'_>) -> Result<Self> {
        let number = |name, least, below| {
            let accepts = format!("a whole number from {least} to {}", below - 1);
            env.parse(name, &accepts, |text| {
                text.parse().ok().filter(|n| (least..below).contains(n))
            })
        };
        let size = number("INFINICCL_WORLD_SIZE", 1, MAX_RANKS + 1)?;
        let rank = number("INFINICCL_RANK", 0, size.unwrap_or(MAX_RANKS))?;
        let (rank, size, job) = match (rank, size, env.get("INFINICCL_JOB")) {
            (None, None, _) => {
                return Ok(Self { rank: 0, size: 1, local_rank: Some(0), job: None });
            }
            (Some(rank), Some(size), Some(job)) => (rank, size, job),
            _ => {
                let rule = "INFINICCL_RANK, INFINICCL_WORLD_SIZE and INFINICCL_JOB go together";
                return Err(Fault::Usage(format!("{rule}, but only some of them are set")).into());
            }
        };
        let secret = Key::from_secret(&env.get("INFINICCL_SECRET").unwrap_or_default());
        let job = Some(secret.derive("job", job.as_bytes()));
        Ok(Self { rank, size, local_rank: number("INFINICCL_LOCAL_RANK", 0, size)?, job })
    }

    /// The launcher's name.
    pub fn launcher(&self) -> Option<&'static str> {
        self.job.map(|_| "icclrun")
    }

    /// Meets the other processes. Their n-th calls meet each other.
    pub fn meeting(&self) -> Result<Meeting<'static>> {
        static MEETINGS: AtomicU64 = AtomicU64::new(0);
        let number = MEETINGS.fetch_add(1, Ordering::Relaxed);
        let key = self.job.map_or_else(Key::random, Ok)?.derive("world", &number.to_le_bytes());
        Ok(rendezvous::meeting(key, self.rank, self.size))
    }
}

impl fmt::Debug for Launch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "rank {} of {} under {}",
            self.rank,
            self.size,
            self.launcher().unwrap_or("nothing")
        )
    }
}
