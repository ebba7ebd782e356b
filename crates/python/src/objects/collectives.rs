//! The collectives on objects. Each is counted as one collective, in its last step.
//!
//! A message that has one receiver is sent directly. One for all ranks goes through the library's
//! broadcast or all-gather, once the ranks have learnt its length.

use std::iter::zip;
use std::mem;

use comm::{Blocks, Call, DataType, Group, Memory, RawBuffer, Result, op};
use iccl_core::{ErrorDetail, Layout, OpKind};

use super::{ObjectCall, add_send};
use crate::view::View;

/// An all-gather broadcasts a longer message, so that it need not be copied out of the others.
const MAX_GATHERED_BYTES: usize = 1 << 20;

/// A message's length in bytes, and its number of segments.
type Header = [usize; 2];

fn header_of(message: &[View]) -> Header {
    [message.iter().map(|segment| segment.len).sum(), message.len()]
}

fn lengths_of(message: &[View]) -> Vec<usize> {
    message.iter().map(|segment| segment.len).collect()
}

/// The callers of the `unsafe` methods keep the memory of the messages alive until they return.
impl ObjectCall {
    pub(super) unsafe fn run_collective(
        &self,
        kind: OpKind,
        root: usize,
        sent: &[Vec<View>],
    ) -> Result<Vec<Vec<u8>>> {
        let own = sent.first().map_or(&[][..], Vec::as_slice);
        // SAFETY: the caller keeps the messages alive.
        unsafe {
            match kind {
                OpKind::Broadcast => self.broadcast(own, root),
                OpKind::AllGather => self.all_gather(own),
                _ => self.exchange(kind, root, sent),
            }
        }
    }

    /// Runs a gather, a scatter or an all-to-all as messages that no receive of the program's can
    /// match. The same collective on one byte runs beside them, by which the ranks compare calls.
    unsafe fn exchange(
        &self,
        kind: OpKind,
        root: usize,
        sent: &[Vec<View>],
    ) -> Result<Vec<Vec<u8>>> {
        let all = Vec::from_iter(0..self.shared.comm.size());
        let all_at_root = if self.shared.comm.rank() == root { &all[..] } else { &[] };
        let (receivers, senders) = match kind {
            OpKind::Gather => (&[root][..], all_at_root),
            OpKind::Scatter => (all_at_root, &[root][..]),
            _ => (&all[..], &all[..]),
        };
        let (input, output) = (vec![0_u8; receivers.len()], vec![0_u8; senders.len()]);
        let comparison = match kind {
            OpKind::Gather => op::gather(input, output, root),
            OpKind::Scatter => op::scatter(input, output, root),
            _ => op::all_to_all(input, output),
        };
        let mut received = vec![Vec::<u8>::new(); senders.len()];
        let mut group = self.group();
        group.add(comparison.layout(Layout::OBJECT))?;
        for (&peer, output) in zip(senders, &mut received) {
            group.add(op::recv_vec(output, peer, 0).layout(Layout::OBJECT_OF_COLLECTIVE))?;
        }
        for (&peer, message) in zip(receivers, sent) {
            // SAFETY: the caller keeps the message alive, and the group has ended by then.
            unsafe { add_send(&mut group, message, peer, 0, Layout::OBJECT_OF_COLLECTIVE) }?;
        }
        group.run()?;
        Ok(received)
    }

    unsafe fn broadcast(&self, own: &[View], root: usize) -> Result<Vec<Vec<u8>>> {
        let mut header = header_of(own);
        self.step(op::broadcast_in_place(&mut header[..], root))?;
        self.or_abort(|| {
            let ([len, segments], is_root) = (header, self.shared.comm.rank() == root);
            let mut lengths = if is_root { lengths_of(own) } else { vec![len; segments] };
            if segments > 1 {
                self.step(op::broadcast_in_place(&mut lengths[..], root))?;
            }
            let in_place: usize = own.iter().filter(|it| it.is_writable).map(|it| it.len).sum();
            let mut output = zeros(len - in_place, root)?;
            let mut group = self.group();
            // SAFETY: the caller keeps `own` alive, and the group has ended by then.
            unsafe { add_broadcasts(&mut group, own, &mut output, &lengths, root, true) }?;
            group.run()?;
            Ok(if is_root { Vec::new() } else { vec![output] })
        })
    }

