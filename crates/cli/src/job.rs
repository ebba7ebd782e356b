//! A job on this host.

use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitCode};

use iccl_core::{Context, Fault, MAX_RANKS, Result};
use rustix::rand::{GetRandomFlags, getrandom};

/// Copies of one program that run on this host as the ranks of one world.
#[derive(Clone, Debug)]
pub struct Job {
    /// How many ranks to start.
    pub ranks: usize,
    /// The program, then its arguments.
    pub command: Vec<OsString>,
}

impl Job {
    /// `ranks` copies of `command`, which is a program and its arguments.
    pub fn new(ranks: usize, command: impl IntoIterator<Item: Into<OsString>>) -> Self {
        Self { ranks, command: command.into_iter().map(Into::into).collect() }
    }

    /// Runs the job, and returns the status for `main` to return: success, or the first failure's.
    ///
    /// This takes over the process's signals, children and standard streams. Call it once, from
    /// `main`, before any thread is started.
    ///
    /// # Errors
    ///
    /// If the job cannot start.
    pub fn run(&self) -> Result<ExitCode> {
        let (Some((program, args)), 1..=MAX_RANKS) = (self.command.split_first(), self.ranks)
        else {
            return Err(
                Fault::Usage(format!("a job needs a program and 1 to {MAX_RANKS} ranks")).into()
            );
        };
        let mut bytes = [0; 16];
        getrandom(&mut bytes, GetRandomFlags::empty()).context("get random bytes")?;
        let job = format!("{:032x}", u128::from_le_bytes(bytes));
        let start = |rank: usize| {
            let mut command = Command::new(program);
            command.args(args).env("INFINICCL_JOB", &job).env("INFINICCL_RANK", rank.to_string());
            command.env("INFINICCL_WORLD_SIZE", self.ranks.to_string());
            command.spawn().context(format_args!("run {}", program.display()))
        };
        let mut code = 0;
        for mut child in (0..self.ranks).map(start).collect::<Result<Vec<_>>>()? {
            let status = child.wait().context("wait for a rank")?;
            if code == 0 {
                code = status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1);
            }
        }
        Ok(ExitCode::from(code as u8))
    }
}
