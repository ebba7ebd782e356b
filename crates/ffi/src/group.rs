//! Runs the calls of a group that has ended, which may be on several communicators.

use std::sync::{Arc, Mutex};
use std::{mem, ptr, thread};

use comm::{Communicator, Device, Group, GroupBuffers, Request, Stream, Waitable};
use iccl_core::{Watcher, lock};

use crate::Status;
use crate::error::{CError, Outcome};
use crate::handles::Handle;
use crate::operation::EnvelopeOut;

/// A group's calls on one communicator.
pub struct CommGroup {
    /// The handle, as a number that can go to another thread.
    handle: usize,
    /// The same for all ranks of a communicator.
    communicator_id: u64,
    device: Device,
    /// The number of the thread that enqueues it, which [`assign_threads`] sets.
    thread: usize,
    pub(crate) group: Group<'static>,
    pub(crate) envelopes: Vec<EnvelopeOut>,
}

impl CommGroup {
    pub(crate) fn new(handle: Handle, comm: &Communicator) -> Self {
        Self {
            handle: handle.addr(),
            communicator_id: comm.id(),
            device: comm.device(),
            thread: 0,
            group: comm.group(),
            envelopes: Vec::new(),
        }
    }

    pub(crate) fn handle(&self) -> Handle {
        ptr::without_provenance_mut(self.handle)
    }

    fn uses_per_thread_stream(&self) -> bool {
        let is_per_thread = |vendor| self.group.streams().iter().any(|it| it.is_per_thread(vendor));
        self.device.vendor().is_some_and(is_per_thread)
    }

    /// Whether one thread can enqueue `other` and then this, without waiting for itself.
    fn can_follow(&self, other: &Self) -> bool {
        self.device == other.device
            && self.communicator_id != other.communicator_id
            && self.group.is_on_device()
            && other.group.is_on_device()
    }

    fn start(self) -> Started {
        (self.group.start().map_err(Into::into), self.envelopes)
    }
}

/// Runs `parts`, and blocks until their calls on host memory have finished.
pub fn run(parts: Vec<CommGroup>) -> Outcome {
    let run = |CommGroup { group, envelopes, .. }| -> Outcome {
        EnvelopeOut::store_all(envelopes, group.run()?.envelopes());
        Ok(())
    };
    let run_in_turn = |parts: Vec<CommGroup>| {
        // Each is run even after a failure, since that poisons its outputs.
        let mut outcome = Ok(());
        for part in parts {
            outcome = outcome.and(run(part));
        }
        outcome
    };
    if need_threads(&parts) {
        let jobs = by_thread(parts).into_iter().map(|parts| move || run_in_turn(parts));
        run_on_threads(jobs).into_iter().collect()
    } else if parts.len() > 1 && parts[0].device == Device::CPU {
        StartedGroup::start(parts)?.wait()
    } else {
        // This needs no progress thread.
        run_in_turn(parts)
    }
}

/// A started group: a request on each of its communicators.
pub struct StartedGroup(Mutex<Vec<Started>>);

type Started = (Outcome<Request<GroupBuffers>>, Vec<EnvelopeOut>);

impl StartedGroup {
    /// Starts `parts`. Once one of them has started, its buffers are in use, so any later error is
    /// kept for [`Self::wait`] to return.
    pub fn start(parts: Vec<CommGroup>) -> Outcome<Self> {
        let mut started = Vec::with_capacity(parts.len());
        if need_threads(&parts) {
            let start = |parts: Vec<CommGroup>| {
                move || Ok(Vec::from_iter(parts.into_iter().map(CommGroup::start)))
            };
            for outcome in run_on_threads(by_thread(parts).into_iter().map(start)) {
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
        let finish = |(request, envelopes): Started| -> Outcome {
            let (_, receipt) = request?.wait_with_receipt().map_err(comm::Error::from)?;
            EnvelopeOut::store_all(envelopes, receipt.envelopes());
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

    /// Cancels the group and returns `true`, if it is only unmatched receives on one communicator.
    /// On several, one could be matched after another has been cancelled.
    pub fn cancel(&self) -> bool {
        let mut started = lock(&self.0);
        let [(Ok(request), outputs)] = &mut started[..] else { return false };
        let is_cancelled = request.try_cancel();
        if is_cancelled {
            outputs.clear();
        }
        is_cancelled
    }
}

impl Waitable for StartedGroup {
    fn has_ended(&self, watcher: Option<&Arc<Watcher>>) -> bool {
        let started = lock(&self.0);
        let requests = started.iter().flat_map(|(request, _)| request);
        // Every part is polled, since it may make no progress otherwise.
        requests.filter(|request| !request.has_ended(watcher)).count() == 0
    }
}

/// Decides which thread enqueues each of `parts`. Enqueueing a call on a device may wait for another
/// rank, which could be one of the other parts.
pub(crate) fn assign_threads(parts: &mut [CommGroup]) -> Outcome {
    if parts.len() < 2 || parts.iter().all(|part| part.device == Device::CPU) {
        return Ok(());
    }
    let (streams, mut count) = (Vec::from_iter(parts.iter().map(|it| it.group.streams())), 0);
    for next in 0..parts.len() {
        let earlier = |thread| {
            parts[..next].iter().zip(&streams).filter(move |(other, _)| other.thread == thread)
        };
        let fits = |&thread: &usize| {
            earlier(thread).all(|(other, _)| parts[next].can_follow(other))
                && earlier(thread).any(|(_, theirs)| are_ordered(&streams[next], theirs))
        };
        let thread = (0..count).find(fits).unwrap_or(count);
        (parts[next].thread, count) = (thread, count.max(thread + 1));
    }
    if count > 1 && parts.iter().any(CommGroup::uses_per_thread_stream) {
        let rule = "a group on several devices cannot use the per-thread default stream";
        return Err(CError::usage(rule));
    }
    Ok(())
}

/// Whether calls on these streams run in the order in which they are enqueued, which must then be the
/// same on every rank. The default stream, whose handles are 0 and 1, is ordered with the others.
fn are_ordered(ours: &[Stream], theirs: &[Stream]) -> bool {
    ours.iter().chain(theirs).any(|stream| stream.as_raw().addr() <= 1)
        || ours.iter().any(|stream| theirs.contains(stream))
}

fn need_threads(parts: &[CommGroup]) -> bool {
    parts.iter().any(|part| part.thread > 0)
}

/// Sorts `parts` into lists, each of which one thread enqueues in order.
fn by_thread(parts: Vec<CommGroup>) -> Vec<Vec<CommGroup>> {
    let mut lists: Vec<Vec<CommGroup>> = Vec::new();
    for part in parts {
        lists.resize_with(lists.len().max(part.thread + 1), Vec::new);
        lists[part.thread].push(part);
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
