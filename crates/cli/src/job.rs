//! A job on this host, and the options that every job has.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use iccl_core::{ErrorDetail, MAX_RANKS, Result};

use crate::protocol::Placement;
use crate::supervisor::{self, RankBlock};
use crate::variables::credentials;

/// Copies of one program that run on this host as the ranks of one world.
#[derive(Clone, Debug)]
pub(crate) struct Job {
    /// How many ranks to start.
    pub ranks: usize,
    /// The program, then its arguments.
    pub command: Vec<OsString>,
    /// Variables for the ranks, besides this process's.
    pub env: Vec<(OsString, OsString)>,
    /// How to treat the ranks.
    pub options: Options,
}

/// How to treat the ranks of a job.
#[derive(Clone, Debug)]
pub(crate) struct Options {
    /// The path to this process's executable.
    pub program: PathBuf,
    /// Whether ranks are pinned to CPUs, if those can be divided evenly. On by default.
    pub pin: bool,
    /// Whether each line of output starts with its rank. Off by default.
    pub label: bool,
    /// Whether the other ranks go on when one fails. The job then succeeds if the last rank to end
    /// does. Off by default.
    pub keep_going: bool,
    /// How often each rank may be replaced with a new process. 0 by default.
    pub max_restarts: u32,
    /// How long ranks may keep running after a forwarded signal. 30 s by default.
    pub grace: Duration,
    /// The directory that gets a copy of each rank's output.
    pub log_dir: Option<PathBuf>,
    /// Whether ranks load the drop-in `libnccl.so.2`. Off by default.
    pub nccl: bool,
}

impl Options {
    /// The defaults, for a program whose [`command_line`](crate::command_line) is `words`.
    pub(crate) fn new(words: &[OsString]) -> Self {
        Self {
            program: words.first().map(PathBuf::from).unwrap_or_default(),
            pin: true,
            label: false,
            keep_going: false,
            max_restarts: 0,
            grace: Duration::from_secs(30),
            log_dir: None,
            nccl: false,
        }
    }
}

impl Job {
    /// `ranks` copies of this program, whose [`command_line`](crate::command_line) is `words`.
    pub(crate) fn of_this_program(ranks: usize, words: &[OsString]) -> Self {
        Self { ranks, command: words.into(), env: Vec::new(), options: Options::new(words) }
    }

    /// Runs the job, and returns the status for `main` to return: success, or the first failure's.
    /// A failure has been explained on standard error by then.
    ///
    /// This takes over the process's signals and standard streams. Call it once, from `main`,
    /// before any thread is started.
    ///
    /// # Errors
    ///
    /// If the number of ranks is out of range, or no process can be started.
    pub(crate) fn run(&self) -> Result<u8> {
        let size = self.ranks;
        if !(1..=MAX_RANKS).contains(&size) {
            return Err(ErrorDetail::Usage(format!(
                "a job has 1 to {MAX_RANKS} ranks, not {size}"
            ))
            .into());
        }
        let block = RankBlock {
            node: None,
            placement: Placement { ranks: 0..size, size, first_local: 0, local_size: size },
            command: self.command.clone(),
            env: [credentials(None)?, self.env.clone()].concat(),
            spares: Vec::new(),
        };
        supervisor::run(vec![block], None, self.options.clone())
    }
}
