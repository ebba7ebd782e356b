//! What moves device memory between ranks without the host.

mod ipc;
mod library;
mod queue;
mod transfer;

use iccl_core::Result;

pub(crate) use self::ipc::Ipc;
pub(crate) use self::library::{Comms, Library};
pub(crate) use self::queue::Queue;

pub(crate) enum Fabric {
    Library(Library),
    Ipc(Ipc),
}

impl Fabric {
    #[inline]
    pub(crate) fn library(&self) -> Option<&Library> {
        if let Self::Library(library) = self { Some(library) } else { None }
    }

    #[inline]
    pub(crate) fn has_kernel(&self) -> bool {
        self.library().is_none_or(Library::has_kernel)
    }

    /// What the vendor's library has met in the background.
    pub(crate) fn status(&self) -> Result<()> {
        self.library().map_or(Ok(()), |library| library.comms.status())
    }

    /// Ends the waits that the host can end with a store. A library's need [`Comms::abort`].
    pub(crate) fn release(&self) {
        if let Self::Ipc(ipc) = self {
            ipc.release();
        }
    }
}
