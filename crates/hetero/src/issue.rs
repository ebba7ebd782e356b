//! Hands the calls of a batch to the host, the workers and a stream.
//!
//! A stream runs one thing at a time, so a batch goes on it in an order that lets its calls meet
//! their peers': staged sends leave, the library's messages run as one group, then the collectives
//! in their order, and last the staged messages end.

use std::sync::{Arc, Mutex, MutexGuard, Weak};

use iccl_ccl::Call;
use iccl_core::{Backend, Fault, Memory, Op, OpKind, Result, Signature, Stream, lock};
use iccl_device::{Current, Event};

use crate::fabric::{Fabric, Library, Queue};
use crate::flight::Flight;
use crate::patience::until;
use crate::rank::Rank;
use crate::route::{Route, uses_device};
use crate::staging::collective::Collective;
use crate::staging::messages::Messages;
use crate::watch::Note;
use crate::worker::Worker;

// Dropped in this order: buffers go only once nothing can touch them.
pub(crate) struct Issuer {
    pub collectives: Worker,
    pub messages: Worker,
    pub rank: Arc<Rank>,
    /// Batches that nobody waits for, with their buffers.
    pub abandoned: Mutex<Vec<(Flight, Box<dyn Send>)>>,
    order: Mutex<Order>,
    /// The tags of staged messages that have no place in the host's order yet.
    unplaced: Mutex<Vec<Weak<[u32]>>>,
}

/// Whoever holds this gives collectives and device calls their order.
#[derive(Default)]
pub(crate) struct Order {
    /// The collectives that the fabric has been given, as every rank of the island counts them.
    calls: u64,
    /// The end of this rank's latest batch in a graph that is being captured.
    captured: Option<(u64, Event)>,
    /// The workers' latest jobs for device memory.
    pub device_jobs: [u64; 2],
}

/// A batch's calls, by where they go.
#[derive(Default)]
struct Sorted<'a> {
    on_host: Vec<Op>,
    staged_messages: Vec<Op>,
    library_messages: Vec<Call>,
    collectives: Vec<(&'a Op, Route)>,
}

impl Issuer {
    pub(crate) fn new(rank: Arc<Rank>) -> Self {
        let (collectives, messages) = (Worker::new("iccl-staging"), Worker::new("iccl-messages"));
        let (abandoned, order, unplaced) = Default::default();
        Self { rank, collectives, messages, abandoned, order, unplaced }
    }

