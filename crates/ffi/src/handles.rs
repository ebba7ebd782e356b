//! Handles that can be validated safely, whatever a caller passes and whatever other threads do.
//!
//! A handle is not an address. It is a number that combines its table's tag, a slot's index and the
//! slot's generation. Slots are never freed, so reading one is always safe. Values are
//! reference-counted, so a call may outlive the handle through which it was made.

use std::cell::UnsafeCell;
use std::ffi::c_void;
use std::ops::Deref;
use std::ptr;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::{Mutex, MutexGuard, OnceLock};

use iccl_core::lock;

use crate::error::{CError, Outcome};

const _: () = assert!(usize::BITS == 64, "a handle needs 64 bits");

const INDEX_BITS: u32 = 24;
const TAG_SHIFT: u32 = INDEX_BITS + u32::BITS;
/// The increment of the generation in a slot's state.
const GENERATION: u64 = 1 << u32::BITS;

/// What C has in place of a value.
pub type Handle = *mut c_void;

/// Maps the handles of one kind to their values.
pub struct Table<T> {
    /// The top byte of every handle, which distinguishes it from other tables' handles and from
    /// addresses.
    tag: u8,
    /// The argument's name and what it must be, for error messages.
    description: (&'static str, &'static str),
    /// Page `n` holds the slots in `2^n..2^(n + 1)`.
    pages: [OnceLock<Box<[Slot<T>]>>; INDEX_BITS as usize],
    free_list: Mutex<FreeList>,
}

struct FreeList {
    freed: Vec<usize>,
    highest_used: usize,
}

// Threads that use different handles share no cache line.
#[repr(align(128))]
struct Slot<T> {
    /// The upper half is the generation, which is odd while the handle is valid. The lower half is
    /// the reference count, in which a valid handle counts as one.
    state: AtomicU64,
    value: UnsafeCell<Option<T>>,
}

// SAFETY: a value is written only while its slot has no references, and is otherwise only shared.
unsafe impl<T: Send + Sync> Sync for Slot<T> {}

/// A counted reference, which keeps a handle's value alive.
pub struct HandleRef<'a, T> {
    table: &'a Table<T>,
    slot: &'a Slot<T>,
    index: usize,
}

impl<T> Table<T> {
    /// Creates a table for the argument `name`, which must be `what`.
    pub const fn new(tag: u8, name: &'static str, what: &'static str) -> Self {
        Self {
            tag,
            description: (name, what),
            pages: [const { OnceLock::new() }; INDEX_BITS as usize],
            free_list: Mutex::new(FreeList { freed: Vec::new(), highest_used: 0 }),
        }
    }

    /// Creates a handle for the value that `make` returns. If the table is full, `make` is not
    /// called.
    pub fn insert(&self, make: impl FnOnce() -> Outcome<T>) -> Outcome<Handle> {
        let index = self.reserve()?;
        let value = make().inspect_err(|_| self.free_list().freed.push(index))?;
        let (page, offset) = locate(index);
        let empty = |_| Slot { state: AtomicU64::new(0), value: UnsafeCell::new(None) };
        let slot = &self.pages[page].get_or_init(|| (0..1 << page).map(empty).collect())[offset];
        // SAFETY: a free slot has no references and cannot gain any, and `reserve` gave it to us
        // alone.
        unsafe { *slot.value.get() = Some(value) };
        let state = slot.state.load(Relaxed).wrapping_add(GENERATION + 1);
        slot.state.store(state, Release);
        let generation = (state / GENERATION) as usize;
        let handle = usize::from(self.tag) << TAG_SHIFT | generation << INDEX_BITS | index;
        Ok(ptr::without_provenance_mut(handle))
    }

