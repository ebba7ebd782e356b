//! Handles that can be checked, whatever a caller passes and whatever other threads are doing.
//!
//! A handle is a number, not an address: its table's mark, a slot's index, and the slot's
//! generation. Slots are never freed, so looking at one is always safe. A value is dropped by
//! whoever lets go of it last, so a call may outlive the handle that it came through.

use std::cell::UnsafeCell;
use std::ffi::c_void;
use std::ops::Deref;
use std::ptr;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::{Mutex, MutexGuard, OnceLock};

use iccl_core::lock;

use crate::failure::{Failure, Outcome};

const _: () = assert!(usize::BITS == 64, "a handle needs 64 bits");

const INDEX_BITS: u32 = 24;
const MARK_SHIFT: u32 = INDEX_BITS + u32::BITS;
/// One generation, in a slot's state.
const GENERATION: u64 = 1 << u32::BITS;

/// What handles of one kind stand for.
pub(crate) struct Table<T> {
    /// The top byte of every handle, which tells it from other tables' and from addresses.
    mark: u8,
    /// The argument's name, and what it has to be.
    wording: (&'static str, &'static str),
    /// Shelf `n` has the slots from `2^n` up to `2^(n + 1)`.
    shelves: [OnceLock<Box<[Slot<T>]>>; INDEX_BITS as usize],
    vacancies: Mutex<Vacancies>,
}

struct Vacancies {
    freed: Vec<usize>,
    highest_used: usize,
}

// Threads that use different handles share no cache line.
#[repr(align(128))]
struct Slot<T> {
    /// The generation, which is odd while the handle is valid, above the number of holders. A
    /// valid handle counts as one.
    state: AtomicU64,
    value: UnsafeCell<Option<T>>,
}

// SAFETY: a value is written only while its slot has no holder, and is otherwise only shared.
unsafe impl<T: Send + Sync> Sync for Slot<T> {}

/// Keeps a value alive.
pub(crate) struct Held<'a, T> {
    table: &'a Table<T>,
    slot: &'a Slot<T>,
    index: usize,
}

impl<T> Table<T> {
    /// A table for the argument `name`, which has to be `what`.
    pub(crate) const fn new(mark: u8, name: &'static str, what: &'static str) -> Self {
        Self {
            mark,
            wording: (name, what),
            shelves: [const { OnceLock::new() }; INDEX_BITS as usize],
            vacancies: Mutex::new(Vacancies { freed: Vec::new(), highest_used: 0 }),
        }
    }

    /// Makes a handle for what `make` returns. It is not called if there is no room.
    pub(crate) fn insert(&self, make: impl FnOnce() -> Outcome<T>) -> Outcome<*mut c_void> {
        let index = self.reserve()?;
        let value = make().inspect_err(|_| self.vacancies().freed.push(index))?;
        let (shelf, place) = locate(index);
        let empty = |_| Slot { state: AtomicU64::new(0), value: UnsafeCell::new(None) };
        let slot = &self.shelves[shelf].get_or_init(|| (0..1 << shelf).map(empty).collect())[place];
        // SAFETY: a vacant slot has no holder and gains none, and `reserve` gave it to us alone.
        unsafe { *slot.value.get() = Some(value) };
        let state = slot.state.load(Relaxed).wrapping_add(GENERATION + 1);
        slot.state.store(state, Release);
        let generation = (state / GENERATION) as usize;
        let handle = usize::from(self.mark) << MARK_SHIFT | generation << INDEX_BITS | index;
        Ok(ptr::without_provenance_mut(handle))
    }

    /// The value of a valid handle.
    #[inline]
    pub(crate) fn get(&self, handle: *mut c_void) -> Outcome<Held<'_, T>> {
        self.hold(handle, 1).ok_or_else(|| self.refuse(handle))
    }

    /// Ends a handle's validity, and takes over its hold on the value.
    pub(crate) fn remove(&self, handle: *mut c_void) -> Outcome<Held<'_, T>> {
        self.hold(handle, GENERATION).ok_or_else(|| self.refuse(handle))
    }

    /// Adds `step` to the state of the handle's slot, if the handle is valid.
    #[inline]
    fn hold(&self, handle: *mut c_void, step: u64) -> Option<Held<'_, T>> {
        let (mark, index) = (handle.addr() >> MARK_SHIFT, handle.addr() % (1 << INDEX_BITS));
        let generation = u64::from((handle.addr() >> INDEX_BITS) as u32);
        if mark != usize::from(self.mark) || index == 0 || generation.is_multiple_of(2) {
            return None;
        }
        let (shelf, place) = locate(index);
        let slot = self.shelves[shelf].get()?.get(place)?;
        let advance = |state| (state / GENERATION == generation).then(|| step.wrapping_add(state));
        slot.state.fetch_update(Acquire, Relaxed, advance).ok()?;
        Some(Held { table: self, slot, index })
    }

    fn reserve(&self) -> Outcome<usize> {
        let mut vacancies = self.vacancies();
        if let Some(index) = vacancies.freed.pop() {
            return Ok(index);
        }
        let most = (1 << INDEX_BITS) - 1;
        if vacancies.highest_used == most {
            return Err(Failure::usage(format_args!("all {most} handles are in use")));
        }
        vacancies.highest_used += 1;
        Ok(vacancies.highest_used)
    }

    fn vacancies(&self) -> MutexGuard<'_, Vacancies> {
        lock(&self.vacancies)
    }

    #[cold]
    fn refuse(&self, handle: *mut c_void) -> Failure {
        let (name, what) = self.wording;
        let value = if handle.is_null() { "null".to_owned() } else { format!("{handle:p}") };
        Failure::argument(name, format_args!("is {value}, but must be {what}"))
    }
}

