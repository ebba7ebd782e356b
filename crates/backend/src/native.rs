//! The default backend, which runs our own algorithms.

use std::sync::Arc;

use iccl_core::{Envelopes, Op, RequestId, Result, Watcher};

use crate::{Backend, Service};

/// Runs every operation on the native engine, which is also what carries the service's own traffic.
pub struct NativeBackend(pub Service);

impl Backend for NativeBackend {
    fn name(&self) -> &'static str {
        "native"
    }

    fn service(&self) -> &Service {
        &self.0
    }

    unsafe fn start(&self, ops: &[Op]) -> Result<RequestId> {
        // SAFETY: the caller has validated `ops`, and keeps their buffers valid until the request,
        // whose id is the service's, has ended.
        unsafe { self.0.start(ops) }
    }

    fn test(&self, request_id: &RequestId) -> bool {
        self.0.test(request_id)
    }

    fn watch(&self, request_id: &RequestId, watcher: &Arc<Watcher>) -> bool {
        self.0.watch(request_id, watcher)
    }

    fn cancel(&self, request_id: &RequestId) -> bool {
        self.0.cancel(request_id)
    }

    fn wait(&self, request_id: RequestId) -> Result<Envelopes> {
        self.0.wait(request_id)
    }

    fn detach(&self, request_id: RequestId, buffers: Box<dyn Send>) {
        self.0.detach(request_id, buffers);
    }

    unsafe fn run(&self, ops: &[Op]) -> Result<Envelopes> {
        // SAFETY: the caller has validated `ops`, and keeps their buffers valid during this call.
        unsafe { self.0.run(ops) }
    }

    fn split(&self, members: &[usize]) -> Result<Option<Box<dyn Backend>>> {
        Ok(self.0.split(members)?.map(|service| Box::new(Self(service)) as Box<dyn Backend>))
    }

    fn child(&self, service: Service) -> Result<Box<dyn Backend>> {
        Ok(Box::new(Self(service)))
    }
}
