//! The transports that can connect a job's ranks, for tests that must pass on all of them.

use std::ffi::OsStr;
use std::process::Command;

use rustix::process::Signal;

use crate::{Guests, Hosts, Job, Running};

/// Where a job runs.
#[derive(Debug)]
pub enum Rig {
    /// On this host, over shared memory.
    Shm,
    /// On this host, over TCP on loopback.
    Tcp,
    /// On several hosts, with ranks placed round-robin and started with plain `RANK` variables.
    Hosts(Hosts),
    /// Likewise, in two virtual machines with Soft-RoCE.
    Guests(Guests),
}

impl Rig {
    /// Starts `job`.
    pub fn start(&self, job: &Job) -> Running {
        self.start_with(job, |_, command| command)
    }

    /// Starts `job`, after `change` has modified each rank's command.
    pub fn start_with(&self, job: &Job, change: impl Fn(usize, Command) -> Command) -> Running {
        let placement = |hosts: usize| Vec::from_iter((0..job.size()).map(|rank| rank % hosts));
        let here = |rank, program: &OsStr| change(rank, Command::new(program));
        match self {
            Self::Shm => job.start_with(here),
            Self::Tcp => job.clone().env("INFINICCL_TRANSPORT", "tcp").start_with(here),
            Self::Hosts(hosts) => {
                let (placement, port) = (placement(hosts.len()), hosts.port());
                job.start_with(|rank, it| change(rank, hosts.rank(&placement, rank, port, it)))
            }
            Self::Guests(guests) => {
                let (placement, port) = (placement(Guests::COUNT), guests.port());
                job.start_with(|rank, it| change(rank, guests.rank(&placement, rank, port, it)))
            }
        }
    }

    /// Sends `signal` to `rank` of a job that this rig has started.
    pub fn signal(&self, running: &Running, rank: usize, signal: Signal) {
        match self {
            Self::Guests(guests) => guests.signal(rank % Guests::COUNT, running.pid(rank), signal),
            _ => running.signal(rank, signal),
        }
    }
}

/// Defines, for each function that takes a [`Rig`], a module with one test per kind of rig.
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
                // A rank also runs the test, up to its own code, and exits there.
                let hosts = (!$crate::is_rank()).then(|| $crate::Hosts::new(3));
                super::$test(&hosts.map_or($crate::Rig::Shm, $crate::Rig::Hosts));
            }
        }
    )*};
}