/// The shelf of the slot `index`, which is not 0, and its place there.
#[inline]
fn locate(index: usize) -> (usize, usize) {
    let shelf = index.ilog2() as usize;
    (shelf, index - (1 << shelf))
}

impl<T> Deref for Held<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: `insert` wrote the value before the slot had a holder, and only the last holder
        // to let go takes it out.
        unsafe { (*self.slot.value.get()).as_ref().unwrap_unchecked() }
    }
}

impl<T> Held<'_, T> {
    /// # Safety
    ///
    /// The slot has just lost its last holder.
    #[cold]
    unsafe fn vacate(&self) {
        // SAFETY: the handle's own hold is gone too, so it is invalid and no holder can be added.
        let value = unsafe { (*self.slot.value.get()).take() };
        self.table.vacancies().freed.push(self.index);
        drop(value);
    }
}

impl<T> Drop for Held<'_, T> {
    #[inline]
    fn drop(&mut self) {
        if self.slot.state.fetch_sub(1, AcqRel) % GENERATION == 1 {
            // SAFETY: the count was 1, which was this holder.
            unsafe { self.vacate() };
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::thread;

    use super::*;

    fn table<T>() -> Table<T> {
        Table::new(0xC0, "thing", "a thing")
    }

    #[test]
    fn a_value_outlives_its_handle_while_it_is_held() {
        let (table, value) = (table(), Arc::new(7));
        let handle = table.insert(|| Ok(Arc::clone(&value))).unwrap();
        let held = table.get(handle).unwrap();
        drop(table.remove(handle).unwrap());
        assert!(table.get(handle).is_err() && table.remove(handle).is_err());
        assert_eq!((**held, Arc::strong_count(&value)), (7, 2));
        drop(held);
        assert_eq!(Arc::strong_count(&value), 1);
    }

    #[test]
    fn a_slot_is_reused_but_its_old_handle_is_not() {
        let table = table();
        let old = table.insert(|| Ok(1)).unwrap();
        drop(table.remove(old));
        assert!(table.insert(|| Err(Failure::usage("no"))).is_err());
        let new = table.insert(|| Ok(2)).unwrap();
        assert_eq!(table.vacancies().highest_used, 1);
        assert!(table.get(old).is_err());
        assert_eq!(*table.get(new).unwrap(), 2);
    }

    #[test]
    fn no_bit_of_a_handle_can_be_wrong() {
        let table = table();
        let handles: Vec<_> = (0..100).map(|value| table.insert(|| Ok(value)).unwrap()).collect();
        for (value, &handle) in handles.iter().enumerate() {
            assert_eq!(*table.get(handle).unwrap(), value);
            for near in (0..64).map(|bit| handle.map_addr(|handle| handle ^ 1 << bit)) {
                assert_eq!(table.get(near).is_ok(), handles.contains(&near));
            }
        }
    }

    #[test]
    fn a_generation_wraps() {
        let table = table();
        let first = table.remove(table.insert(|| Ok(0)).unwrap()).unwrap();
        first.slot.state.store(u64::from(u32::MAX - 1) * GENERATION + 1, Relaxed);
        drop(first);
        for value in 1..4 {
            assert_eq!(*table.remove(table.insert(|| Ok(value)).unwrap()).unwrap(), value);
        }
    }

    #[test]
    fn of_racing_threads_one_removes_and_none_sees_another_value() {
        let (table, alive) = (table(), Arc::new(()));
        for round in 0..500 {
            let handle = table.insert(|| Ok((round, Arc::clone(&alive)))).unwrap().addr();
            let race = || {
                let handle = ptr::without_provenance_mut(handle);
                assert!((0..2000).filter_map(|_| table.get(handle).ok()).all(|got| got.0 == round));
                usize::from(table.remove(handle).is_ok())
            };
            let removals = thread::scope(|scope| {
                let other = scope.spawn(race);
                race() + other.join().unwrap()
            });
            assert_eq!((removals, Arc::strong_count(&alive)), (1, 1));
        }
    }
}
