//! Finds the *routes* to a peer: the pairs of adapters through which its payloads can be read.
//!
//! Packets always travel between the ranks' first adapters. A sender lists its others before its
//! first detached payload. The receiver then looks for one route for each adapter of whichever rank
//! has more, and uses a route once it has read the sender's password through it. Nothing waits for
//! that, so a pair of adapters that do not reach each other costs no time.

use std::time::{Duration, Instant};

use bytemuck::{Pod, Zeroable};
use iccl_core::Result;
use iccl_core::rma::RemoteAddr;

use super::endpoint::Endpoint;
use super::packet::{MAX_ADAPTERS, kind};
use super::peer_state::OpContext;
use super::reassembly::garbled;
use crate::raw::{Name, Peer, Remote, WorkRequest};

/// A provider refuses a read while it connects, and also when it cannot. The pause between the
/// attempts starts at this and doubles, so they end after about a minute.
const FIRST_PAUSE: Duration = Duration::from_millis(1);
const MAX_ATTEMPTS: u32 = 17;

/// The first attempts try only the adapters with the same index, which usually share a switch.
const ATTEMPTS_OF_FIRST_CHOICE: u32 = 8;

/// One entry of a packet of the kind `ADAPTERS`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct AdapterAddr {
    pub name: Name,
    /// Where the rank's password can be read.
    pub password: RemoteAddr,
}

pub(super) struct Route {
    /// The index of our adapter, and of the peer's.
    pub local: usize,
    pub remote: usize,
    pub peer: Peer,
    /// The reads in flight, and their bytes.
    pub reads: usize,
    pub bytes: usize,
    /// The bytes of all reads so far.
    pub total: u64,
}

pub(super) struct Routes {
    /// The first is between the first adapters.
    pub open: Vec<Route>,
    /// Whether the peer has been told of our adapters.
    is_announced: bool,
    /// The peer's adapters.
    adapters: Vec<AdapterAddr>,
    candidates: Vec<Candidate>,
    attempts: u32,
    next_attempt: Option<Instant>,
}

/// A pair of adapters that may reach each other.
struct Candidate {
    local: usize,
    remote: usize,
    /// Candidates with the same slot are alternatives.
    slot: usize,
    is_first_choice: bool,
    /// The peer's address on our adapter, from the first attempt on.
    peer: Option<Peer>,
    /// Whether it is neither being read nor decided.
    is_due: bool,
}

impl Route {
    fn new(local: usize, remote: usize, peer: Peer) -> Self {
        Self { local, remote, peer, reads: 0, bytes: 0, total: 0 }
    }
}

impl Routes {
    pub(super) fn new(first: Peer) -> Self {
        Self {
            open: vec![Route::new(0, 0, first)],
            is_announced: false,
            adapters: Vec::new(),
            candidates: Vec::new(),
            attempts: 0,
            next_attempt: None,
        }
    }
}

/// The candidates between `locals` adapters and `remotes`, apart from the first of both.
fn candidates(locals: usize, remotes: usize) -> Vec<Candidate> {
    let (more, fewer) = (locals.max(remotes), locals.min(remotes));
    let candidate = |slot, choice| {
        let other = (slot + choice) % fewer;
        let (local, remote) = if locals == more { (slot, other) } else { (other, slot) };
        Candidate { local, remote, slot, is_first_choice: choice == 0, peer: None, is_due: true }
    };
    (1..more).flat_map(|slot| (0..fewer).map(move |choice| candidate(slot, choice))).collect()
}

impl Endpoint {
    /// Tells `peer` of our adapters, if it has not been told and either rank has several.
    pub(super) fn announce_adapters(&mut self, peer: usize) {
        let has_several = self.queues.len() > 1 || self.peer_addresses[peer].adapters > 1;
        if has_several && !std::mem::replace(&mut self.peer_state(peer).routes.is_announced, true) {
            let adapters = self.describe_adapters();
            let packet = self.pack(peer, kind::ADAPTERS, 0, &[], bytemuck::cast_slice(&adapters));
            let work = WorkRequest::Send(self.peer_addresses[peer].address);
            self.post(peer, work, packet, OpContext::Control);
        }
    }

