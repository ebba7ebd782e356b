//! Closes a queue's endpoints, working around providers that crash if closed at the wrong moment.

use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{mem, thread};

use iccl_os::poll_until;
use rustix::event::{PollFd, PollFlags};

use super::super::buffer::FreeList;
use super::super::sockets;
use super::super::sys::FI_MR_ENDPOINT;
use super::{Outstanding, Queue};

/// Operations that cannot be cancelled get this many idle polls to complete. Counting polls rather
/// than time gives them their chance even if this thread is descheduled.
const MAX_IDLE_POLLS: u32 = 200;

/// The sleep after an idle poll. It does not back off, so that the polls add up to a known time.
const POLL_INTERVAL: Duration = Duration::from_micros(500);

/// A target is closed once it has been silent for the first time, or after the second.
const SILENCE: Duration = Duration::from_millis(20);
const MAX_NOISE: Duration = Duration::from_secs(2);

impl<N> Queue<N> {
    /// Briefly waits for the operations that `matters` selects, and returns whether they have
    /// completed.
    fn drain(&mut self, matters: impl Fn(&Outstanding<N>) -> bool) -> bool {
        let (mut idle_polls, mut completed) = (0, Vec::new());
        while self.outstanding.iter().any(|(_, op)| matters(op)) {
            if idle_polls == MAX_IDLE_POLLS {
                return false;
            }
            _ = self.poll(&mut completed);
            if completed.is_empty() {
                idle_polls += 1;
                thread::sleep(POLL_INTERVAL);
            }
            completed.clear();
        }
        true
    }

    /// Ends all reads, and returns whether none is left in progress. `fi_cancel` is no help, since
    /// `ofi_rxm` cancels only receives.
    fn end_reads(&mut self) -> bool {
        let is_read = |op: &Outstanding<N>| op.source.is_some();
        if self.drain(is_read) {
            return true;
        }
        // A source has stalled, so only shutting down its connection ends the read.
        let own = self.name().ok().and_then(|name| sockets::address_in(&name));
        let stalled = self.outstanding.iter().filter_map(|(_, op)| op.source);
        let stalled = Vec::from_iter(stalled.filter_map(|it| self.domain.socket_of(it)));
        let is_shut_down = sockets::shut_down_connections(own, &stalled).is_ok();
        // What is left after this belonged to a connection that has gone.
        self.drain(is_read) || is_shut_down
    }

    /// Serves a target's peers until they have stopped sending. `ofi_rxm` answers an atomic that
    /// arrives during the close on the connection that it has just freed. The windows are no longer
    /// registered, so each peer stops at its next answer.
    fn await_silence(&mut self) {
        let start = Instant::now();
        while self.descriptor.is_some() && start.elapsed() < MAX_NOISE {
            _ = self.poll(&mut Vec::new());
            let Some(descriptor) = self.descriptor().filter(|_| self.may_sleep()) else { continue };
            let mut poll_fds = [PollFd::new(&descriptor, PollFlags::IN)];
            if !poll_until(&mut poll_fds, Some(Instant::now() + SILENCE)).unwrap_or(false) {
                return;
            }
        }
    }

    fn may_close(&mut self) -> bool {
        if self.domain.provider.name == "verbs;ofi_rxm" && !self.endpoints.is_empty() {
            self.await_silence();
        }
        // A shared transmit context of `sockets` goes on with a closed endpoint's work, and
        // crashes.
        (self.transmit_contexts.is_empty() || self.drain(|_| true))
            && (!self.domain.provider.crashes_if_closed_mid_read || self.end_reads())
    }
}

impl<N> Drop for Queue<N> {
    /// Closing an endpoint cancels its operations, and only then are their buffers free.
    fn drop(&mut self) {
        self.free_list = FreeList::default();
        if !self.may_close() {
            tracing::debug!("left endpoints open, since their operations have not ended");
            mem::forget((mem::take(&mut self.endpoints), mem::take(&mut self.outstanding)));
            mem::forget((mem::take(&mut self.transmit_contexts), Arc::clone(&self.completions)));
            mem::forget(Arc::clone(&self.domain));
            return;
        }
        if self.domain.requires(FI_MR_ENDPOINT) {
            for (_, op) in &mut self.outstanding {
                op.buffer.registrations.clear();
            }
        }
        let mut all_closed = true;
        for endpoint in self.endpoints.drain(..) {
            all_closed &= endpoint.close();
        }
        if !all_closed {
            mem::forget(mem::take(&mut self.outstanding));
        }
    }
}
