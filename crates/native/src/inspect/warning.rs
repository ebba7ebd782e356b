//! The stall warning: a status report in the log, from one process of the job.
//!
//! The survey for a warning tells every process that it reaches, and those log none for the calls
//! that had stalled by then. Of two surveys that overlap, that of the lower process id is logged.

use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

use iccl_core::lock;
use iccl_os::process::PerProcess;

use super::facts::Facts;
use super::registry;
use super::report::Report;
use crate::status::ProcessId;

#[derive(Default)]
struct Warnings {
    /// When this process last began a warning, or was asked for another's.
    covered_at: Option<Instant>,
    /// The rank and the waiting time of a warning whose survey has not finished.
    pending: Option<(usize, Duration)>,
}

fn warnings() -> MutexGuard<'static, Warnings> {
    static WARNINGS: PerProcess<Mutex<Warnings>> = PerProcess::new();
    lock(WARNINGS.get())
}

/// Has the status thread log a warning for a call of `rank`, unless one has covered the call since
/// it stalled. This does not block.
pub(crate) fn warn_of_stall(rank: usize, waited: Duration) {
    let mut state = warnings();
    if state.covered_at.is_some_and(|at| at.elapsed() < waited) {
        return;
    }
    *state = Warnings { covered_at: Some(Instant::now()), pending: Some((rank, waited)) };
    drop(state);
    if !registry::wake_server() && warnings().pending.take().is_some() {
        tracing::warn!(rank, "a call has made no progress for {waited:.0?}");
    }
}

pub(super) fn is_pending() -> bool {
    warnings().pending.is_some()
}

/// Records that the process `warner` has asked this one, which is `own`, for a warning.
pub(super) fn note_other(warner: ProcessId, own: ProcessId) {
    let mut state = warnings();
    state.covered_at = Some(Instant::now());
    state.pending.take_if(|_| warner < own);
}

/// Logs the pending warning of this process, which is `own`, with the `facts` of its survey.
pub(super) fn log(facts: Facts, own: ProcessId) {
    let Some((rank, waited)) = warnings().pending.take() else { return };
    if facts.processes.range(..own).any(|(_, process)| process.is_warning) {
        return;
    }
    // The call may have ended or failed during the survey.
    let jobs = Report::new(facts, |id| id == own).jobs;
    if let Some(job) = jobs.iter().find(|job| job.verdict.is_stalled()) {
        tracing::warn!(rank, "a call has made no progress for {waited:.0?}: {}", job.one_line());
    }
}
