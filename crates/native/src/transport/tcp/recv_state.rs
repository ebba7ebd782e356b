//! The receiving side of one connection.

use iccl_core::transport::Header;

use super::stripes::Stripes;
use super::{DataSocket, padding};

/// The size of a buffered read, with which a small message costs one system call. A larger payload
/// is read straight into its destination.
pub(super) const READ_AHEAD: usize = 4 << 10;

const HEADER: usize = size_of::<Header>();

pub(super) struct RecvState {
    ahead: Box<[u8; READ_AHEAD]>,
    /// The part of `ahead` that is unread.
    start: usize,
    end: usize,
    /// The message whose header has been read. `filled` is how much of its payload, or of
    /// this connection's stripe, has been.
    header: Option<Header>,
    filled: usize,
    pub stripes: Option<Stripes>,
    /// Whether a read has found nothing since this was last cleared.
    pub would_block: bool,
    pub has_ended: bool,
    pub bytes_received: u64,
}

impl RecvState {
    pub(super) fn new() -> Self {
        Self {
            ahead: Box::new([0; READ_AHEAD]),
            start: 0,
            end: 0,
            header: None,
            filled: 0,
            stripes: None,
            would_block: false,
            has_ended: false,
            bytes_received: 0,
        }
    }

    #[inline]
    pub(super) fn peek(&mut self, data_socket: &DataSocket) -> Option<Header> {
        while let Some(header) = self.read_header(data_socket) {
            if let Some(stripes) = Stripes::in_place_of(&header) {
                self.stripes = Some(stripes);
            } else if !padding::is_padding(&header) {
                break;
            }
            self.header = None;
        }
        self.header
    }

    #[inline]
    fn read_header(&mut self, data_socket: &DataSocket) -> Option<Header> {
        if self.header.is_none() && self.end - self.start < HEADER && !self.has_ended {
            self.ahead.copy_within(self.start..self.end, 0);
            (self.start, self.end) = (0, self.end - self.start);
            let read = data_socket.try_read(&mut self.ahead[self.end..]);
            self.end += self.record_read(read);
        }
        if self.header.is_none() {
            let header = self.ahead[self.start..self.end].get(..HEADER);
            self.header = header.map(bytemuck::pod_read_unaligned);
            self.start += header.map_or(0, <[u8]>::len);
            self.would_block |= header.is_none();
        }
        self.header
    }

    /// Goes on to the next message, and returns the stripes of this one.
    #[inline]
    pub(super) fn finish(&mut self) -> Option<Stripes> {
        (self.header, self.filled) = (None, 0);
        self.stripes.take()
    }

    /// Goes on filling `payload`, and returns whether it is full.
    #[inline]
    pub(super) fn fill(&mut self, data_socket: &DataSocket, payload: &mut [u8]) -> bool {
        let len = (self.end - self.start).min(payload.len() - self.filled);
        payload[self.filled..][..len].copy_from_slice(&self.ahead[self.start..][..len]);
        self.start += len;
        self.filled += len;
        if self.filled < payload.len() && !self.has_ended {
            self.filled += self.record_read(data_socket.try_read(&mut payload[self.filled..]));
            self.would_block |= self.filled < payload.len();
        }
        self.filled == payload.len()
    }

    /// No error is returned here. The control thread finds out whether it is the network's fault,
    /// and the watchdog why the peer exited.
    #[inline]
    fn record_read(&mut self, read: std::io::Result<usize>) -> usize {
        self.has_ended |= read.is_err();
        let len = read.unwrap_or(0);
        self.bytes_received += len as u64;
        len
    }
}
