//! The memory that large payloads are read from and into, and how long each part stays registered.
//!
//! | Memory | Registered |
//! | --- | --- |
//! | An allocation of the library's, such as a `HostBuffer` or the staging slots | Until it is freed |
//! | Any other buffer of a collective | For the call |
//! | Any other buffer of a point-to-point message | For each fragment |
//! | A *bounce buffer*, which holds a copy of a payload | For as long as it is pooled |
//!
//! The program can remap its own memory at any time between calls, and nothing tells us reliably,
//! so no registration of it outlives its call. Each adapter registers a region on first use.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::{iter, ptr};

use iccl_core::rma::RemoteAddr;
use iccl_core::transport::{FindAllocation, Lane};
use slab::Slab;

use super::EAGER_BYTES;
use super::locked_memory::LockedBytes;
use super::peer_state::OpContext;
use crate::raw::{Access, Domain, Pages, Queue, Registration};

/// The size from which a buffer is registered for one call. For a smaller one, the system calls
/// are estimated to take longer than a copy.
const MIN_REGISTERED_BYTES: usize = EAGER_BYTES + 1;

/// Memory that a peer or an adapter may be using, whichever thread polls.
#[derive(Clone, Copy)]
pub(super) struct Memory(pub *mut [u8]);

// SAFETY: this is only an address. Whoever accesses the memory says why that is sound.
unsafe impl Send for Memory {}

impl Memory {
    /// The `len` bytes at `offset`.
    pub(super) fn part(self, offset: usize, len: usize) -> Self {
        assert!(offset + len <= self.0.len());
        Self(ptr::slice_from_raw_parts_mut(self.0.cast::<u8>().wrapping_add(offset), len))
    }

    fn contains(self, part: Self) -> bool {
        self.0.addr() <= part.0.addr()
            && part.0.addr() + part.0.len() <= self.0.addr() + self.0.len()
    }
}

/// A part of a region, which stays registered until this is given to [`Regions::release`].
pub(super) struct RegionRef {
    key: usize,
    pub memory: Memory,
}

struct Region {
    /// By adapter, once it has been tried. These are dropped before the pages.
    registrations: Vec<Option<Option<(Registration, LockedBytes)>>>,
    memory: Memory,
    access: Access,
    /// The number of [`RegionRef`]s, and of entries in the lists of calls and allocations.
    users: usize,
    /// The memory of a bounce buffer.
    pages: Option<Pages>,
}

impl Region {
    fn registration(&self, adapter: usize) -> Option<&Registration> {
        Some(&self.registrations[adapter].as_ref()?.as_ref()?.0)
    }
}

pub(super) struct Regions {
    table: Slab<Region>,
    /// The buffers of the collectives in flight, with their sequence numbers.
    calls: Vec<(u64, usize)>,
    /// The allocations that have been used, by address.
    allocations: BTreeMap<usize, (Weak<()>, usize)>,
    pub find_allocation: FindAllocation,
    /// The idle bounce buffers, with the most recently used last, and their size together.
    pool: Vec<usize>,
    pooled_bytes: usize,
    pub max_pooled_bytes: usize,
    /// How many registrations have succeeded, and how many have failed.
    pub counts: [u64; 2],
    /// Registrations may outlive their queues, but not these.
    domains: Vec<Arc<Domain>>,
}

type Queues = [Queue<OpContext>];

impl Regions {
    pub(super) fn new(queues: &Queues) -> Self {
        Self {
            table: Slab::new(),
            calls: Vec::new(),
            allocations: BTreeMap::new(),
            find_allocation: |_| None,
            pool: Vec::new(),
            pooled_bytes: 0,
            max_pooled_bytes: 0,
            counts: [0; 2],
            domains: queues.iter().map(|queue| Arc::clone(&queue.domain)).collect(),
        }
    }

    /// Adds a region that has one user.
    fn insert(&mut self, memory: Memory, access: Access, pages: Option<Pages>) -> usize {
        let registrations = iter::repeat_with(|| None).take(self.domains.len()).collect();
        self.table.insert(Region { registrations, memory, access, users: 1, pages })
    }

    pub(super) fn begin_call(&mut self, seq: u64, input: Memory, output: Memory) {
        // In place, the larger buffer comes first and so serves for both.
        let mut buffers = [(output, Access::SourceAndSink), (input, Access::Source)];
        if input.0.len() > output.0.len() {
            buffers.reverse();
        }
        for (memory, access) in buffers {
            if memory.0.len() >= MIN_REGISTERED_BYTES {
                let key = self.insert(memory, access, None);
                self.calls.push((seq, key));
            }
        }
    }

    pub(super) fn end_call(&mut self, seq: u64) {
        while let Some(index) = self.calls.iter().position(|&(call, _)| call == seq) {
            let (_, key) = self.calls.remove(index);
            self.remove_user(key);
        }
    }

    /// Registers the caller's `memory` on the first adapter, or finds it registered. Returns `None`
    /// if that fails or is not worthwhile.
    pub(super) fn acquire(
        &mut self,
        lane: Lane,
        memory: Memory,
        access: Access,
        queues: &Queues,
    ) -> Option<RegionRef> {
        let allocation = self.allocation_of(memory);
        if let Some(region) = allocation.and_then(|key| self.share(key, memory, queues)) {
            return Some(region);
        }
        if lane == Lane::Collective {
            let mut keys = self.calls.iter().map(|&(_, key)| key);
            let suits = |region: &Region| region.memory.contains(memory) && region.access >= access;
            let key = keys.find(|&key| suits(&self.table[key]))?;
            return self.share(key, memory, queues);
        }
        let is_worthwhile = memory.0.len() >= MIN_REGISTERED_BYTES;
        let key = is_worthwhile.then(|| self.insert(memory, access, None))?;
        let region = self.share(key, memory, queues);
        self.remove_user(key);
        region
    }

