//! A message that the engine matches, but whose data its two ends may move by other means.

use std::sync::Mutex;
use std::thread::Thread;

use bytemuck::{Pod, Zeroable};

use crate::lock;

/// One end of such a message, shared by the engine and the thread that owns the data.
///
/// If both ends have an offer, the engine keeps them in flight and passes their latest [`Note`]s
/// between them. They finish when the receiver notes [`Note::TAKEN`]. An end without an offer counts
/// as having noted [`Note::WITHDRAWN`]. A sender that hears that note must withdraw too, and once it
/// has, the engine moves the data between their buffers as usual.
#[derive(Debug)]
pub struct Offer {
    state: Mutex<OfferState>,
    /// Unparked whenever a note arrives.
    owner: Thread,
}

/// What the two ends have told each other.
#[derive(Clone, Copy, Debug, Default)]
pub struct OfferState {
    /// This end's latest note.
    pub mine: Note,
    /// The other end's rank and latest note, once the message has been matched.
    pub theirs: Option<(usize, Note)>,
}

/// How far one end has come. A note may be skipped if a later one replaces it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Note {
    /// It starts at 0, and only rises.
    pub step: u64,
    /// It means nothing to the engine.
    pub detail: u64,
}

impl Note {
    /// The receiver has got the data by other means.
    pub const TAKEN: Self = Self { step: u64::MAX - 1, detail: 0 };
    /// The data is to go through the engine, which reads a sender's buffer only after this note.
    pub const WITHDRAWN: Self = Self { step: u64::MAX, detail: 0 };
}

impl Offer {
    /// An offer that has not been matched.
    pub fn new(owner: Thread) -> Self {
        Self { state: Mutex::default(), owner }
    }

    /// The latest notes.
    pub fn state(&self) -> OfferState {
        *lock(&self.state)
    }

    /// Sets this end's note, which the engine sends when it is next polled.
    pub fn tell(&self, note: Note) {
        lock(&self.state).mine = note;
    }

    /// Records the note of the other end, which is on `peer`.
    pub fn hear(&self, peer: usize, note: Note) {
        lock(&self.state).theirs = Some((peer, note));
        self.wake_owner();
    }

    /// Unparks the thread that owns the data.
    pub fn wake_owner(&self) {
        self.owner.unpark();
    }
}