    pub(crate) fn order(&self) -> MutexGuard<'_, Order> {
        lock(&self.order)
    }

    /// With `is_awaited`, the flight covers the calls on device memory too.
    ///
    /// # Safety
    ///
    /// As for [`Backend::start`]. Device memory stays valid until its stream has passed the call.
    pub(crate) unsafe fn issue(&self, ops: &[Op], is_awaited: bool) -> Result<Flight> {
        let rank = &*self.rank;
        rank.host.check()?;
        let Some(first) = ops.iter().find(|op| uses_device(op)) else {
            self.wait_for_places(ops)?;
            // Messages pass a thread that a device's call has blocked.
            let mut order = ops.iter().any(|op| op.kind.is_collective()).then(|| self.order());
            // SAFETY: the caller's promise.
            return unsafe { self.post(self.sort(ops)?, order.as_deref_mut(), is_awaited) }
                .map(|it| it.0);
        };
        let (gear, stream) = (rank.gear()?, first.stream);
        let current = &gear.device.enter()?;
        let capture = current.capture(stream)?;
        let mut order = self.order();
        let mut sorted = self.sort(ops)?;
        if capture.is_some() {
            refuse_capture(&sorted, rank)?;
        }
        self.wait_for_places(&sorted.on_host)?;
        let library_messages = std::mem::take(&mut sorted.library_messages);
        // SAFETY: the caller's promise.
        let (mut flight, steps) = unsafe { self.post(sorted, Some(&mut order), is_awaited) }?;

        order.calls += steps.iter().filter(|step| step.is_counted()).count() as u64;
        rank.host.show_device_calls(order.calls);
        let note = Note {
            call: Signature::shown(first),
            peer: first.peer.filter(|_| !first.kind.is_collective()),
            calls: order.calls,
        };
        let earlier = gear.ledger.open(note, stream, is_awaited);
        let queue = Queue { current, stream, is_captured: capture.is_some() };
        let others = other_streams(ops, stream);
        let queued = (|| {
            let captured =
                order.captured.as_ref().filter(|it| Some(it.0) == capture).map(|it| &it.1);
            let earlier = if queue.is_captured { captured } else { earlier.as_deref() };
            earlier.map_or(Ok(()), |event| event.hold_back(current, stream))?;
            others.iter().try_for_each(|&other| current.order(other, stream))?;
            // SAFETY: the caller's promise, and this thread holds the order.
            unsafe { enqueue(rank, queue, (flight.messages.as_deref(), &library_messages), &steps) }
        })();
        // After a failure too, since their buffers must outlast whatever has been queued.
        let rejoin = |&other| current.order(stream, other).or_else(|_| current.synchronize());
        let queued = queued.and(others.iter().try_for_each(rejoin));
        let marked = match capture {
            Some(graph) => {
                gear.ledger.strike();
                order.mark_captured(current, graph, stream)
            }
            None => gear
                .ledger
                .close(current, stream)
                .map(|it| flight.on_device = is_awaited.then_some(it)),
        };
        queued.and(marked).map_err(|error| self.give_up(&mut flight, error))?;
        Ok(flight)
    }

    fn sort<'a>(&self, ops: &'a [Op]) -> Result<Sorted<'a>> {
        let (rank, mut sorted) = (&*self.rank, Sorted::default());
        let on_host = |op: &Op| Op { memory: Memory::Host, ..op.clone() };
        let mut messages = Vec::new();
        for op in ops {
            if !op.kind.is_collective() {
                match library_message(op, ops, rank)? {
                    Some(call) => sorted.library_messages.push(call),
                    None => messages.push(op),
                }
                continue;
            }
            let route = Route::of(op, rank);
            let is_next = || {
                sorted.collectives.is_empty()
                    && self.collectives.has_finished(self.collectives.latest())
            };
            match route == Route::Plain && !uses_device(op) && is_next() {
                true => sorted.on_host.push(on_host(op)),
                false => sorted.collectives.push((op, route)),
            }
        }
        match messages.iter().any(|op| uses_device(op)) {
            true => sorted.staged_messages.extend(messages.into_iter().cloned()),
            false => sorted.on_host.extend(messages.into_iter().map(on_host)),
        }
        Ok(sorted)
    }

    /// Waits until no staged message could be overtaken by one of `ops`.
    fn wait_for_places(&self, ops: &[Op]) -> Result<()> {
        let is_ahead = |tags: Arc<[u32]>| {
            ops.iter().any(|op| !op.kind.is_collective() && tags.contains(&op.tag))
        };
        let is_clear = || !lock(&self.unplaced).iter().filter_map(Weak::upgrade).any(is_ahead);
        if ops.is_empty() || is_clear() {
            Ok(())
        } else {
            until(|| self.rank.host.check().map(|()| is_clear()))
        }
    }

    /// Starts all that the host does, and returns what is left for the stream. That comes after,
    /// since a stream that is full blocks its caller until a worker frees it.
    ///
    /// # Safety
    ///
    /// As for [`Self::issue`].
    unsafe fn post<'a>(
        &self,
        sorted: Sorted<'a>,
        mut order: Option<&mut Order>,
        is_awaited: bool,
    ) -> Result<(Flight, Vec<Step<'a>>)> {
        let Sorted { on_host, staged_messages, collectives, .. } = sorted;
        // SAFETY: the caller's promise.
        let host =
            (!on_host.is_empty()).then(|| unsafe { self.rank.host.start(&on_host) }).transpose()?;
        let (mut flight, mut steps) = (Flight { host, ..Flight::default() }, Vec::new());
        let mut note_device_job =
            |worker: usize, job| order.iter_mut().for_each(|it| it.device_jobs[worker] = job);
        let posted = (|| {
            for (op, route) in collectives {
                let needs_worker = route != Route::Fabric
                    || op.has_pairwise_counts()
                    || Collective::is_gated(&self.rank);
                let staged =
                    needs_worker.then(|| Collective::new(op, route, &self.rank)).transpose()?;
                if let Some(collective) = staged.clone() {
                    let rank = Arc::clone(&self.rank);
                    // SAFETY: the caller's promise, for the flight waits for a job on host memory.
                    let job = self
                        .collectives
                        .post(move || rank.attempt(|| unsafe { collective.serve(&rank) }))?;
                    if is_awaited || op.memory == Memory::Host {
                        flight.collective_job = job;
                    }
                    if op.memory == Memory::Device {
                        note_device_job(0, job);
                    }
                }
                // A rank with nothing to move must still end the library's group where its peers do.
                steps.extend((uses_device(op) || route == Route::Fabric).then_some(Step {
                    op,
                    route,
                    staged,
                }));
            }
            if !staged_messages.is_empty() {
                let blocks =
                    staged_messages.iter().any(|op| op.memory == Memory::Host || op.peer.is_none());
                let messages = Arc::new(Messages::new(staged_messages, &self.rank)?);
                let (rank, tags) = (Arc::clone(&self.rank), messages.tags());
                let mut unplaced = lock(&self.unplaced);
                unplaced.retain(|tags| tags.strong_count() > 0);
                unplaced.push(Arc::downgrade(&tags));
                flight.messages = Some(Arc::clone(&messages));
                // SAFETY: as above.
                let job = self
                    .messages
                    .post(move || rank.attempt(|| unsafe { messages.serve(&rank, tags) }))?;
                flight.message_job = if is_awaited || blocks { job } else { 0 };
                note_device_job(1, job);
            }
            Ok(())
        })();
        posted.map_err(|error| self.give_up(&mut flight, error))?;
        Ok((flight, steps))
    }

    /// Fails the communicator over a batch that is half issued, and frees its host memory.
    #[cold]
    fn give_up(&self, flight: &mut Flight, error: iccl_core::Error) -> iccl_core::Error {
        let failure = self.rank.fail(error);
        _ = flight.host.take().map(|ticket| self.rank.host.wait(ticket));
        self.collectives.wait(flight.collective_job);
        self.messages.wait(flight.message_job);
        failure
    }
}

