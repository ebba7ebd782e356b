//! Moves many buffers over sockets at once.

use std::collections::HashSet;
use std::io::{self, ErrorKind, Read};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;

use super::call::Call;
use super::codes::USAGE;
use crate::slots::Kind;
use crate::sys;

/// What both ends must agree on. It goes before every buffer.
type Header = [u8; 16];

/// A buffer up to this long leaves with its header, which saves the peer one wake-up.
const SHORT: usize = 1 << 12;

pub(super) enum Body<'a> {
    Out(&'a [u8]),
    In(&'a mut [u8]),
}

pub(super) struct Transfer<'a> {
    call: &'a Call,
    socket: &'a UnixStream,
    body: Body<'a>,
    header: Header,
    /// The bytes of the header and the body that have moved.
    moved: usize,
}

fn header(call: &Call) -> Header {
    let mut header = [0; 16];
    header[..8].copy_from_slice(&call.len.to_ne_bytes());
    if !call.is_message() {
        header[8..12].copy_from_slice(&(call.peer as u32).to_ne_bytes());
        header[12..15].copy_from_slice(&[call.kind as u8, call.dtype as u8, call.op as u8]);
    }
    header
}

impl Call {
    pub(super) fn is_message(&self) -> bool {
        matches!(self.kind, Kind::Send | Kind::Recv)
    }

    pub(super) fn transfer<'a>(&'a self, peer: usize, body: Body<'a>) -> Transfer<'a> {
        let is_far_end = peer == self.comm.rank && matches!(body, Body::In(_));
        let socket = &self.comm.peers[peer].sockets[usize::from(self.is_message() && !is_far_end)];
        Transfer { call: self, socket, body, header: header(self), moved: 0 }
    }
}

impl Transfer<'_> {
    fn way(&self) -> (&UnixStream, bool) {
        (self.socket, matches!(self.body, Body::Out(_)))
    }

    fn is_done(&self) -> bool {
        let len = match &self.body {
            Body::Out(bytes) => bytes.len(),
            Body::In(bytes) => bytes.len(),
        };
        self.moved == size_of::<Header>() + len
    }

    fn step(&mut self) -> io::Result<usize> {
        match (&mut self.body, self.moved.checked_sub(size_of::<Header>())) {
            (Body::Out(bytes), None) => {
                let first = [&self.header[self.moved..], &bytes[..bytes.len().min(SHORT)]];
                sys::write(self.socket, &first.concat())
            }
            (Body::Out(bytes), Some(at)) => sys::write(self.socket, &bytes[at..]),
            (Body::In(_), None) => self.socket.read(&mut self.header[self.moved..]),
            (Body::In(bytes), Some(at)) => self.socket.read(&mut bytes[at..]),
        }
    }

    /// Moves what it can without waiting. `None` if it can never finish.
    fn advance(&mut self) -> Option<()> {
        while !self.is_done() {
            match self.step() {
                Ok(0) => return None,
                Ok(count) => self.moved += count,
                Err(error) => {
                    let may_resume = [ErrorKind::WouldBlock, ErrorKind::Interrupted];
                    return may_resume.contains(&error.kind()).then_some(());
                }
            }
            if self.moved == size_of::<Header>() && self.header != header(self.call) {
                self.call.comm.fail(USAGE, "the ranks' calls differ in kind, count, type or root");
                return None;
            }
        }
        Some(())
    }
}

/// Completes all of `transfers`, those of one socket and direction in turn. `None` if a peer has
/// gone or disagrees, or after an abort.
pub(super) fn exchange(mut transfers: Vec<Transfer>) -> Option<()> {
    loop {
        let mut stuck = HashSet::new();
        for transfer in &mut transfers {
            let way = (transfer.socket.as_raw_fd(), transfer.way().1);
            if !stuck.contains(&way) {
                transfer.advance()?;
                stuck.extend((!transfer.is_done()).then_some(way));
            }
        }
        transfers.retain(|transfer| !transfer.is_done());
        if transfers.is_empty() {
            return Some(());
        }
        let is_first = |it: &(&UnixStream, bool)| stuck.remove(&(it.0.as_raw_fd(), it.1));
        sys::await_any(transfers.iter().map(Transfer::way).filter(is_first));
    }
}
