//! The pools that a process has mapped, so that a new communicator can find them.

use std::sync::{Arc, Mutex, Weak};

use iccl_core::lock;
use iccl_os::process::PerProcess;

/// It keeps no pool alive, and a forked child finds none of its parent's. Each pool has a key `K`,
/// so that a search keeps no other pool mapped after its last communicator has dropped it.
pub(crate) struct Registry<K, P>(PerProcess<Mutex<Pools<K, P>>>);

type Pools<K, P> = Vec<(K, Weak<P>)>;

impl<K, P> Registry<K, P> {
    pub(crate) const fn new() -> Self {
        Self(PerProcess::new())
    }

    pub(crate) fn add(&self, key: K, pool: P) -> Arc<P> {
        let (pool, mut pools) = (Arc::new(pool), lock(self.0.get()));
        pools.retain(|(_, pool)| pool.strong_count() > 0);
        pools.push((key, Arc::downgrade(&pool)));
        pool
    }

    /// The pools whose keys match, oldest first. Dropping one may wait for a device, so no lock is
    /// held meanwhile.
    pub(crate) fn matching(&self, matches: impl Fn(&K) -> bool) -> std::vec::IntoIter<Arc<P>> {
        let pools = lock(self.0.get());
        let own = pools.iter().filter(|(key, _)| matches(key));
        Vec::from_iter(own.filter_map(|(_, pool)| pool.upgrade())).into_iter()
    }
}
