//! A set of endpoints, their common completion queue, and their outstanding operations.

mod closing;
mod registering;

use std::ffi::{c_int, c_void};
use std::mem;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use iccl_core::Result;
use slab::Slab;

use super::buffer::FreeList;
use super::fid::Fid;
use super::library::{check, error, require_fn};
use super::provider::Info;
use super::sys::*;
use super::work_request::has_all_atomics;
use super::{Access, Buffer, Domain, Name, Peer, Registration, WorkRequest};

/// The most outstanding operations, which is the size of the completion queue.
const MAX_OUTSTANDING: usize = 1024;

/// The most completions that one `fi_cq_read` returns.
const BATCH: usize = 16;

/// What a queue's endpoints are for.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Role {
    /// One endpoint that sends, receives and reads.
    Messages,
    /// One endpoint through which peers access this rank's memory.
    Target,
    /// This many endpoints, which access the peers' memory.
    Initiator(usize),
}

/// A completed operation, with the context that it was posted with.
pub(crate) struct Completion<N> {
    pub buffer: Buffer,
    pub op_context: N,
    /// The number of bytes received, or the error.
    pub outcome: Result<usize>,
}

/// A posted operation that has not completed.
struct Outstanding<N> {
    buffer: Buffer,
    op_context: N,
    call: &'static str,
    /// Whose memory a read copies.
    source: Option<Peer>,
}

// The fields are closed in this order, after what `drop` closes.
pub(crate) struct Queue<N> {
    endpoints: Vec<Fid<fid_ep>>,
    /// The entries may move: libfabric holds only addresses within each buffer's heap allocation.
    outstanding: Slab<Outstanding<N>>,
    free_list: FreeList,
    transmit_contexts: Vec<Arc<Fid<fid_stx>>>,
    completions: Arc<Fid<fid_cq>>,
    /// Becomes readable when the provider has work.
    descriptor: Option<c_int>,
    pub domain: Arc<Domain>,
}

impl<N> Queue<N> {
    pub(crate) fn open(domain: &Arc<Domain>, role: Role) -> Result<Self> {
        let open = |wait_obj| {
            let (size, format) = (MAX_OUTSTANDING, FI_CQ_FORMAT_MSG);
            // SAFETY: zeros leave the other choices to the provider.
            unsafe {
                let mut attributes =
                    Padded::new(fi_cq_attr { size, format, wait_obj, ..mem::zeroed() });
                domain.domain.open("fi_cq_open", domain.ops().cq_open, attributes.as_mut_ptr())
            }
        };
        // A wait object slows a provider down, and not every provider has one.
        let waitable = if role == Role::Target { open(FI_WAIT_FD).ok() } else { None };
        let descriptor = waitable.as_ref().and_then(|queue| {
            let mut descriptor: c_int = -1;
            // SAFETY: for `FI_WAIT_FD`, this command stores an int.
            unsafe { queue.control("fi_control", FI_GETWAIT, (&raw mut descriptor).cast()) }
                .ok()?;
            (descriptor >= 0).then_some(descriptor)
        });
        let mut queue = Self {
            endpoints: Vec::new(),
            outstanding: Slab::new(),
            free_list: FreeList::default(),
            transmit_contexts: Vec::new(),
            completions: waitable.map_or_else(|| open(FI_WAIT_NONE), Ok)?.into(),
            descriptor,
            domain: Arc::clone(domain),
        };
        match role {
            Role::Messages | Role::Target => queue.add_endpoint(None)?,
            Role::Initiator(count) => {
                for _ in 0..count {
                    queue.add_endpoint(domain.transmit_context()?)?;
                }
            }
        }
        Ok(queue)
    }

    fn add_endpoint(&mut self, shared: Option<Arc<Fid<fid_stx>>>) -> Result<()> {
        let domain = &self.domain;
        // SAFETY: the description is a copy of the provider's own.
        let endpoint = unsafe {
            let info = Info::copy(domain.provider.info.get())?;
            if shared.is_some() {
                (*(*info.get()).ep_attr).tx_ctx_cnt = FI_SHARED_CONTEXT;
            }
            domain.domain.open("fi_endpoint", domain.ops().endpoint, info.get())
        }?;
        if let Some(shared) = shared {
            endpoint.bind("fi_ep_bind", &shared, 0)?;
            self.transmit_contexts.push(shared);
        }
        endpoint.bind("fi_ep_bind", &domain.addresses, 0)?;
        endpoint.bind("fi_ep_bind", &self.completions, FI_SEND | FI_RECV)?;
        endpoint.enable("fi_enable")?;
        self.endpoints.push(endpoint);
        Ok(())
    }

