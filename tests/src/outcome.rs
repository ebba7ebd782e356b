//! How a job ended.

use std::fmt;
use std::process::ExitStatus;

/// How each process of a job ended. It prints as all their statuses and output.
#[derive(Debug)]
pub struct Outcome {
    /// In the order in which they were started.
    pub ranks: Vec<Ending>,
}

/// How one process ended.
#[derive(Debug)]
pub struct Ending {
    /// Its exit code or signal.
    pub status: ExitStatus,
    /// Its standard output and standard error, interleaved.
    pub output: String,
}

impl Outcome {
    /// Panics unless every rank succeeded.
    #[track_caller]
    pub fn assert_success(&self) -> &Self {
        self.assert_success_but(&[])
    }

    /// Panics unless the ranks that failed are exactly `victims`, which ascend.
    #[track_caller]
    pub fn assert_success_but(&self, victims: &[usize]) -> &Self {
        let failed = (0..self.ranks.len()).filter(|&rank| !self.ranks[rank].status.success());
        assert_eq!(failed.collect::<Vec<_>>(), victims, "the ranks that failed\n{self}");
        self
    }

    /// Panics unless `rank` printed `text`.
    #[track_caller]
    pub fn assert_printed(&self, rank: usize, text: &str) -> &Self {
        assert!(self.ranks[rank].output.contains(text), "rank {rank} must print {text:?}\n{self}");
        self
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.ranks.iter().enumerate().try_for_each(|(rank, Ending { status, output })| {
            writeln!(f, "--- rank {rank}, {status}\n{}", output.trim())
        })
    }
}
