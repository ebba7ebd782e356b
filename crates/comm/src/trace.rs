//! Implements `INFINICCL_TRACE`, which writes every rank's calls to one file in the trace event
//! format that Perfetto reads.
//!
//! The format allows the closing bracket to be missing. Each event is therefore appended as it
//! happens, and the file is valid however the job ends.

use std::collections::HashMap;
use std::fs::{File, OpenOptions};
use std::io::{Seek, Write};
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{SystemTime, UNIX_EPOCH};

use iccl_backend::{Backend, DeviceBackend, Service};
use iccl_core::{Context, Envelope, Envelopes, Op, RequestId, Result, Signature, Watcher, lock};
use iccl_native::inspect::printable;
use iccl_os::process::write_without_signals;

/// One rank's handle on the trace file. Communicators that are split or shrunk from another share
/// its handle, and appear under its rank.
pub(crate) struct Trace {
    file: File,
    rank: usize,
    limit: u64,
    is_cut: AtomicBool,
}

/// A backend whose calls are written to a [`Trace`].
pub(crate) struct Traced {
    inner: Box<dyn Backend>,
    trace: Arc<Trace>,
    track: u64,
    collectives: AtomicU64,
    /// The name and the trace id of each batch in flight, by its request id.
    open: Mutex<HashMap<usize, (String, u64)>>,
}

/// The next id for a track or a batch in this process.
static NEXT_ID: AtomicU64 = AtomicU64::new(1);

impl Trace {
    /// Opens the file for the rank of `service`. Nothing is added once it has `limit` bytes.
    pub(crate) fn open(path: &Path, limit: usize, service: &Service) -> Result<Arc<Self>> {
        let action = format!("write INFINICCL_TRACE to {}", path.display());
        let file = OpenOptions::new().append(true).create(true).open(path).context(&action)?;
        let is_locked = file.lock().is_ok();
        let (len, limit) = (file.metadata().context(&action)?.len(), limit as u64);
        if len == 0 && (is_locked || service.rank() == 0) {
            write_without_signals(|| (&file).write_all(b"[\n")).context(action)?;
        }
        _ = file.unlock();
        if len >= limit && service.rank() == 0 {
            warn_of_limit(limit);
        }
        let rank = rank_in_largest(service);
        let trace = Self { file, rank, limit, is_cut: AtomicBool::new(len >= limit) };
        trace.name(0, "process_name", &format!("rank {rank} on {}", service.hostname()));
        Ok(Arc::new(trace))
    }