    /// The address of the first endpoint.
    pub(crate) fn name(&self) -> Result<Name> {
        let (endpoint, mut words) = (&self.endpoints[0], [0_u64; size_of::<Name>() / 8]);
        // SAFETY: the provider writes no more than the length that it is given.
        check("fi_getname", unsafe {
            let name = require_fn("fi_getname", (*(*endpoint.get()).cm).getname)?;
            name(endpoint.fid(), words.as_mut_ptr().cast(), &mut size_of::<Name>())
        })?;
        Ok(bytemuck::cast(words))
    }

    /// Only for a provider that was picked for [`Purpose::Rma`](super::Purpose::Rma).
    pub(crate) fn has_all_atomics(&self) -> bool {
        // SAFETY: the endpoint is open, and was asked for `FI_ATOMIC`.
        unsafe { has_all_atomics(self.endpoints[0].get()) }
    }

    /// Registers `memory`, which is not empty, for remote access. Drop the result before this
    /// queue.
    ///
    /// # Safety
    ///
    /// Peers may read and write `memory` until this queue is dropped: an access that has begun does
    /// not end with its registration.
    pub(crate) unsafe fn register_remote(&self, memory: *mut [u8]) -> Result<Registration> {
        // SAFETY: this function requires that peers may access `memory` until the queue is dropped,
        // which closes the endpoint.
        unsafe {
            self.domain.register(memory, FI_REMOTE_READ | FI_REMOTE_WRITE, &self.endpoints[0])
        }
    }

    /// Registers `memory`, which is not empty, for reads through the first endpoint. Drop the result
    /// before the domain, and before this queue if [`Domain::binds_regions_to_endpoints`].
    ///
    /// # Safety
    ///
    /// Peers may read `memory` until the result is dropped, or until this queue is dropped if they
    /// have begun by then.
    pub(crate) unsafe fn register(
        &self,
        memory: *mut [u8],
        access: Access,
    ) -> Result<Registration> {
        let access = match access {
            Access::Source => FI_REMOTE_READ,
            Access::SourceAndSink => FI_REMOTE_READ | FI_READ,
        };
        // SAFETY: this function requires that peers may read `memory`, and they cannot write it.
        unsafe { self.domain.register(memory, access, &self.endpoints[0]) }
    }

    /// A buffer of `len` bytes with arbitrary contents. Drop it before this queue.
    #[inline]
    pub(crate) fn buffer(&mut self, len: usize) -> Buffer {
        self.free_list.take(len)
    }

    #[inline]
    pub(crate) fn recycle(&mut self, buffer: Buffer) {
        self.free_list.put(buffer);
    }

    /// Posts an operation that the provider was picked for, on the endpoint with this index. If
    /// there is no room for it before the next [`Self::poll`], this returns the buffer. The
    /// completion's buffer may be another one, with the same contents.
    #[inline]
    pub(crate) fn post(
        &mut self,
        endpoint: usize,
        work: WorkRequest,
        mut buffer: Buffer,
        op_context: N,
    ) -> Result<Option<Buffer>> {
        let key = self.outstanding.vacant_key();
        // Receives have room of their own, since sends may be waiting for them.
        let is_receive = matches!(work, WorkRequest::Receive);
        let max = if is_receive { MAX_OUTSTANDING } else { MAX_OUTSTANDING / 2 };
        if self.outstanding.len() >= max {
            return Ok(Some(buffer));
        }
        let Ok(descriptor) = self.local_descriptor(&mut buffer, endpoint) else {
            return self.post_in_reserve(endpoint, work, buffer, op_context);
        };
        let endpoint = self.endpoints[endpoint].get();
        let is_software = self.domain.provider.is_software;
        // SAFETY: the endpoint is enabled, and the descriptor is the buffer's. The buffer goes into
        // `outstanding`, and leaves it only with its completion or once the endpoints are closed.
        match unsafe { work.post(endpoint, &mut buffer, key, descriptor, is_software) } {
            Ok(true) => {}
            Ok(false) => return Ok(Some(buffer)),
            Err(error) => {
                // It may be the reserve.
                self.recycle(buffer);
                return Err(error);
            }
        }
        let (call, source) = (work.call(), work.source());
        self.outstanding.insert(Outstanding { buffer, op_context, call, source });
        Ok(None)
    }

