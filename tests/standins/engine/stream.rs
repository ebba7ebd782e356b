//! Streams and events, and how they order work.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex};
use std::thread;

use crate::capture::{Action, CapturePosition};
use crate::device;
use crate::error::*;
use crate::options::{options, spec};
use crate::queue::{Mark, Queue, Work};
use crate::state::{State, state};
use crate::vendor::{RuntimeApi, Vendor};

pub(crate) const NON_BLOCKING: usize = 1;
const WAIT_EXTERNAL: usize = 1;
/// The handles up to this one name default streams.
const LAST_DEFAULT: usize = 2;

/// How a stream takes part in the implicit synchronisation of its device.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Role {
    Legacy,
    Blocking,
    NonBlocking,
}

pub(crate) struct Stream {
    pub device: usize,
    pub role: Role,
    pub queue: Arc<Queue>,
    /// The stream's position in a capture, while it is being captured.
    pub position: Option<CapturePosition>,
}

/// The position that an event has recorded.
#[derive(Clone)]
pub(crate) enum Point {
    Live(Mark),
    Captured(CapturePosition),
}

pub(crate) struct Event {
    pub device: usize,
    pub flags: u64,
    pub point: Option<Point>,
}

impl Stream {
    fn new(device: usize, role: Role) -> Self {
        static SHARED: Mutex<BTreeMap<usize, VecDeque<Arc<Queue>>>> = Mutex::new(BTreeMap::new());
        let queue = options().hardware_queues.map_or_else(
            || Arc::new(Queue::new()),
            |count| {
                let mut shared = SHARED.lock().unwrap();
                let all = || (0..count).map(|_| Arc::new(Queue::new())).collect();
                let queues = shared.entry(device).or_insert_with(all);
                queues.rotate_left(1);
                queues[0].clone()
            },
        );
        Self { device, role, queue, position: None }
    }
}

impl State {
    pub(crate) fn create_stream(&mut self, flags: usize) -> Outcome<usize> {
        require(flags <= NON_BLOCKING, VALUE, "unknown flags")?;
        let role = if flags == NON_BLOCKING { Role::NonBlocking } else { Role::Blocking };
        Ok(self.streams.add(Stream::new(device::current()?, role)))
    }

    pub(crate) fn destroy_stream(&mut self, handle: usize) -> Outcome {
        let stream = self.streams.remove(handle)?;
        self.orphans.retain(|(_, end)| !end.is_complete());
        self.orphans.push((stream.device, stream.queue.end()));
        Ok(())
    }

    /// The key of the stream that `handle` names, which must be one of `device`'s.
    pub(crate) fn stream_on(&mut self, device: usize, handle: usize) -> Outcome<usize> {
        if handle > LAST_DEFAULT {
            let is_there = self.streams.get(handle)?.device == device;
            return require(is_there, HANDLE, "the stream is another device's").map(|()| handle);
        }
        require(handle == 0 || spec().api != RuntimeApi::Acl, HANDLE, "the stream is made up")?;
        let owner = (handle == spec().per_thread).then(|| thread::current().id());
        let role = if owner.is_some() { Role::Blocking } else { Role::Legacy };
        let entry = self.default_streams.entry((device, owner));
        Ok(*entry.or_insert_with(|| self.streams.add(Stream::new(device, role))))
    }

    pub(crate) fn current_stream(&mut self, handle: usize) -> Outcome<usize> {
        self.stream_on(device::current()?, handle)
    }

    /// Returns the stream's key, for the calls that accept a stream of any device.
    pub(crate) fn any_stream(&mut self, handle: usize) -> Outcome<usize> {
        if handle > LAST_DEFAULT { Ok(handle) } else { self.current_stream(handle) }
    }

    /// The streams that `key` implicitly waits for.
    pub(crate) fn partners(&self, key: usize) -> impl Iterator<Item = &Stream> {
        let own = &self.streams.0[&key];
        self.streams.0.values().filter(move |other| {
            let roles = (own.role, other.role);
            other.device == own.device
                && matches!(roles, (Role::Legacy, Role::Blocking) | (Role::Blocking, Role::Legacy))
        })
    }

    /// The queue of a stream that is not being captured, once it has been ordered after its partners.
    pub(crate) fn live_queue(&mut self, key: usize) -> Outcome<&Queue> {
        if let Some(position) = self.streams.get(key)?.position.clone() {
            return self.invalidate(
                &position,
                ApiError(CAPTURE_UNSUPPORTED, "the stream is being captured"),
            );
        }
        let captured = self.partners(key).find_map(|it| it.position.clone());
        if let Some(position) = captured {
            return self.invalidate(
                &position,
                ApiError(CAPTURE_IMPLICIT, "a blocking stream is captured"),
            );
        }
        let queue = &self.streams.0[&key].queue;
        for partner in self.partners(key) {
            queue.enqueue_wait(partner.queue.end());
        }
        Ok(queue)
    }

