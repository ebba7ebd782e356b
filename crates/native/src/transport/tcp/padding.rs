//! Padding that precedes a large message, and that its receiver skips.
//!
//! The kernel copies a write to the start of a page of its own, with `rep movsb`. On Zen 3 that
//! takes over twice as long if the source and the destination are 1 to 31 bytes apart within their
//! pages. `malloc` puts large buffers 16 bytes into a page, so a header alone would cause exactly
//! that.

use iccl_core::transport::Header;

/// The length of the padding, in headers.
pub(super) const HEADERS: usize = 3;

/// The padding reads as whole headers, with a length that no message has.
static PADDING: [u8; HEADERS * size_of::<Header>()] = [0xff; _];

/// The padding for a message with `len` bytes of payload.
#[inline]
pub(super) fn before(len: usize) -> &'static [u8] {
    if len >= 16 << 10 { &PADDING } else { &[] }
}

/// One header's worth of padding.
pub(super) fn header() -> Header {
    bytemuck::pod_read_unaligned(&PADDING[..size_of::<Header>()])
}

#[inline]
pub(super) fn is_padding(header: &Header) -> bool {
    header.len == u32::MAX
}

#[cfg(test)]
mod tests {
    use std::os::fd::OwnedFd;
    use std::os::unix::net::UnixStream;
    use std::sync::Arc;

    use bytemuck::Zeroable;
    use iccl_os::Socket;

    use super::*;
    use crate::memory::pool::Pool;
    use crate::transport::tcp::recv_state::RecvState;
    use crate::transport::tcp::send_queue::SendQueue;
    use crate::transport::tcp::{DataSocket, PendingSend, pending_send};

    #[test]
    fn a_message_that_is_cut_anywhere_arrives_without_its_padding() {
        let [near, far] = <[_; 2]>::from(UnixStream::pair().unwrap()).map(|end| {
            end.set_nonblocking(true).unwrap();
            DataSocket::new(0, Socket::from(OwnedFd::from(end)))
        });
        let mut pool = Pool::default();
        let mut recv_state = RecvState::new();
        let mut send_queue = SendQueue::default();
        let payload = Vec::from_iter((0..16 << 10).map(|at: usize| !at as u8));
        assert_eq!(before(payload.len()), PADDING);
        for (cut, is_zcopy) in (0..2 * PADDING.len()).flat_map(|cut| [(cut, false), (cut, true)]) {
            let header = Header { seq: cut as u64, len: payload.len() as u32, ..Header::zeroed() };
            let start = &pending_send::parts(&header, &payload).concat()[..cut];
            assert_eq!(near.try_write(start).unwrap(), cut);
            assert_eq!(recv_state.peek(&far).is_some(), cut >= PADDING.len() + size_of::<Header>());
            let pending_send = if is_zcopy {
                // SAFETY: `payload` outlives the loop.
                unsafe { PendingSend::zcopy(&header, &payload) }
            } else {
                PendingSend::copied(&header, &payload, &mut pool)
            };
            send_queue.push(Arc::new(pending_send), None, cut);
            assert!(send_queue.flush(&near, drop) && send_queue.is_empty());
            let mut arrived = vec![0; payload.len()];
            assert_eq!(recv_state.peek(&far), Some(header));
            assert!(recv_state.fill(&far, &mut arrived) && arrived == payload);
            recv_state.finish();
        }
    }
}
