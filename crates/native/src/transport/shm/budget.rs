//! Bounds the shared memory that a process's communicators keep for payloads.
//!
//! A communicator keeps its pages after a call, since faulting in new ones costs several times the
//! copy. When one takes more and the process is over its budget, the least recently used
//! communicators free theirs. That needs no thread, and costs nothing for a communicator that
//! already has its pages.

use std::collections::HashMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex};

use iccl_core::lock;
use iccl_os::process::PerProcess;

use crate::status::node_clock_ms;

/// Enough for eight communicators that fill their outboxes, and for more in practice.
const BUDGET: usize = 24 << 20;

/// A communicator that has had to fault its pages in this often is in regular use. It keeps them
/// even over the budget, until it has been idle for [`IDLE_MS`].
const MAX_REFILLS: u32 = 32;
const IDLE_MS: u64 = 1000;

/// Frees the pages that a communicator can spare, without blocking.
type Trim = Box<dyn Fn() + Send>;

#[derive(Default)]
struct Budget {
    held: AtomicUsize,
    /// When pages were last taken. It stands in for the clock, which every send would have to read.
    now: AtomicU64,
    /// By the address of the account.
    members: Mutex<HashMap<usize, (Arc<Account>, Trim)>>,
}

/// The pages of one communicator. Only the thread that has locked its transports changes this.
pub(crate) struct Account {
    budget: &'static Budget,
    held: AtomicUsize,
    last_use: AtomicU64,
    refills: AtomicU32,
}

/// While this exists, an account can be asked to free its pages.
pub(crate) struct Membership(Arc<Account>);

impl Account {
    pub(super) fn new() -> Arc<Self> {
        static PROCESS: PerProcess<Budget> = PerProcess::new();
        Self::within(PROCESS.get())
    }

    fn within(budget: &'static Budget) -> Arc<Self> {
        Arc::new(Self { budget, held: 0.into(), last_use: 0.into(), refills: 0.into() })
    }

    /// Other communicators' threads may call `trim` until the result is dropped.
    pub(crate) fn join(self: Arc<Self>, trim: impl Fn() + Send + 'static) -> Membership {
        let member = (Arc::clone(&self), Box::new(trim) as Trim);
        lock(&self.budget.members).insert(Arc::as_ptr(&self).addr(), member);
        Membership(self)
    }

    /// Notes a payload, for which the communicator takes `new_bytes` more bytes.
    #[inline]
    pub(super) fn charge(&self, new_bytes: usize) {
        self.charge_at(new_bytes, node_clock_ms);
    }

    #[inline]
    fn charge_at(&self, new_bytes: usize, clock: impl Fn() -> u64) {
        if new_bytes > 0 {
            self.grow(new_bytes, clock());
        }
        // Only an account in regular use needs the real time. For the others, the order of use is
        // enough.
        let now = if self.is_regular() { clock() } else { self.budget.now.load(Relaxed) };
        self.last_use.store(now, Relaxed);
    }

    #[inline]
    fn is_regular(&self) -> bool {
        self.refills.load(Relaxed) >= MAX_REFILLS
    }

    #[cold]
    fn grow(&self, bytes: usize, now: u64) {
        let Budget { held, members, .. } = self.budget;
        self.held.fetch_add(bytes, Relaxed);
        self.budget.now.store(now, Relaxed);
        if held.fetch_add(bytes, Relaxed) + bytes <= BUDGET {
            return;
        }
        // If another thread holds the lock, that one does the trimming.
        let Ok(members) = members.try_lock() else { return };
        let is_busy = |it: &Account| it.is_regular() && it.last_use.load(Relaxed) + IDLE_MS > now;
        let mut others: Vec<_> = members
            .values()
            .filter(|(it, _)| !std::ptr::eq(&**it, self) && it.held.load(Relaxed) > 0)
            .filter(|(it, _)| !is_busy(it))
            .map(|(it, trim)| (it.last_use.load(Relaxed), trim))
            .collect();
        others.sort_unstable_by_key(|&(last_use, _)| last_use);
        for (_, trim) in others {
            if held.load(Relaxed) <= BUDGET {
                break;
            }
            trim();
        }
    }

    /// Notes that the communicator has freed `bytes`.
    pub(super) fn refund(&self, bytes: usize) {
        self.held.fetch_sub(bytes, Relaxed);
        self.budget.held.fetch_sub(bytes, Relaxed);
        if bytes > 0 && self.refills.load(Relaxed) < MAX_REFILLS {
            self.refills.fetch_add(1, Relaxed);
        }
    }
}

impl Drop for Account {
    fn drop(&mut self) {
        self.budget.held.fetch_sub(*self.held.get_mut(), Relaxed);
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        let member = lock(&self.0.budget.members).remove(&Arc::as_ptr(&self.0).addr());
        drop(member);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const EACH: usize = BUDGET / 4;

    fn members(count: usize) -> Vec<Membership> {
        let budget = Box::leak(Box::default());
        let member = |_| {
            let account = Account::within(budget);
            Arc::clone(&account).join(move || account.refund(account.held.load(Relaxed)))
        };
        (0..count).map(member).collect()
    }

    /// Returns whether the member had to take pages.
    fn call(Membership(account): &Membership, now: u64) -> bool {
        let is_empty = account.held.load(Relaxed) == 0;
        account.charge_at(if is_empty { EACH } else { 0 }, || now);
        is_empty
    }

    #[test]
    fn the_member_that_was_used_longest_ago_gives_way() {
        let all = members(20);
        for (now, member) in (1..).zip(&all) {
            assert!(call(member, now) && !call(&all[0], now));
            assert!(member.0.budget.held.load(Relaxed) <= BUDGET);
        }
    }

    #[test]
    fn members_in_regular_use_keep_their_pages_until_they_are_idle() {
        let all = members(12);
        let (busy, late) = all.split_at(10);
        let round = |now| busy.iter().filter(|member| call(member, now)).count();
        assert!((0..500).map(round).sum::<usize>() <= busy.len() * (MAX_REFILLS as usize + 1));
        assert_eq!(round(500), 0);
        // They have been in use for long without taking any pages.
        let now = 10 * IDLE_MS;
        assert_eq!(round(now), 0);
        late.iter().for_each(|member| _ = call(member, now));
        // The last one to take pages was never trimmed again, so it does not count as regular.
        let regular = Vec::from_iter(busy.iter().filter(|member| member.0.is_regular()));
        assert!(regular.len() >= busy.len() - 1 && !regular.iter().any(|it| call(it, now)));
        late.iter().for_each(|Membership(account)| account.refund(account.held.load(Relaxed)));
        late.iter().for_each(|member| _ = call(member, now + IDLE_MS));
        assert!(late[0].0.budget.held.load(Relaxed) <= BUDGET);
    }
}