    fn name(&self, track: u64, what: &str, name: &str) {
        let name = printable(name).replace('\\', r"\\").replace('"', r#"\""#);
        self.write(track, &format!(r#""ph":"M","name":"{what}","args":{{"name":"{name}"}}"#));
    }

    /// Adds an event. Each rank that finds the file at its limit then marks the end of its trace.
    fn write(&self, track: u64, fields: &str) {
        if self.is_cut.load(Relaxed) {
            return;
        }
        let len = self.append(track, fields);
        // A pipe has no position, and needs no limit.
        let end = (&self.file).stream_position().unwrap_or(0);
        if end >= self.limit && !self.is_cut.swap(true, Relaxed) {
            self.append(0, r#""ph":"i","s":"p","name":"trace cut at INFINICCL_TRACE_LIMIT""#);
            if end.saturating_sub(len) < self.limit {
                warn_of_limit(self.limit);
            }
        }
    }

    /// Returns the length of the event.
    fn append(&self, track: u64, fields: &str) -> u64 {
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        // Perfetto reserves process 0 for the kernel.
        let (process, micros, nanos) = (self.rank + 1, now.as_micros(), now.subsec_nanos() % 1000);
        let line =
            format!("{{{fields},\"pid\":{process},\"tid\":{track},\"ts\":{micros}.{nanos:03}}},\n");
        // A full disk is no reason to fail a call.
        _ = write_without_signals(|| (&self.file).write(line.as_bytes()));
        line.len() as u64
    }
}

fn warn_of_limit(limit: u64) {
    tracing::warn!("the trace has reached INFINICCL_TRACE_LIMIT ({limit} bytes), and is cut there");
}

/// This process's rank in the largest communicator that it has joined. PyTorch joins each group
/// anew, and the ranks 0 of all groups must not appear as one process.
fn rank_in_largest(service: &Service) -> usize {
    /// That communicator's size in the high half, and the rank in the low half.
    static LARGEST: AtomicU64 = AtomicU64::new(0);
    let own = (service.topology().size() as u64) << 32 | service.rank() as u64;
    let replace = |largest: u64| (own >> 32 >= largest >> 32).then_some(own);
    LARGEST.fetch_update(Relaxed, Relaxed, replace).err().unwrap_or(own) as u32 as usize
}

impl Traced {
    pub(crate) fn wrap(inner: Box<dyn Backend>, trace: Arc<Trace>) -> Box<dyn Backend> {
        let (track, service) = (NEXT_ID.fetch_add(1, Relaxed), inner.service());
        let (id, rank, size) = (service.id(), service.rank(), service.topology().size());
        trace.name(track, "thread_name", &format!("communicator {id}, rank {rank} of {size}"));
        Box::new(Self {
            inner,
            trace,
            track,
            collectives: AtomicU64::new(0),
            open: Mutex::default(),
        })
    }

    /// Writes the begin event of `ops`, and returns the name and the id to pass to [`Self::end`].
    fn begin(&self, ops: &[Op]) -> (String, u64) {
        let collectives = ops.iter().filter(|op| op.kind.is_collective()).count() as u64;
        let seq = self.collectives.fetch_add(collectives, Relaxed);
        let (name, call) = match ops {
            [op] if collectives == 1 => {
                (format!("{} #{seq}", op.kind), Signature::of(op).to_string())
            }
            [op] => {
                let peer = op.peer.map_or("any rank".into(), |peer| format!("rank {peer}"));
                let call = if op.accepts.is_strict() {
                    format!("{} x {}, tag {}", op.count, op.dtype, op.tag)
                } else {
                    op.describe()
                };
                (op.name().into(), format!("{call}, {peer}"))
            }
            _ => ("group".into(), format!("{} calls from #{seq}", ops.len())),
        };
        let batch = (name, NEXT_ID.fetch_add(1, Relaxed));
        let id = self.service().id();
        self.write('b', &batch, &format!(r#""call":"{call}","communicator":"{id}""#));
        batch
    }

    fn end<T>(&self, batch: &(String, u64), outcome: Result<T>) -> Result<T> {
        let failure =
            outcome.as_ref().err().map(|error| format!(r#""error":"{:?}""#, error.kind()));
        self.write('e', batch, &failure.unwrap_or_default());
        outcome
    }

    /// Writes an asynchronous event, since calls may overlap without nesting.
    fn write(&self, phase: char, (name, id): &(String, u64), arguments: &str) {
        let event =
            format!(r#""ph":"{phase}","cat":"comm","name":"{name}","id2":{{"local":"{id}"}}"#);
        self.trace.write(self.track, &format!(r#"{event},"args":{{{arguments}}}"#));
    }

    fn open(&self) -> MutexGuard<'_, HashMap<usize, (String, u64)>> {
        lock(&self.open)
    }
}

impl Backend for Traced {
    fn name(&self) -> &'static str {
        self.inner.name()
    }

    fn service(&self) -> &Service {
        self.inner.service()
    }

    unsafe fn start(&self, ops: &[Op]) -> Result<RequestId> {
        let batch = self.begin(ops);
        // SAFETY: `ops` is passed on unchanged, and our caller keeps its buffers valid until the
        // request, whose id is the inner backend's, has ended.
        match unsafe { self.inner.start(ops) } {
            Ok(request_id) => {
                self.open().insert(request_id.0, batch);
                Ok(request_id)
            }
            rejected => self.end(&batch, rejected),
        }
    }

    fn test(&self, request_id: &RequestId) -> bool {
        self.inner.test(request_id)
    }

    fn watch(&self, request_id: &RequestId, watcher: &Arc<Watcher>) -> bool {
        self.inner.watch(request_id, watcher)
    }

    fn cancel(&self, request_id: &RequestId) -> bool {
        self.inner.cancel(request_id)
    }

    fn wait(&self, request_id: RequestId) -> Result<Envelopes> {
        let batch = self.open().remove(&request_id.0).unwrap_or_default();
        self.end(&batch, self.inner.wait(request_id))
    }

    fn detach(&self, request_id: RequestId, buffers: Box<dyn Send>) {
        let batch = self.open().remove(&request_id.0).unwrap_or_default();
        self.inner.detach(request_id, buffers);
        self.write('e', &batch, r#""abandoned":true"#);
    }

    unsafe fn run(&self, ops: &[Op]) -> Result<Envelopes> {
        let batch = self.begin(ops);
        // SAFETY: `ops` is passed on unchanged, and our caller keeps its buffers valid during this
        // call.
        self.end(&batch, unsafe { self.inner.run(ops) })
    }

    // This is not traced, since a loop around it would fill the file.
    fn try_probe(&self, peer: Option<usize>, tag: Option<u32>) -> Result<Option<Envelope>> {
        self.inner.try_probe(peer, tag)
    }

    fn split(&self, members: &[usize]) -> Result<Option<Box<dyn Backend>>> {
        Ok(self.inner.split(members)?.map(|part| Self::wrap(part, Arc::clone(&self.trace))))
    }

    fn child(&self, service: Service) -> Result<Box<dyn Backend>> {
        Ok(Self::wrap(self.inner.child(service)?, Arc::clone(&self.trace)))
    }

    fn devices(&self) -> Option<&dyn DeviceBackend> {
        self.inner.devices()
    }
}