    pub(crate) fn submit(&mut self, key: usize, work: Work) -> Outcome {
        require_health()?;
        match self.streams.get(key)?.position.take() {
            Some(position) => self.capture(key, position, Action::Run(work)),
            None => self.live_queue(key).map(|queue| queue.push(work)),
        }
    }

    pub(crate) fn end_of(&mut self, key: usize) -> Outcome<Point> {
        match self.streams.get(key)?.position.clone() {
            Some(position) => {
                self.require_valid_capture(&position).map(|()| Point::Captured(position))
            }
            None => Ok(Point::Live(self.live_queue(key)?.end())),
        }
    }

    pub(crate) fn enqueue_wait(&mut self, key: usize, point: Point) -> Outcome {
        match (point, self.streams.get(key)?.position.clone()) {
            (Point::Captured(position), _) => self.join_capture(key, position),
            (Point::Live(mark), None) => self.live_queue(key).map(|queue| queue.enqueue_wait(mark)),
            (Point::Live(_), Some(position)) => self.invalidate(
                &position,
                ApiError(CAPTURE_ISOLATION, "the event is outside the capture"),
            ),
        }
    }

    /// The ends of one device's streams, or of all.
    fn ends(&self, device: Option<usize>) -> Vec<Mark> {
        let ends = self.streams.0.values().map(|stream| (stream.device, stream.queue.end()));
        let ends = ends.chain(self.orphans.iter().cloned());
        ends.filter(|it| device.is_none_or(|device| device == it.0)).map(|it| it.1).collect()
    }

    /// Waits for every stream with the lock held. If one of them waits for something that needs
    /// another call of the runtime, this is the deadlock that real drivers have.
    pub(crate) fn drain(&self) {
        self.ends(None).iter().for_each(Mark::wait);
    }

    pub(crate) fn create_event(&mut self, flags: u64) -> Outcome<usize> {
        require(flags & !spec().event_flags == 0, VALUE, "unknown flags")?;
        Ok(self.events.add(Event { device: device::current()?, flags, point: None }))
    }

    pub(crate) fn record(&mut self, event: usize, stream: usize, flags: usize) -> Outcome {
        require(flags == 0, VALUE, "unknown flags")?;
        let key = self.current_stream(stream)?;
        let is_there = self.events.get(event)?.device == device::current()?;
        require(is_there, HANDLE, "the event is another device's")?;
        self.events.get(event)?.point = Some(self.end_of(key)?);
        Ok(())
    }

    pub(crate) fn wait_event(&mut self, stream: usize, event: usize, flags: usize) -> Outcome {
        let key = self.current_stream(stream)?;
        if flags == WAIT_EXTERNAL && options().vendor == Vendor::Nvidia {
            return self.add_wait_node(key, event);
        }
        require(flags == 0, VALUE, "unknown flags")?;
        self.events.get(event)?.point.clone().map_or(Ok(()), |point| self.enqueue_wait(key, point))
    }
}

/// An object that the host can synchronize with or query.
pub(crate) enum Target {
    Device,
    Stream(usize),
    Event(usize),
}

impl Target {
    pub(crate) fn synchronize(self) -> Outcome {
        self.marks()?.iter().for_each(Mark::wait);
        require_health()
    }

    pub(crate) fn query(self) -> Outcome {
        require(self.marks()?.iter().all(Mark::is_complete), NOT_READY, "")?;
        require_health()
    }

    pub(crate) fn marks(self) -> Outcome<Vec<Mark>> {
        let mut state = state();
        state.require_no_capture()?;
        match self {
            Self::Device => {
                let device = device::current()?;
                let mut streams = state.streams.0.values().filter(|it| it.device == device);
                match streams.find_map(|it| it.position.clone()) {
                    Some(position) => state
                        .invalidate(&position, ApiError(CAPTURE_UNSUPPORTED, "it is capturing")),
                    None => Ok(state.ends(Some(device))),
                }
            }
            Self::Stream(handle) => {
                let key = state.any_stream(handle)?;
                Ok(vec![state.live_queue(key)?.end()])
            }
            Self::Event(handle) => match state.events.get(handle)?.point.clone() {
                None => Ok(Vec::new()),
                Some(Point::Live(mark)) => Ok(vec![mark]),
                Some(Point::Captured(position)) => state.invalidate(
                    &position,
                    ApiError(CAPTURED_EVENT, "it was recorded in a capture"),
                ),
            },
        }
    }
}