    /// Short messages of one segment are gathered together. Each of the others is broadcast to
    /// memory of its own, in which its arrays will live.
    unsafe fn all_gather(&self, own: &[View]) -> Result<Vec<Vec<u8>>> {
        let (rank, size) = (self.shared.comm.rank(), self.shared.comm.size());
        let mut headers = vec![Header::default(); size];
        self.step(op::all_gather(&header_of(own)[..], headers.as_flattened_mut()))?;
        self.or_abort(|| {
            // How many bytes of each message are gathered, and how many segments are broadcast.
            let shares = headers.iter().map(|&[len, segments]| match segments {
                1 if len <= MAX_GATHERED_BYTES => (len, 0),
                _ => (0, segments),
            });
            let (bytes, segments): (Vec<_>, Vec<_>) = shares.unzip();
            let (own_gathered, own_broadcast) = own.split_at(usize::from(bytes[rank] > 0));
            let (bytes, segments) = (Blocks::packed(&bytes)?, Blocks::packed(&segments)?);

            let mut lengths = vec![0; segments.span()];
            if !lengths.is_empty() {
                self.step(op::all_gather_v(
                    lengths_of(own_broadcast),
                    &mut lengths[..],
                    &segments,
                ))?;
            }
            let received = zip(0.., &headers).map(|(sender, &[len, _])| zeros(len, sender));
            let mut received = received.collect::<Result<Vec<_>>>()?;
            let mut gathered = zeros(bytes.span(), rank)?;
            let mut group = self.group();
            for (root, (output, range)) in zip(&mut received, segments.ranges()).enumerate() {
                let (input, lengths) =
                    (if root == rank { own_broadcast } else { &[] }, &lengths[range.clone()]);
                // SAFETY: the caller keeps `own` alive, and the group has ended by then.
                unsafe { add_broadcasts(&mut group, input, output, lengths, root, false) }?;
            }
            // SAFETY: the caller keeps `own` alive, and it is only read. `gathered` is not used
            // until the group has ended.
            let (input, output) = unsafe {
                let input = own_gathered.first().map_or_else(|| raw(&mut []), |it| it.raw());
                (input, raw(&mut gathered))
            };
            group.add(op::all_gather_v(input, output, &bytes).layout(Layout::OBJECT))?;
            group.run()?;
            for (output, range) in zip(&mut received, bytes.ranges()) {
                output[..range.len()].copy_from_slice(&gathered[range.clone()]);
            }
            Ok(received)
        })
    }

    /// Runs a step that is not the last.
    fn step<B: Send>(&self, call: Call<B>) -> Result<()> {
        let mut group = self.group();
        group.add(call.layout(Layout::OBJECT).internal())?;
        group.run().map(drop)
    }

    /// Runs the steps after the first. The other ranks would wait for one that this rank left out.
    fn or_abort<T>(&self, steps: impl FnOnce() -> Result<T>) -> Result<T> {
        steps().inspect_err(|_| self.shared.comm.abort())
    }
}

/// Adds a broadcast for each segment of a message, whose `lengths` all ranks know. Only the root has
/// an `input`. If these calls `are_the_collective`, the last is counted, and the root needs no copy:
/// its `output` has room only for the segments that cannot be broadcast in place.
///
/// # Safety
///
/// The memory of `input` outlives what the group starts.
unsafe fn add_broadcasts<'a>(
    group: &mut Group<'a>,
    input: &[View],
    mut output: &'a mut [u8],
    lengths: &[usize],
    root: usize,
    are_the_collective: bool,
) -> Result<()> {
    for (index, &len) in lengths.iter().enumerate() {
        let segment = input.get(index);
        // SAFETY: the caller keeps the segments alive, and only a writable one is an output. The
        // group borrows `output`, of which each call gets a part of its own.
        let call = unsafe {
            let place = match segment.filter(|it| are_the_collective && it.is_writable) {
                Some(segment) => segment.raw(),
                None => {
                    let len = len.min(output.len());
                    let (place, rest) = mem::take(&mut output).split_at_mut(len);
                    output = rest;
                    raw(place)
                }
            };
            op::broadcast(segment.map_or(place, |it| it.raw()), place, root).layout(Layout::OBJECT)
        };
        let is_counted = are_the_collective && index + 1 == lengths.len();
        group.add(if is_counted { call } else { call.internal() })?;
    }
    Ok(())
}

/// # Safety
///
/// Nothing else uses `bytes` until the calls that take the buffer have ended.
unsafe fn raw(bytes: &mut [u8]) -> RawBuffer {
    // SAFETY: the bytes are writable host memory, which the caller leaves to the calls.
    unsafe {
        RawBuffer::new(bytes.as_mut_ptr().cast(), bytes.len(), DataType::U8).in_memory(Memory::Host)
    }
}

/// Allocates the output for `len` bytes from `sender`. Its pages are not touched.
fn zeros(len: usize, sender: usize) -> Result<Vec<u8>> {
    bytemuck::try_zeroed_vec(len).map_err(|()| {
        let action = format!("allocate {len} bytes for an object from rank {sender}");
        ErrorDetail::System { action, cause: "out of memory".into() }.into()
    })
}