    /// Our adapters, up to the first that cannot offer the password.
    fn describe_adapters(&mut self) -> Vec<AdapterAddr> {
        let Self { regions, queues, password_region, .. } = self;
        let region = password_region.get_or_insert_with(|| {
            let password = self.peer_addresses[self.rank].password.to_ne_bytes();
            let region = regions.bounce_buffer(password.len());
            // SAFETY: the bounce buffer is ours alone, and no peer has been told of it.
            unsafe { (*region.memory.0).copy_from_slice(&password) };
            region
        });
        let describe = |adapter: usize| {
            let password = regions.remote_addr(region, adapter, queues)?;
            Some(AdapterAddr { name: queues[adapter].name().ok()?, password })
        };
        (0..queues.len()).map_while(describe).collect()
    }

    pub(super) fn accept_adapters(&mut self, peer: usize, list: &[u8]) -> Result<()> {
        let entries = list.chunks(size_of::<AdapterAddr>()).take(MAX_ADAPTERS);
        let adapters: Result<Vec<_>, _> = entries.map(bytemuck::try_pod_read_unaligned).collect();
        let (locals, routes) = (self.queues.len(), &mut self.peer_state(peer).routes);
        routes.adapters = adapters.map_err(|_| garbled())?;
        routes.candidates = candidates(locals, routes.adapters.len());
        self.probing.push(peer);
        Ok(())
    }

    /// Tries the candidates whose time has come, and returns whether any is left to try later.
    pub(super) fn probe(&mut self, peer: usize) -> bool {
        let (now, routes) = (Instant::now(), &mut self.peer_state(peer).routes);
        if routes.next_attempt.is_some_and(|time| now < time) {
            return true;
        }
        routes.next_attempt = Some(now + FIRST_PAUSE * (1 << routes.attempts));
        routes.attempts += 1;
        let tries_all = routes.attempts > ATTEMPTS_OF_FIRST_CHOICE;
        for index in 0..routes.candidates.len() {
            let candidate = &self.peer_state(peer).routes.candidates[index];
            if candidate.is_due && (candidate.is_first_choice || tries_all) {
                let is_refused = self.post_probe(peer, index).unwrap_or_else(|error| {
                    tracing::debug!(peer, "no route through a pair of adapters: {error}");
                    false
                });
                self.peer_state(peer).routes.candidates[index].is_due = is_refused;
            }
        }
        let routes = &self.peer_state(peer).routes;
        routes.attempts < MAX_ATTEMPTS && routes.candidates.iter().any(|it| it.is_due)
    }

    /// Reads `peer`'s password through a candidate, and returns whether to try again.
    fn post_probe(&mut self, peer: usize, index: usize) -> Result<bool> {
        let Some(state) = &mut self.peers[peer] else { return Ok(false) };
        let candidate = &mut state.routes.candidates[index];
        let queue = &mut self.queues[candidate.local];
        let AdapterAddr { name, password } = state.routes.adapters[candidate.remote];
        let address = match candidate.peer {
            Some(address) => address,
            None => *candidate.peer.insert(queue.domain.insert_address(&name)?),
        };
        let work = WorkRequest::Read(Remote { peer: address, address: password });
        let buffer = queue.registered_buffer(size_of::<u64>())?;
        let refused = queue.post(0, work, buffer, OpContext::Probe(peer, index))?;
        Ok(refused.map(|buffer| queue.recycle(buffer)).is_some())
    }

    /// Opens a candidate's route if what it has `read` is the password, and its slot has no other.
    pub(super) fn finish_probe(&mut self, peer: usize, index: usize, read: &[u8]) {
        let password = self.peer_addresses[peer].password.to_ne_bytes();
        let Routes { open, candidates, .. } = &mut self.peer_state(peer).routes;
        let Candidate { local, remote, slot, peer: address, .. } = candidates[index];
        let Some(address) = address.filter(|_| read == password) else { return };
        for alternative in candidates.iter_mut().filter(|it| it.slot == slot) {
            (alternative.peer, alternative.is_due) = (None, false);
        }
        tracing::debug!(peer, local, remote, "found a route through another pair of adapters");
        open.push(Route::new(local, remote, address));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_adapter_of_the_rank_with_more_tries_each_of_the_others() {
        let pairs = |locals, remotes| {
            Vec::from_iter(candidates(locals, remotes).iter().map(|it| (it.local, it.remote)))
        };
        assert_eq!(pairs(1, 1), []);
        assert_eq!(pairs(2, 0), []);
        assert_eq!(pairs(1, 3), [(0, 1), (0, 2)]);
        assert_eq!(pairs(2, 2), [(1, 1), (1, 0)]);
        assert_eq!(pairs(3, 2), [(1, 1), (1, 0), (2, 0), (2, 1)]);
    }
}
