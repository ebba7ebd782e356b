//! The ways in which a job's ranks can be joined, for tests that hold on all of them.

use std::process::Command;

use crate::{Hosts, Job, Running};

/// Where a job runs.
#[derive(Debug)]
pub enum Rig {
    /// On this host, over shared memory.
    Shm,
    /// On this host, over TCP on loopback.
    Tcp,
    /// With rank `r` on host `r` modulo their number, started by plain `RANK`.
    Hosts(Hosts),
}

impl Rig {
    /// Starts `job`.
    pub fn start(&self, job: &Job) -> Running {
        self.start_with(job, |_, command| command)
    }

    /// Starts `job`, with each rank's command as `change` leaves it.
    pub fn start_with(&self, job: &Job, change: impl Fn(usize, Command) -> Command) -> Running {
        let Self::Hosts(hosts) = self else {
            let job = if matches!(self, Self::Tcp) {
                &job.clone().env("INFINICCL_TRANSPORT", "tcp")
            } else {
                job
            };
            return job.start_with(|rank, program| change(rank, Command::new(program)));
        };
        let (placement, port) =
            (Vec::from_iter((0..job.size()).map(|rank| rank % hosts.len())), hosts.port());
        job.start_with(|rank, program| change(rank, hosts.rank(&placement, rank, port, program)))
    }
}

/// For each function that takes a [`Rig`], a module with a test on each kind.
#[macro_export]
macro_rules! on_every_rig {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            #[test]
            fn shm() {
                super::$test(&$crate::Rig::Shm);
            }

            #[test]
            fn tcp() {
                super::$test(&$crate::Rig::Tcp);
            }

            #[test]
            #[ignore = "needs root"]
            fn hosts() {
                // A rank runs the test too, as far as its own code, and exits there.
                let hosts = (!$crate::is_rank()).then(|| $crate::Hosts::new(3));
                super::$test(&hosts.map_or($crate::Rig::Shm, $crate::Rig::Hosts));
            }
        }
    )*};
}