impl Order {
    fn mark_captured(&mut self, current: &Current, graph: u64, stream: Stream) -> Result<()> {
        let event = self.captured.take().map_or_else(|| Event::new(current), |it| Ok(it.1))?;
        self.captured.insert((graph, event)).1.record(current, stream)
    }
}

/// A collective that the stream has a part in.
struct Step<'a> {
    op: &'a Op,
    route: Route,
    staged: Option<Collective>,
}

impl Step<'_> {
    /// A call with pairwise counts leaves some ranks' devices out.
    fn is_counted(&self) -> bool {
        self.route == Route::Fabric && !self.op.has_pairwise_counts()
    }
}

/// The library's form of a message that it takes: one within the island, with the tag 0.
fn library_message(op: &Op, batch: &[Op], rank: &Rank) -> Result<Option<Call>> {
    let is_eligible = |op: &Op| !op.kind.is_collective() && op.tag == 0 && uses_device(op);
    let Some(library) = rank.fabric().and_then(Fabric::library).filter(|_| is_eligible(op)) else {
        return Ok(None);
    };
    let Some(peer) = op.peer else {
        let problem =
            "is 0, which on these devices goes to a library that cannot receive from any rank";
        return Err(Fault::argument("tag", problem));
    };
    // A library gives a rank its own message only within one group.
    let own = |kind| {
        batch.iter().filter(|it| it.kind == kind && it.peer == op.peer && is_eligible(it)).count()
    };
    let is_possible = peer != rank.number() || own(OpKind::Send) == own(OpKind::Recv);
    Ok(library
        .members
        .binary_search(&peer)
        .ok()
        .filter(|_| is_possible)
        .map(|it| Library::call(op, it)))
}

fn refuse_capture(sorted: &Sorted<'_>, rank: &Rank) -> Result<()> {
    let collectives = sorted.collectives.iter().filter(|it| it.1 != Route::Fabric).map(|it| it.0);
    let Some(op) = collectives.chain(&sorted.staged_messages).find(|op| uses_device(op)) else {
        return Ok(());
    };
    let (call, path) = (Signature::shown(op), &rank.layout.account);
    Err(Fault::Usage(format!(
        "{call} cannot be captured in a graph: it is staged through the host, which a replay would \
         leave out (the path is {path})"
    ))
    .into())
}

fn other_streams(ops: &[Op], main: Stream) -> Vec<Stream> {
    let mut others = Vec::new();
    for op in ops.iter().filter(|op| op.stream != main && uses_device(op)) {
        if !others.contains(&op.stream) {
            others.push(op.stream);
        }
    }
    others
}

/// # Safety
///
/// The buffers are on the device until the stream has passed them, and the caller holds the order.
unsafe fn enqueue(
    rank: &Rank,
    queue: Queue<'_>,
    (staged_messages, library_messages): (Option<&Messages>, &[Call]),
    steps: &[Step<'_>],
) -> Result<()> {
    let library = rank.fabric().and_then(Fabric::library);
    // Neighbours that the library has as they are go to it as one group.
    let mut group = Vec::new();
    // SAFETY: the caller's promise.
    unsafe {
        let flush = |group: &mut Vec<Call>| {
            library.map_or(Ok(()), |it| it.submit(&std::mem::take(group), queue))
        };
        staged_messages.map_or(Ok(()), |it| it.enqueue_start(rank, queue))?;
        if let Some(library) = library.filter(|_| !library_messages.is_empty()) {
            library.comms.messages.submit(library_messages, queue.stream)?;
        }
        for &Step { op, route, ref staged } in steps {
            if let Some(gate) =
                staged.as_ref().filter(|it| route == Route::Fabric && it.turns.count > 0)
            {
                rank.gear()?.collectives.await_served((queue, &rank.host), gate.turns, 0)?;
            }
            let ours = op.reduce.filter(|&reduce| !rank.layout.reductions.has(op.dtype, reduce));
            if let (Route::Fabric, Some(_), None, Some(call)) =
                (route, library, ours, Library::call_for(op))
            {
                group.push(call);
                continue;
            }
            flush(&mut group)?;
            match (rank.fabric().filter(|_| route == Route::Fabric), ours) {
                _ if !uses_device(op) => Ok(()),
                (None, _) => staged.as_ref().map_or(Ok(()), |it| it.enqueue(rank, queue)),
                (Some(Fabric::Ipc(ipc)), _) => ipc.enqueue(op, queue),
                (Some(Fabric::Library(it)), Some(reduce)) => it.fold(op, reduce, queue),
                (Some(Fabric::Library(it)), None) if op.reduce.is_some() => {
                    it.reduce_blocks(op, queue)
                }
                (Some(Fabric::Library(it)), None) => it.move_blocks(op, rank.number(), queue),
            }?;
        }
        flush(&mut group)?;
        staged_messages.map_or(Ok(()), |it| it.enqueue_end(rank, queue))
    }
}
