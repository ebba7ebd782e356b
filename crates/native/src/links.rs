//! Which link leads to which rank.

use iccl_core::Result;
use iccl_core::link::Link;

use crate::shm::ShmLink;

pub(crate) struct Links {
    shm: ShmLink,
}

impl Links {
    pub(crate) fn new(shm: ShmLink) -> Self {
        Self { shm }
    }

    #[inline]
    pub(crate) fn to(&mut self, _peer: usize) -> &mut dyn Link {
        &mut self.shm
    }

    #[inline]
    pub(crate) fn from(&self, _peer: usize) -> &dyn Link {
        &self.shm
    }

    #[inline]
    pub(crate) fn flush(&mut self) -> Result<bool> {
        self.shm.flush()
    }
}
