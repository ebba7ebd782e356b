//! State that a forked child does not inherit.

use std::sync::OnceLock;

use iccl_core::{Error, ErrorDetail};
use iccl_os::process::ForkGuard;

/// A forked child creates its own value, because the parent's may hold a taken lock, and refers to
/// threads and mappings that the child does not have.
pub(crate) struct PerProcess<T>(OnceLock<Box<Generation<T>>>);

struct Generation<T> {
    fork_guard: ForkGuard,
    value: T,
    next: PerProcess<T>,
}

impl<T: Default> PerProcess<T> {
    pub(crate) const fn new() -> Self {
        Self(OnceLock::new())
    }

    #[inline]
    pub(crate) fn get(&self) -> &T {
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

/// The error for a call that a forked child makes on its parent's communicator.
#[cold]
pub(crate) fn forked_child_error() -> Error {
    ErrorDetail::Usage(
        "a forked child cannot use its parent's communicator; make one of its own".into(),
    )
    .into()
}