    /// Returns the value of a valid handle.
    #[inline]
    pub fn get(&self, handle: Handle) -> Outcome<HandleRef<'_, T>> {
        self.acquire(handle, 1).ok_or_else(|| self.reject(handle))
    }

    /// Invalidates a handle, and takes over its reference to the value.
    pub fn remove(&self, handle: Handle) -> Outcome<HandleRef<'_, T>> {
        self.acquire(handle, GENERATION).ok_or_else(|| self.reject(handle))
    }

    /// Adds `step` to the state of the handle's slot, if the handle is valid.
    #[inline]
    fn acquire(&self, handle: Handle, step: u64) -> Option<HandleRef<'_, T>> {
        let (tag, index) = (handle.addr() >> TAG_SHIFT, handle.addr() % (1 << INDEX_BITS));
        let generation = u64::from((handle.addr() >> INDEX_BITS) as u32);
        if tag != usize::from(self.tag) || index == 0 || generation.is_multiple_of(2) {
            return None;
        }
        let (page, offset) = locate(index);
        let slot = self.pages[page].get()?.get(offset)?;
        let advance = |state| (state / GENERATION == generation).then(|| step.wrapping_add(state));
        slot.state.fetch_update(Acquire, Relaxed, advance).ok()?;
        Some(HandleRef { table: self, slot, index })
    }

    fn reserve(&self) -> Outcome<usize> {
        let mut free_list = self.free_list();
        if let Some(index) = free_list.freed.pop() {
            return Ok(index);
        }
        let max = (1 << INDEX_BITS) - 1;
        if free_list.highest_used == max {
            return Err(CError::usage(format_args!("all {max} handles are in use")));
        }
        free_list.highest_used += 1;
        Ok(free_list.highest_used)
    }

    fn free_list(&self) -> MutexGuard<'_, FreeList> {
        lock(&self.free_list)
    }

    #[cold]
    fn reject(&self, handle: Handle) -> CError {
        let (name, what) = self.description;
        let value = if handle.is_null() { "null".to_owned() } else { format!("{handle:p}") };
        CError::argument(name, format_args!("is {value}, but must be {what}"))
    }
}

/// Returns the page of slot `index`, which must not be 0, and its offset in that page.
#[inline]
fn locate(index: usize) -> (usize, usize) {
    let page = index.ilog2() as usize;
    (page, index - (1 << page))
}

impl<T> Deref for HandleRef<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: `insert` wrote the value before the slot had any reference, and only the drop of
        // the last reference takes it out.
        unsafe { (*self.slot.value.get()).as_ref().unwrap_unchecked() }
    }
}

impl<T> HandleRef<'_, T> {
    /// Whether another thread is using the value.
    pub fn is_shared(&self) -> bool {
        let state = self.slot.state.load(Acquire);
        let of_the_handle = state / GENERATION % 2;
        state % GENERATION > 1 + of_the_handle
    }

    /// # Safety
    ///
    /// The slot's last reference must just have been released.
    #[cold]
    unsafe fn free_slot(&self) {
        // SAFETY: the handle's own reference is gone too, so it is invalid and none can be added.
        let value = unsafe { (*self.slot.value.get()).take() };
        self.table.free_list().freed.push(self.index);
        drop(value);
    }
}

impl<T> Drop for HandleRef<'_, T> {
    #[inline]
    fn drop(&mut self) {
        if self.slot.state.fetch_sub(1, AcqRel) % GENERATION == 1 {
            // SAFETY: the count was 1, so this was the last reference.
            unsafe { self.free_slot() };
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
        let reference = table.get(handle).unwrap();
        assert!(!reference.is_shared() && table.get(handle).unwrap().is_shared());
        assert!(table.remove(handle).unwrap().is_shared() && !reference.is_shared());
        assert!(table.get(handle).is_err() && table.remove(handle).is_err());
        assert_eq!((**reference, Arc::strong_count(&value)), (7, 2));
        drop(reference);
        assert_eq!(Arc::strong_count(&value), 1);
    }

    #[test]
    fn a_slot_is_reused_but_its_old_handle_is_not() {
        let table = table();
        let old = table.insert(|| Ok(1)).unwrap();
        drop(table.remove(old));
        assert!(table.insert(|| Err(CError::usage("no"))).is_err());
        let new = table.insert(|| Ok(2)).unwrap();
        assert_eq!(table.free_list().highest_used, 1);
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