    fn allocation_of(&mut self, memory: Memory) -> Option<usize> {
        if let Some((_, (lifetime, key))) = self.allocations.range(..=memory.0.addr()).next_back()
            && lifetime.strong_count() > 0
            && self.table[*key].memory.contains(memory)
        {
            return Some(*key);
        }
        let allocation = (self.find_allocation)(memory.0)?;
        self.drop_allocations(|_| false);
        let key = self.insert(Memory(allocation.memory), Access::SourceAndSink, None);
        self.allocations.insert(allocation.memory.addr(), (allocation.lifetime, key));
        Some(key)
    }

    /// Unpins the allocations that have been freed, and lets those that could not be registered
    /// try again.
    pub(super) fn sweep(&mut self) {
        self.drop_allocations(|region| region.registration(0).is_none());
    }

    /// Drops the allocations that have been freed, and those that `is_unwanted` selects.
    fn drop_allocations(&mut self, is_unwanted: impl Fn(&Region) -> bool) {
        let mut dropped = Vec::new();
        self.allocations.retain(|_, (lifetime, key)| {
            let is_kept = lifetime.strong_count() > 0 && !is_unwanted(&self.table[*key]);
            dropped.extend((!is_kept).then_some(*key));
            is_kept
        });
        dropped.into_iter().for_each(|key| self.remove_user(key));
    }

    /// A reference to `memory` in the region `key`, if the first adapter can register that.
    fn share(&mut self, key: usize, memory: Memory, queues: &Queues) -> Option<RegionRef> {
        let region = RegionRef { key, memory };
        self.register(&region, 0, queues)?;
        Some(self.duplicate(&region))
    }

    pub(super) fn duplicate(&mut self, region: &RegionRef) -> RegionRef {
        self.table[region.key].users += 1;
        RegionRef { ..*region }
    }

    /// A bounce buffer of `len` bytes, which may not be registered.
    pub(super) fn bounce_buffer(&mut self, len: usize) -> RegionRef {
        let capacity = len.max(rustix::param::page_size()).next_power_of_two();
        let fits = |&key: &usize| self.table[key].memory.0.len() == capacity;
        let key = match self.pool.iter().rposition(fits) {
            Some(index) => {
                self.pooled_bytes -= capacity;
                self.pool.remove(index)
            }
            None => {
                let pages = Pages::new(capacity);
                self.insert(Memory(pages.memory()), Access::SourceAndSink, Some(pages))
            }
        };
        self.table[key].users = 1;
        RegionRef { key, memory: self.table[key].memory.part(0, len) }
    }

    pub(super) fn is_bounce_buffer(&self, region: &RegionRef) -> bool {
        self.table[region.key].pages.is_some()
    }

    /// The registration of `region` on `adapter`. Each region tries only once.
    pub(super) fn register(
        &mut self,
        region: &RegionRef,
        adapter: usize,
        queues: &Queues,
    ) -> Option<&Registration> {
        let (region, queue) = (&mut self.table[region.key], &queues[adapter]);
        let Region { memory: Memory(memory), access, .. } = *region;
        region.registrations[adapter].get_or_insert_with(|| {
            let registered =
                LockedBytes::take(&queue.domain.provider, memory.len()).and_then(|it| {
                    // SAFETY: peers only read, and only the parts that they are told of. Those are
                    // valid until they have been read or the queue is dropped.
                    Ok((unsafe { queue.register(memory, access) }?, it))
                });
            self.counts[usize::from(registered.is_err())] += 1;
            let log = |error: &_| tracing::debug!(bytes = memory.len(), "not registered: {error}");
            registered.inspect_err(log).ok()
        });
        region.registration(adapter)
    }

    /// The address at which peers read `region` through `adapter`, if it can be registered there.
    pub(super) fn remote_addr(
        &mut self,
        region: &RegionRef,
        adapter: usize,
        queues: &Queues,
    ) -> Option<RemoteAddr> {
        let offset = region.memory.0.addr() - self.table[region.key].memory.0.addr();
        let RemoteAddr { key, address } = self.register(region, adapter, queues)?.remote_addr();
        Some(RemoteAddr { key, address: address + offset as u64 })
    }

    /// No operation may be using `region` any more.
    pub(super) fn release(&mut self, region: RegionRef) {
        self.remove_user(region.key);
    }

    fn remove_user(&mut self, key: usize) {
        let region = &mut self.table[key];
        region.users -= 1;
        if region.users > 0 {
            return;
        }
        if region.pages.is_none() || region.registration(0).is_none() {
            return drop(self.table.remove(key));
        }
        self.pooled_bytes += region.memory.0.len();
        self.pool.push(key);
        while self.pooled_bytes > self.max_pooled_bytes {
            self.pooled_bytes -= self.table.remove(self.pool.remove(0)).memory.0.len();
        }
    }

    /// Ends the registrations that have to go before their endpoints are closed.
    pub(super) fn before_close(&mut self) {
        for (adapter, domain) in self.domains.iter().enumerate() {
            if domain.binds_regions_to_endpoints() {
                self.table.iter_mut().for_each(|(_, it)| it.registrations[adapter] = Some(None));
            }
        }
    }
}
