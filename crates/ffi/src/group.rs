//! Runs the calls of a group that has ended, which may be on several communicators.

use std::sync::Mutex;
use std::{mem, ptr, thread};

use comm::{Communicator, Device, Group, GroupBuffers, Request, Stream};
use iccl_core::lock;

use crate::Status;
use crate::error::{CError, Outcome};
use crate::handles::Handle;
use crate::operation::Sender;

/// A group's calls on one communicator.
pub struct CommGroup {
    /// The handle, as a number that can go to another thread.
    handle: usize,
    /// The same for all ranks of a communicator.
    communicator_id: u64,
    device: Device,
    /// The stream of the first call.
    stream: Stream,
    pub(crate) uses_per_thread_stream: bool,
    pub(crate) group: Group<'static>,
    pub(crate) senders: Vec<Sender>,
}

impl CommGroup {
    pub(crate) fn new(handle: Handle, comm: &Communicator, stream: Stream) -> Self {
        Self {
            handle: handle.addr(),
            communicator_id: comm.id(),
            device: comm.device(),
            stream,
            uses_per_thread_stream: false,
            group: comm.group(),
            senders: Vec::new(),
        }
    }

    pub(crate) fn handle(&self) -> Handle {
        ptr::without_provenance_mut(self.handle)
    }

    /// Whether this must be enqueued after `earlier`. A stream runs its calls in turn, so every rank
    /// must put those of different communicators on it in the same order.
    fn follows(&self, earlier: &Self) -> bool {
        (self.device, self.stream) == (earlier.device, earlier.stream)
            && self.group.is_on_device()
            && earlier.group.is_on_device()
            && self.communicator_id != earlier.communicator_id
    }

    fn start(self) -> Started {
        (self.group.start().map_err(Into::into), self.senders)
    }
}

/// Runs `parts`, and blocks until their calls on host memory have finished.
pub fn run(parts: Vec<CommGroup>) -> Outcome {
    let run = |CommGroup { group, senders, .. }| -> Outcome {
        Sender::store_all(senders, group.run()?.senders());
        Ok(())
    };
    match <[CommGroup; 1]>::try_from(parts) {
        // A group on one communicator runs on this thread, and needs no progress thread.
        Ok([part]) => run(part),
        Err(parts) if need_threads(&parts) => {
            let run_in_turn = |parts: Vec<CommGroup>| {
                // Each is run even after a failure, since that poisons its outputs.
                Vec::from_iter(parts.into_iter().map(run)).into_iter().collect::<Outcome>()
            };
            run_on_threads(by_stream(parts).into_iter().map(|parts| move || run_in_turn(parts)))
                .into_iter()
                .collect()
        }
        Err(parts) => StartedGroup::start(parts)?.wait(),
    }
}

/// A started group: a request on each of its communicators.
pub struct StartedGroup(Mutex<Vec<Started>>);

type Started = (Outcome<Request<GroupBuffers>>, Vec<Sender>);

impl StartedGroup {
    /// Starts `parts`. Once one of them has started, its buffers are in use, so any later error is
    /// kept for [`Self::wait`] to return.
    pub fn start(parts: Vec<CommGroup>) -> Outcome<Self> {
        let mut started = Vec::with_capacity(parts.len());
        if need_threads(&parts) {
            let start = |parts: Vec<CommGroup>| {
                move || Ok(Vec::from_iter(parts.into_iter().map(CommGroup::start)))
            };
            for outcome in run_on_threads(by_stream(parts).into_iter().map(start)) {
                started.extend(outcome.unwrap_or_else(|error| vec![(Err(error), Vec::new())]));
            }
        } else {
            for part in parts {
                match part.start() {
                    (Err(error), _) if started.is_empty() => return Err(error),
                    part => started.push(part),
                }
            }
        }
        Ok(Self(Mutex::new(started)))
    }

    /// Waits for every part, even after one has failed, and returns the first failure.
    pub fn wait(&self) -> Outcome {
        let finish = |(request, senders): Started| -> Outcome {
            let (_, receipt) = request?.wait_with_receipt().map_err(comm::Error::from)?;
            Sender::store_all(senders, receipt.senders());
            Ok(())
        };
        let started = mem::take(&mut *lock(&self.0));
        let mut outcome = Ok(());
        for part in started {
            outcome = outcome.and(finish(part));
        }
        outcome
    }

    /// Whether [`Self::wait`] would return at once.
    pub fn is_done(&self) -> bool {
        lock(&self.0).iter().flat_map(|(request, _)| request).all(Request::is_done)
    }
}

/// Whether `parts` need threads. Enqueueing a call on a device may wait for another rank, which
/// could be one of the other parts.
pub(crate) fn need_threads(parts: &[CommGroup]) -> bool {
    parts.len() > 1 && parts.iter().any(|part| part.device != Device::CPU)
}

/// Sorts `parts` into lists, each of which one thread enqueues in order.
fn by_stream(parts: Vec<CommGroup>) -> Vec<Vec<CommGroup>> {
    let mut lists: Vec<Vec<CommGroup>> = Vec::new();
    for part in parts {
        match lists.iter_mut().find(|list| list.iter().all(|earlier| part.follows(earlier))) {
            Some(list) => list.push(part),
            None => lists.push(vec![part]),
        }
    }
    lists
}

/// Runs each of `jobs` on a thread of its own, since they may wait for each other.
pub(crate) fn run_on_threads<T: Send>(
    jobs: impl IntoIterator<Item: FnOnce() -> Outcome<T> + Send>,
) -> Vec<Outcome<T>> {
    thread::scope(|scope| {
        let spawn = |job| thread::Builder::new().name("iccl-group".into()).spawn_scoped(scope, job);
        let threads: Vec<_> = jobs.into_iter().map(spawn).collect();
        let outcomes = threads.into_iter().map(|thread| match thread {
            Ok(thread) => thread.join().map_err(CError::of_panic)?,
            Err(cause) => Err(CError::new(
                Status::SYSTEM_ERROR,
                format_args!("cannot start a thread: {cause}"),
            )),
        });
        outcomes.collect()
    })
}
