//! A queue from which the oldest entry with a given tag is taken, in logarithmic time.

use std::cmp::Reverse;
use std::collections::{BTreeMap, VecDeque};
use std::ops::RangeInclusive;

/// Scanning this many entries is quicker than a tree, and allocates nothing.
const MAX_SCANNED: usize = 8;

pub(super) struct TagQueue<T> {
    /// The oldest entries, in order. All are older than those in `indexed`.
    scanned: VecDeque<(u64, T)>,
    /// By tag and then by age.
    indexed: BTreeMap<(u64, u64), Box<T>>,
    next_age: u64,
    /// Keys that `indexed` had when [`Self::oldest_tag_below`] last sorted them, the oldest last.
    /// Some may have been taken since. Keeping it current would slow the queues that never need it.
    by_age: Vec<(u64, u64)>,
}

impl<T> Default for TagQueue<T> {
    fn default() -> Self {
        Self { scanned: VecDeque::new(), indexed: BTreeMap::new(), next_age: 0, by_age: Vec::new() }
    }
}

fn keys_of(tag: u64) -> RangeInclusive<(u64, u64)> {
    (tag, 0)..=(tag, u64::MAX)
}

impl<T> TagQueue<T> {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.scanned.is_empty() && self.indexed.is_empty()
    }

    #[inline]
    pub(super) fn push(&mut self, tag: u64, entry: T) {
        if self.indexed.is_empty() && self.scanned.len() < MAX_SCANNED {
            return self.scanned.push_back((tag, entry));
        }
        self.indexed.insert((tag, self.next_age), Box::new(entry));
        self.next_age += 1;
    }

    #[inline]
    pub(super) fn oldest(&self, tag: u64) -> Option<&T> {
        let scanned = self.scanned.iter().find(|it| it.0 == tag).map(|it| &it.1);
        scanned.or_else(|| self.indexed.range(keys_of(tag)).next().map(|it| &**it.1))
    }

    /// The tag of the oldest entry whose tag is below `limit`, which must always be the same.
    pub(super) fn oldest_tag_below(&mut self, limit: u64) -> Option<u64> {
        if let Some(&(tag, _)) = self.scanned.iter().find(|it| it.0 < limit) {
            return Some(tag);
        }
        while self.by_age.pop_if(|key| !self.indexed.contains_key(key)).is_some() {}
        // Later entries are younger than all that were sorted, so each is sorted only once.
        if self.by_age.is_empty() {
            self.by_age.extend(self.indexed.range(..(limit, 0)).map(|(&key, _)| key));
            self.by_age.sort_unstable_by_key(|&(_, age)| Reverse(age));
        }
        self.by_age.last().map(|&(tag, _)| tag)
    }

    pub(super) fn newest_mut(&mut self, tag: u64) -> Option<&mut T> {
        let indexed = self.indexed.range_mut(keys_of(tag)).next_back().map(|it| &mut **it.1);
        indexed.or_else(|| self.scanned.iter_mut().rfind(|it| it.0 == tag).map(|it| &mut it.1))
    }

    #[inline]
    pub(super) fn take_oldest(&mut self, tag: u64) -> Option<T> {
        if let Some(position) = self.scanned.iter().position(|it| it.0 == tag) {
            return self.scanned.remove(position).map(|it| it.1);
        }
        let (&key, _) = self.indexed.range(keys_of(tag)).next()?;
        self.indexed.remove(&key).map(|entry| *entry)
    }

    /// Removes the entries that are `wanted`.
    pub(super) fn take_all(&mut self, wanted: impl Fn(&T) -> bool) -> Vec<T> {
        let mut taken = Vec::new();
        while let Some(position) = self.scanned.iter().position(|it| wanted(&it.1)) {
            taken.extend(self.scanned.remove(position).map(|it| it.1));
        }
        let keys = Vec::from_iter(self.indexed.iter().filter(|it| wanted(it.1)).map(|it| *it.0));
        taken.extend(keys.iter().filter_map(|key| self.indexed.remove(key)).map(|entry| *entry));
        taken
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &T> {
        self.scanned.iter().map(|it| &it.1).chain(self.indexed.values().map(|entry| &**entry))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_agrees_with_a_list_as_it_grows_and_shrinks() {
        let mut queue = TagQueue::default();
        let mut list = Vec::new();
        for step in 0..20_000_u64 {
            let random = step.wrapping_mul(step).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 40;
            let tag = random % 5;
            let is_growing = step % 200 < 70;
            if (random / 5 % 4 > 0) == is_growing {
                queue.push(tag, step);
                list.push((tag, step));
            } else {
                let oldest = list.iter().position(|it| it.0 == tag).map(|at| list.remove(at).1);
                assert_eq!(queue.oldest(tag).copied(), oldest);
                assert_eq!(queue.take_oldest(tag), oldest);
            }
            let newest = list.iter().rfind(|it| it.0 == tag).map(|it| it.1);
            assert_eq!(queue.newest_mut(tag).copied(), newest);
            if random % 3 == 0 {
                assert_eq!(
                    queue.oldest_tag_below(3),
                    list.iter().map(|it| it.0).find(|&it| it < 3)
                );
            }
            assert_eq!(queue.is_empty(), list.is_empty());
        }
    }
}
