//! Lets in the callers that hold the key, without letting strangers delay them.

use std::collections::VecDeque;
use std::io;
use std::time::Instant;

use bytemuck::Zeroable;
use rustix::event::{PollFd, PollFlags};

use crate::Key;
use crate::greeting::{Claim, Greeting};
use crate::socket::Socket;

/// Callers that have not finished their greeting. Beyond this many the oldest is dropped; a rank
/// greets at once, and calls again if it is dropped.
const MOST_VISITORS: usize = 128;

/// Listeners, and the connections that have not yet proved anything.
pub(crate) struct Lobby {
    listeners: Vec<Socket>,
    key: Key,
    me: Claim,
    visitors: VecDeque<Visitor>,
}

struct Visitor {
    socket: Socket,
    greeting: Greeting,
    received: usize,
}

impl Lobby {
    pub(crate) fn new(listeners: Vec<Socket>, key: Key, me: Claim) -> Self {
        Self { listeners, key, me, visitors: VecDeque::new() }
    }

    pub(crate) fn me(&self) -> Claim {
        self.me
    }

    /// What to wait on before calling [`Self::admit`] again.
    pub(crate) fn poll_fds(&self) -> impl Iterator<Item = PollFd<'_>> {
        let visitors = self.visitors.iter().map(|visitor| &visitor.socket);
        self.listeners.iter().chain(visitors).map(|socket| PollFd::new(socket, PollFlags::IN))
    }

    /// A caller that has proved itself and been answered, if one is ready. This never blocks.
    pub(crate) fn admit(&mut self) -> io::Result<Option<(Socket, Claim)>> {
        for _ in 0..self.visitors.len() {
            let admitted = self.visitors.pop_front().and_then(|visitor| self.hear(visitor));
            if admitted.is_some() {
                return Ok(admitted);
            }
        }
        // Bounded, so that a flood of strangers cannot keep the caller here.
        for _ in 0..MOST_VISITORS {
            let Some(socket) = self.accept()? else { break };
            if socket.is_other_user() {
                continue;
            }
            let admitted = self.hear(Visitor { socket, greeting: Greeting::zeroed(), received: 0 });
            if admitted.is_some() {
                return Ok(admitted);
            }
        }
        Ok(None)
    }

    fn accept(&mut self) -> io::Result<Option<Socket>> {
        for listener in &self.listeners {
            match listener.accept() {
                Ok(None) => {}
                // Out of descriptors: a silent visitor gives up its own.
                Err(_) if self.visitors.pop_front().is_some() => return Ok(None),
                accepted => return accepted,
            }
        }
        Ok(None)
    }

    /// Reads what `visitor` has sent, then admits it, drops it or lets it wait.
    fn hear(&mut self, mut visitor: Visitor) -> Option<(Socket, Claim)> {
        let bytes = bytemuck::bytes_of_mut(&mut visitor.greeting);
        visitor.received += visitor.socket.try_read(&mut bytes[visitor.received..]).ok()?;
        if visitor.received < bytes.len() {
            if Greeting::may_start_with(&bytes[..visitor.received]) {
                self.visitors.push_back(visitor);
                if self.visitors.len() > MOST_VISITORS {
                    self.visitors.pop_front();
                }
            }
            return None;
        }
        let Some(answer) = visitor.greeting.answer(&self.key, self.me) else {
            tracing::debug!("dropped a caller that does not belong to this job");
            return None;
        };
        // A fresh connection always has room for the answer.
        visitor.socket.write_all(bytemuck::bytes_of(&answer), Instant::now()).ok()?;
        Some((visitor.socket, visitor.greeting.claim))
    }
}
