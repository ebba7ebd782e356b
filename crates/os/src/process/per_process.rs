//! State that a forked child does not inherit.

use std::sync::OnceLock;

use super::ForkGuard;

/// A forked child creates its own value, because the parent's may hold a taken lock, and refers to
/// threads and mappings that the child does not have.
pub struct PerProcess<T>(OnceLock<Box<Generation<T>>>);

struct Generation<T> {
    fork_guard: ForkGuard,
    value: T,
    next: PerProcess<T>,
}

impl<T: Default> PerProcess<T> {
    /// The value is created on first use.
    #[allow(clippy::new_without_default, reason = "it is for statics")]
    pub const fn new() -> Self {
        Self(OnceLock::new())
    }

    /// This process's value.
    #[inline]
    pub fn get(&self) -> &T {
        let new = || Generation {
            fork_guard: ForkGuard::current(),
            value: T::default(),
            next: Self::new(),
        };
        let generation = self.0.get_or_init(|| Box::new(new()));
        if generation.fork_guard.is_forked_child() {
            generation.next.get()
        } else {
            &generation.value
        }
    }
}
