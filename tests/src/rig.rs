//! The ways in which a job's ranks can be joined, for tests that hold on all of them.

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
        match self {
            Self::Shm => job.start(),
            Self::Tcp => job.clone().env("INFINICCL_TRANSPORT", "tcp").start(),
            Self::Hosts(hosts) => {
                let hosts_of_ranks = (0..job.size()).map(|rank| rank % hosts.len());
                hosts.start(job, &Vec::from_iter(hosts_of_ranks))
            }
        }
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
                super::$test(&$crate::Rig::Hosts($crate::Hosts::new(3)));
            }
        }
    )*};
}
