//! The backend that runs collectives with another library's.

use std::sync::Arc;
use std::time::Duration;

use iccl_backend::{Backend, BackendProvider, Service};
use iccl_core::{CollOffload, Envelopes, Op, OpProgress, RequestId, Result, Watcher};
use iccl_os::Backoff;
use iccl_reduce::Kernels;

use crate::CollLibrary;
use crate::composer::Composer;

/// The size of the staging buffers. A chunk stays in the cache between our copy and the library's.
const CHUNK_BYTES: usize = 512 << 10;

/// A [`Backend`] made of a [`CollLibrary`].
///
/// The library moves the data of collectives. The service queues and polls them, compares the
/// ranks' calls before the library sees them, and watches for timeouts and lost ranks. It also runs
/// barriers, scans and point-to-point operations.
pub struct LibraryBackend {
    name: &'static str,
    service: Service,
    provider: Arc<dyn BackendProvider>,
}

impl LibraryBackend {
    /// Creates the backend for the ranks of `service`, which are the ranks of `library` too.
    /// `provider` creates the backends of the communicators that come from this one.
    pub fn new(
        name: &'static str,
        service: Service,
        library: impl CollLibrary<Request: Send> + Send + 'static,
        provider: Arc<dyn BackendProvider>,
    ) -> Result<Self> {
        let kernels = Kernels::detect(service.settings().simd);
        let topology = service.topology().clone();
        let composer = Composer::new(library, service.rank(), topology, kernels, CHUNK_BYTES);
        service.set_offload(Box::new(Offload { composer, backoff: Backoff::default() }))?;
        Ok(Self { name, service, provider })
    }
}

impl Backend for LibraryBackend {
    fn name(&self) -> &'static str {
        self.name
    }

    fn service(&self) -> &Service {
        &self.service
    }

    unsafe fn start(&self, ops: &[Op]) -> Result<RequestId> {
        // SAFETY: the caller has validated `ops`, and keeps their buffers valid until the request,
        // whose id is the service's, has ended.
        unsafe { self.service.start_offloaded(ops) }
    }

    fn test(&self, request_id: &RequestId) -> bool {
        self.service.test(request_id)
    }

    fn watch(&self, request_id: &RequestId, watcher: &Arc<Watcher>) -> bool {
        self.service.watch(request_id, watcher)
    }

    fn cancel(&self, request_id: &RequestId) -> bool {
        self.service.cancel(request_id)
    }

    fn wait(&self, request_id: RequestId) -> Result<Envelopes> {
        self.service.wait(request_id)
    }

    fn detach(&self, request_id: RequestId, buffers: Box<dyn Send>) {
        self.service.detach(request_id, buffers);
    }

    unsafe fn run(&self, ops: &[Op]) -> Result<Envelopes> {
        // SAFETY: the caller has validated `ops`, and keeps their buffers valid during this call.
        unsafe { self.service.run_offloaded(ops) }
    }

    fn split(&self, members: &[usize]) -> Result<Option<Box<dyn Backend>>> {
        self.service.split(members)?.map(|service| self.child(service)).transpose()
    }

    fn child(&self, service: Service) -> Result<Box<dyn Backend>> {
        Arc::clone(&self.provider).connect(service)
    }
}

/// A library has no way to wake the rank, so it is polled at growing intervals.
struct Offload<L: CollLibrary> {
    composer: Composer<L>,
    backoff: Backoff,
}

impl<L: CollLibrary<Request: Send> + Send> CollOffload for Offload<L> {
    unsafe fn advance(&mut self, op: &Op) -> Result<OpProgress> {
        // SAFETY: `CollOffload::advance` requires a valid `op` with exclusive buffers, as the
        // composer does. The engine has compared the ranks' calls in a barrier before it passes one
        // on.
        let progress = unsafe { self.composer.advance(op) }?;
        if progress != OpProgress::Blocked {
            self.backoff.reset();
        }
        Ok(progress)
    }

    fn before_sleep(&mut self) -> Duration {
        self.backoff.next()
    }
}
