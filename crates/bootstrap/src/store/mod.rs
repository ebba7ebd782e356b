//! The launchers' key-value stores. Each only carries an [`Invitation`] from rank 0 to the others.

mod pmi;
mod pmix;
mod torch;

use std::io;
use std::time::Instant;

use iccl_core::{Context, Fault, Result};

use crate::Invitation;
use crate::mpi::Library;

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Store {
    /// PMI-1, which Hydra and `srun --mpi=pmi2` speak.
    Pmi { descriptor: i32 },
    /// That of Open MPI's `mpirun` and `srun --mpi=pmix`.
    Pmix,
    /// That of `torchrun`'s agent.
    Torch { host: String, port: u16, prefix: String },
}

impl Store {
    /// The MPI to meet through instead, if the store's own library is not there.
    pub(crate) fn substitute(&self) -> Result<Option<Library>> {
        if *self == Self::Pmix { pmix::substitute() } else { Ok(None) }
    }

    /// Returns the invitation that rank 0 passes to its call with the same `number`.
    pub(crate) fn share(
        &self,
        mine: Option<Invitation>,
        rank: usize,
        number: u64,
        deadline: Instant,
    ) -> Result<Invitation> {
        let (started, key) = (Instant::now(), format!("infiniccl-{number}"));
        let value = mine.map(|invitation| invitation.to_bytes().to_vec());
        let (name, shared) = match self {
            Self::Pmi { descriptor } => ("PMI", pmi::share(*descriptor, &key, value, deadline)),
            Self::Pmix => ("PMIx", pmix::share(key, value, deadline)),
            Self::Torch { host, port, prefix } => {
                ("torchrun's store", torch::share((host, *port), prefix, rank, value, deadline))
            }
        };
        if shared.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::TimedOut) {
            let culprit = matches!(self, Self::Torch { .. }).then_some(0);
            return Err(Fault::Timeout {
                rank,
                waited: started.elapsed(),
                awaited: if culprit.is_some() { "rank 0" } else { "the other ranks" }.into(),
                call: format!("start-up through {name}"),
                advice: "check that every rank makes this communicator".into(),
                culprit,
            }
            .into());
        }
        Invitation::from_bytes(&shared.context(format_args!("find rank 0 through {name}"))?)
    }
}
