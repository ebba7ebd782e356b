//! The counters that a rank logs when it closes libfabric.

use crate::Outcome;

/// One communicator's line of a rank's log.
#[derive(Debug)]
pub struct Counters(String);

impl Counters {
    /// The first that `rank` has logged. That takes `INFINICCL_LOG=info`.
    #[track_caller]
    pub fn of(outcome: &Outcome, rank: usize) -> Self {
        let line = outcome.ranks[rank].output.lines().find(|it| it.contains("closed libfabric"));
        Self(line.unwrap_or_else(|| panic!("rank {rank} logged no counters\n{outcome}")).into())
    }

    fn after(&self, name: &str) -> &str {
        self.0.split_once(&format!(" {name}=")).expect("a counter of that name").1
    }

    /// The counter `name`.
    pub fn get(&self, name: &str) -> usize {
        self.after(name).split(' ').next().and_then(|it| it.parse().ok()).expect("a number")
    }

    /// The bytes that the rank has read through each of its adapters.
    pub fn read_by_adapter(&self) -> Vec<usize> {
        let list = self.after("read_by_adapter").trim_matches(['[', ']']);
        list.split(", ").map(|it| it.parse().expect("a number")).collect()
    }
}
