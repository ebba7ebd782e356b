//! Bytes that go ahead of a long message, and that its receiver skips.
//!
//! The kernel copies a write to the start of a page of its own, with `rep movsb`. On Zen 3 that takes
//! over twice as long if the source and the destination are 1 to 31 bytes apart within their pages.
//! `malloc` puts long buffers 16 bytes into a page, so a header alone would lead to just that.

use iccl_core::link::Header;

/// Whole headers, of a length that no message has.
static SPACER: [u8; 3 * size_of::<Header>()] = [0xff; _];

/// What goes ahead of a message with `len` bytes of payload.
#[inline]
pub(super) fn before(len: usize) -> &'static [u8] {
    if len >= 16 << 10 { &SPACER } else { &[] }
}

#[inline]
pub(super) fn is_part(header: &Header) -> bool {
    header.len == u32::MAX
}

#[cfg(test)]
mod tests {
    use std::os::fd::OwnedFd;
    use std::os::unix::net::UnixStream;
    use std::sync::Arc;

    use bytemuck::Zeroable;
    use iccl_bootstrap::Socket;
    use iccl_core::link::Pool;

    use super::*;
    use crate::tcp::{Backlog, Intake};

    #[test]
    fn a_spacer_that_is_cut_anywhere_is_skipped() {
        let [near, far] = <[_; 2]>::from(UnixStream::pair().unwrap()).map(|end| {
            end.set_nonblocking(true).unwrap();
            Socket::from(OwnedFd::from(end))
        });
        let (mut pool, mut intake, mut backlog) =
            (<Pool>::default(), Intake::new(), Backlog::default());
        for cut in 1..=SPACER.len() {
            assert_eq!(near.try_write(&SPACER[..cut]).unwrap(), cut);
            assert_eq!(intake.peek(&far), None);
            let (header, mut chunk) =
                (Header { seq: cut as u64, len: 3, ..Header::zeroed() }, pool.take(3));
            chunk.write(&header, &[0xff, 1, 2]);
            backlog.spacer = &SPACER[cut..];
            backlog.push(Arc::new(chunk), 0);
            assert!(backlog.flush(&near, drop) && backlog.is_empty() && backlog.spacer.is_empty());
            let mut payload = [0; 3];
            assert_eq!(intake.peek(&far), Some(header));
            assert!(intake.receive(&far, &mut payload, &mut pool) && payload == [0xff, 1, 2]);
        }
    }
}