    /// Drives the provider's progress, and appends the completions to `completed`. An error
    /// returned here belongs to no operation.
    #[inline]
    pub(crate) fn poll(&mut self, completed: &mut Vec<Completion<N>>) -> Result<()> {
        let queue = self.completions.get();
        let mut entries = [const { mem::MaybeUninit::<fi_cq_msg_entry>::uninit() }; BATCH];
        // SAFETY: the queue has entries of this format, and fills as many as it says. Their
        // contexts are those of operations in flight.
        unsafe {
            let read = require_fn("fi_cq_read", (*(*queue).ops).read)?;
            match read(queue, entries.as_mut_ptr().cast(), BATCH) {
                count @ 0.. => {
                    for entry in entries.iter().take(count as usize).map(|it| it.assume_init_ref())
                    {
                        if let Some(done) = self.complete(entry.op_context, |_| Ok(entry.len)) {
                            completed.push(done);
                        }
                    }
                    Ok(())
                }
                code if -code as c_int == FI_EAGAIN => Ok(()),
                code if -code as c_int == FI_EAVAIL => self.read_error(completed),
                code => Err(error("fi_cq_read", code as c_int)),
            }
        }
    }

    #[cold]
    fn read_error(&mut self, completed: &mut Vec<Completion<N>>) -> Result<()> {
        let queue = self.completions.get();
        // SAFETY: the queue is open, and an entry's context is null or that of an outstanding
        // operation. Zeros ask for no details. The second entry is room for the fields that later
        // versions have added.
        unsafe {
            let mut room: [fi_cq_err_entry; 2] = mem::zeroed();
            match require_fn("fi_cq_readerr", (*(*queue).ops).readerr)?(queue, room.as_mut_ptr(), 0)
            {
                1.. => {}
                code if -code as c_int == FI_EAGAIN => return Ok(()),
                code => return check("fi_cq_readerr", code as c_int),
            }
            let fi_cq_err_entry { op_context, err, .. } = room[0];
            let failed = self.complete(op_context, |call| Err(error(call, err)));
            completed.push(failed.ok_or_else(|| error("libfabric's own work", err))?);
        }
        Ok(())
    }

    /// Removes the operation of `context` from those outstanding.
    ///
    /// # Safety
    ///
    /// `context` is null, or that of an operation in flight.
    #[inline]
    unsafe fn complete(
        &mut self,
        context: *mut c_void,
        outcome: impl FnOnce(&str) -> Result<usize>,
    ) -> Option<Completion<N>> {
        if context.is_null() {
            return None;
        }
        // SAFETY: `context` is that of an outstanding operation, whose buffer the slab keeps alive.
        let key = unsafe { Buffer::key_of(context) };
        // `ofi_rxm` reports some errors with a context of its own, which is longer than ours.
        if self.outstanding.get_mut(key)?.buffer.context() != context {
            return None;
        }
        let Outstanding { buffer, op_context, call, .. } = self.outstanding.remove(key);
        Some(Completion { buffer, op_context, outcome: outcome(call) })
    }

    /// A descriptor that becomes readable when there is a reason to poll.
    pub(crate) fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        // SAFETY: it is open for as long as the completion queue.
        self.descriptor.map(|descriptor| unsafe { BorrowedFd::borrow_raw(descriptor) })
    }

    /// Whether the provider has no work that it would not signal (`fi_trywait`). Call this before
    /// every sleep.
    pub(crate) fn may_sleep(&self) -> bool {
        let fabric = self.domain.fabric.get();
        // SAFETY: the queue belongs to this fabric, and has a wait object.
        self.descriptor.is_none()
            || unsafe {
                let ask = (*(*fabric).ops).trywait;
                ask.is_none_or(|ask| ask(fabric, &mut self.completions.fid(), 1) != -FI_EAGAIN)
            }
    }
}
