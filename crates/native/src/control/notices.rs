//! Waits for the other nodes to acknowledge this rank's failure notices.

use std::sync::atomic::Ordering::Acquire;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use iccl_os::idle;
use iccl_os::process::Drain;

use super::{ControlPlane, NOTIFY_TIMEOUT};

/// How long after its failure a rank that leaves waits at most. A node that missed the notice would
/// blame this rank for leaving, and a busy or distant node needs a while to answer.
const LEAVE_TIMEOUT: Duration = Duration::from_secs(2);

pub(super) struct Notices {
    pub control_plane: Arc<ControlPlane>,
    /// When a thread first waited for them.
    pub since: OnceLock<Instant>,
}

impl Notices {
    /// Whether some are unacknowledged, and have been for less than `limit`.
    fn are_pending(&self, limit: Duration) -> bool {
        let start = || {
            self.control_plane.wake_thread();
            Instant::now()
        };
        self.control_plane.peers.is_first_reporter()
            && !self.control_plane.has_broadcast_failure.load(Acquire)
            && self.since.get_or_init(start).elapsed() < limit
    }

    /// Waits briefly, before a call returns the failure to a program that may then be killed.
    pub(super) fn flush(&self) {
        idle::poll_uninterruptible(|_| (!self.are_pending(NOTIFY_TIMEOUT)).then_some(()));
    }
}

impl Drain for Notices {
    fn is_draining(&self) -> bool {
        self.are_pending(LEAVE_TIMEOUT)
    }
}
