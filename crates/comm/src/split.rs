//! Splitting a communicator, by colors or by hosts.

use iccl_core::{ErrorDetail, Result};

use crate::{Communicator, op};

/// The color of a rank that joins no part. The program's colors lie above it, and those of the
/// hosts below it.
const NO_COLOR: i64 = -1;

impl Communicator {
    /// Creates a new communicator of the ranks that pass the same `color`. A rank that passes
    /// `None` joins none of them, and gets `None`.
    ///
    /// This is a collective. The new ranks are ordered by `key`, and then by their rank in this
    /// communicator. The new communicator inherits the settings and devices, but its lifetime and
    /// its failures are independent of this one's.
    #[doc(alias("ncclCommSplit", "MPI_Comm_split", "MPI_Comm_dup", "new_group"))]
    pub fn split(&self, color: Option<u32>, key: i64) -> Result<Option<Self>> {
        self.split_by(color.map_or(NO_COLOR, i64::from), key)
    }

    /// Does a [`split`](Self::split) into the ranks of each host, which are those that can share
    /// memory. A rank that wants no communicator calls `split` with `None` instead.
    ///
    /// ```
    /// let world = comm::Communicator::world()?;
    /// let host = world.split_by_host(0)?;
    /// // The first ranks of all hosts.
    /// let leaders = world.split((host.rank() == 0).then_some(0), 0)?;
    /// # assert!(leaders.is_some());
    /// # Ok::<(), comm::Error>(())
    /// ```
    #[doc(alias(
        "MPI_Comm_split_type",
        "MPI_COMM_TYPE_SHARED",
        "split_shared",
        "SHMEM_TEAM_SHARED"
    ))]
    pub fn split_by_host(&self, key: i64) -> Result<Self> {
        let color = NO_COLOR - 1 - self.topology().node_of(self.rank()) as i64;
        let part = self.split_by(color, key)?;
        part.ok_or_else(|| ErrorDetail::Internal("a rank is not on its own host".into()).into())
    }

    fn split_by(&self, color: i64, key: i64) -> Result<Option<Self>> {
        let mut colors_and_keys = vec![[0; 2]; self.size()];
        self.run(op::all_gather([color, key], colors_and_keys.as_flattened_mut()).internal())?;
        let mut members: Vec<_> = (0..self.size())
            .filter(|&rank| color != NO_COLOR && colors_and_keys[rank][0] == color)
            .collect();
        members.sort_by_key(|&rank| colors_and_keys[rank][1]);

        Ok(self.backend.split(&members)?.map(|backend| self.with_backend(backend)))
    }
}
