//! Collectives over CUDA IPC, among processes that share one GPU.
//!
//! A call runs through a buffer that all ranks map, which has a slot for each rank and one for
//! results. A rank writes only its own slot, and does not finish before its readers have. The GPU
//! runs one process at a time and switches slowly, so rank 0, the leader, does all the arithmetic
//! of a reduction. In a scaled sum, each rank puts its products in its slot. In a scan, the leader
//! replaces each slot with its rank's result, while that rank waits.
//!
//! Streams signal each other through flags in shared host memory. The waiter clears the flag again,
//! so the enqueued work contains no sequence number and a graph can replay it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Release;

use iccl_compose::{Rounds, longest_block};
use iccl_core::{Conversion, DataType, Op, OpKind, ReduceOp, Result};
use iccl_device::{CopyDirection, DeviceGuard, ReduceInputs, ReduceKernel, Reduction, ScaleKernel};
use iccl_native::{Service, SharedWords};

use super::ipc_memory::{BUFFERS, Buffer, IpcMemory};
use super::scanner::{Row, Scanner, partial_type};
use super::transfer::Transfer;
use super::{StreamBackend, StreamContext};
use crate::pinned_words::PinnedWords;
use crate::round::{Round, Side, Span, chunk_schedule, max_blocks};

const LEADER: usize = 0;

/// Slots, and the regions in them, start at multiples of this.
const ALIGN: usize = 256;

/// Streams write only a flag's low half, so this bit ends all waits on the flag permanently.
const RELEASED: u64 = 1 << 32;

/// What a call with pairwise counts asks for, since no rank knows how long its longest block is.
const UNKNOWN_LEN: usize = usize::MAX;

/// Each buffer has flags of its own. So if a program replays a graph on only some of its ranks,
/// and the others choose another buffer, the call times out instead of reading stale data.
#[derive(Clone, Copy)]
enum Flag {
    /// The first rank's slot holds data for the second rank.
    Full(usize, usize),
    /// The second rank has finished reading the first rank's slot.
    Done(usize, usize),
}

pub(crate) struct Ipc {
    rank: usize,
    size: usize,
    memory: IpcMemory,
    flags: Arc<SharedWords>,
    pinned: PinnedWords,
    reduce_kernel: &'static ReduceKernel,
    scale_kernel: &'static ScaleKernel,
}

impl Ipc {
    /// Connects the ranks, collectively. The inner error is local to this rank, and leaves `host`
    /// usable.
    pub(crate) fn connect(service: &Service, current: &DeviceGuard) -> Result<Result<Self>> {
        let (rank, size) = (service.rank(), service.topology().size());
        let flags = Arc::new(service.allocate_shared_words("ipc", flag_count(size))?);
        Ok(IpcMemory::connect(service, current)?.and_then(|memory| {
            let pinned = PinnedWords::new(current, &flags)?;
            let reduce_kernel = ReduceKernel::load(current)?;
            let scale_kernel = ScaleKernel::load(current)?;
            Ok(Self { rank, size, memory, flags, pinned, reduce_kernel, scale_kernel })
        }))
    }

    /// The length of a buffer with which `op` takes one round. It is the same on all ranks.
    fn len_for(&self, op: &Op) -> usize {
        if op.has_pairwise_counts() {
            return UNKNOWN_LEN;
        }
        let blocks = if op.reduce.is_some() { max_blocks(op.kind, self.size) } else { self.size };
        let block = (longest_block(op) * slot_type(op).size()).next_multiple_of(ALIGN);
        block.saturating_mul(blocks * (self.size + 1))
    }
}

/// The type of the elements that the ranks put in their slots.
fn slot_type(op: &Op) -> DataType {
    if op.scale.is_some() || op.kind.is_scan() { partial_type(op) } else { op.dtype }
}

fn flag_count(size: usize) -> usize {
    BUFFERS * 2 * size * size
}

/// A call that is being enqueued.
struct Call<'a> {
    ipc: &'a Ipc,
    buffer: Buffer,
    context: StreamContext<'a>,
}

impl Call<'_> {
    unsafe fn reduce(&self, op: &Op, reduce: ReduceOp) -> Result<()> {
        let (size, context) = (self.ipc.size, self.context);
        let (me, stride, results) = (self.ipc.rank, self.stride(), self.slot(size));
        let (input, own) = (slot_type(op), (0, self.slot(0).cast_const()));
        let reduction = Reduction { op: reduce, input, output: op.dtype, divisor: size, own };
        let capacity = stride / input.size() * op.dtype.size();
        let rounds = chunk_schedule(op, size, capacity, longest_block(op));
        for number in 0..rounds.count {
            let Round { input, output } = Round::new(op, me, size, rounds, number);
            let (first, count) = (self.slot(0).cast_const(), input.len() / op.dtype.size());
            let parts = ReduceInputs { first, stride, ranks: size, count, order: std::ptr::null() };
            let own = input.packed_ranges().nth(me).filter(|_| op.kind == OpKind::ReduceScatter);
            // SAFETY: the caller keeps the buffers valid, and `chunk_schedule` made each round fit
            // a slot. The results are overwritten only after every rank has refilled its slot,
            // which it does after it has read them.
            unsafe {
                let StreamContext { current, stream, .. } = context;
                self.on_leader(
                    || self.fill_slot(op, &input),
                    || self.ipc.reduce_kernel.compute(current, results, parts, reduction, stream),
                )?;
                context.unpack(
                    results.wrapping_add(own.map_or(0, |it| it.start)),
                    &output,
                    CopyDirection::WithinDevice,
                )?;
            }
        }
        Ok(())
    }

    unsafe fn scan(&self, op: &Op, reduce: ReduceOp) -> Result<()> {
        let Ipc { rank, size: ranks, reduce_kernel: kernel, scale_kernel, .. } = *self.ipc;
        let scanner = Scanner { op, reduce, kernel, scale_kernel, context: self.context };
        let (stride, own) = (self.stride(), self.slot(rank));
        let rounds = Rounds::of(stride / slot_type(op).size(), op.count);
        (0..rounds.count).try_for_each(|number| {
            let piece = rounds.piece(0..op.count, number);
            let row = Row { first: self.slot(0), stride, ranks, count: piece.len() };
            let [input, output] = [&op.input, &op.output].map(|it| Span::of(op, it, piece.clone()));
            // SAFETY: the caller keeps the buffers valid, and a piece fits a slot. The leader uses
            // another rank's slot only while that rank waits for it.
            unsafe {
                self.on_leader(|| scanner.widen(input, own), || scanner.accumulate(row))?;
                scanner.finish(Row::single(own, row.count), output)
            }
        })
    }

    /// Has every rank `fill` its slot, and wait until the leader has then run `compute`.
    fn on_leader(
        &self,
        fill: impl FnOnce() -> Result<()>,
        compute: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let (me, mut followers) = (self.ipc.rank, 1..self.ipc.size);
        if me != LEADER {
            fill()?;
            self.set(Flag::Full(me, LEADER))?;
            return self.wait_and_clear(Flag::Done(me, LEADER));
        }
        // Work enqueued before these waits would cost an extra switch to this process.
        followers.clone().try_for_each(|rank| self.wait_and_clear(Flag::Full(rank, me)))?;
        fill()?;
        compute()?;
        followers.try_for_each(|rank| self.set(Flag::Done(rank, me)))
    }

    /// Packs `input`, or its products if `op` is a scaled sum, into this rank's slot.
    ///
    /// # Safety
    ///
    /// The pieces and the scale stay valid until the stream has passed this, and the slot is free
    /// and has room for them.
    unsafe fn fill_slot(&self, op: &Op, input: &Side) -> Result<()> {
        let (slot, width) = (self.slot(self.ipc.rank), op.dtype.size());
        let StreamContext { current, stream, .. } = self.context;
        let Some(scale) = op.scale else {
            // SAFETY: the caller vouches for the pieces and the slot.
            return unsafe { self.context.pack(input, slot, CopyDirection::WithinDevice) };
        };
        input.runs().into_iter().try_for_each(|(run, at)| {
            let to = slot.wrapping_add(at / width * slot_type(op).size());
            let products = Conversion { from: run.address, to, count: run.len / width };
            // SAFETY: the caller vouches for the pieces, the scale and the slot, and `comm` has
            // checked their alignment.
            unsafe { self.ipc.scale_kernel.run(current, products, op.dtype, scale, stream) }
        })
    }

    /// Each slot is divided into one region per reader, so only pairs need to agree on lengths.
    unsafe fn move_blocks(&self, op: &Op) -> Result<()> {
        let (size, context) = (self.ipc.size, self.context);
        let (me, piece) = (self.ipc.rank, self.stride() / size / ALIGN * ALIGN);
        let region = |writer, reader| self.slot(writer).wrapping_add(reader * piece);
        let transfers = Vec::from_iter((0..size).map(|peer| Transfer::of(op, me, peer)));
        // SAFETY: the caller keeps the buffers valid, and `in_rounds` makes each piece fit a
        // region.
        let copy =
            |to, from, len| unsafe { context.copy(to, from, len, CopyDirection::WithinDevice) };
        for round in Transfer::in_rounds(&transfers, piece) {
            let others = || round.iter().enumerate().filter(|&(peer, _)| peer != me);
            let sends = || others().map(|(peer, it)| (peer, it.send)).filter(|it| it.1.len > 0);
            for (peer, send) in sends() {
                copy(region(me, peer), send.address, send.len)?;
                self.set(Flag::Full(me, peer))?;
            }
            let Transfer { send, recv } = round[me];
            copy(recv.address, send.address, send.len.min(recv.len))?;
            for (peer, Transfer { recv, .. }) in others().filter(|it| it.1.recv.len > 0) {
                self.wait_and_clear(Flag::Full(peer, me))?;
                copy(recv.address, region(peer, me), recv.len)?;
                self.set(Flag::Done(peer, me))?;
            }
            sends().try_for_each(|(peer, _)| self.wait_and_clear(Flag::Done(me, peer)))?;
        }
        Ok(())
    }

    fn set(&self, flag: Flag) -> Result<()> {
        let context = self.context;
        // SAFETY: the word is pinned until the device is idle, and the host's uses are atomic.
        unsafe { context.current.write_low_half(self.word(flag), 1, context.stream) }
    }

    /// Makes the stream wait until `flag` is set, and then clear it.
    fn wait_and_clear(&self, flag: Flag) -> Result<()> {
        let context = self.context;
        // SAFETY: the word is pinned until the device is idle, and the host's uses are atomic.
        unsafe {
            context.current.wait_for_word(self.word(flag), 1, context.stream)?;
            context.current.write_low_half(self.word(flag), 0, context.stream)
        }
    }

    fn word(&self, flag: Flag) -> *mut u64 {
        let (writer, reader, offset) = match flag {
            Flag::Full(writer, reader) => (writer, reader, 0),
            Flag::Done(writer, reader) => (writer, reader, 1),
        };
        let Ipc { size, pinned, .. } = self.ipc;
        pinned.at(2 * ((self.buffer.index * size + writer) * size + reader) + offset)
    }

    fn stride(&self) -> usize {
        self.buffer.len / (self.ipc.size + 1) / ALIGN * ALIGN
    }

    fn slot(&self, rank: usize) -> *mut u8 {
        self.buffer.address.wrapping_add(rank * self.stride())
    }
}

impl StreamBackend for Ipc {
    fn supports(&self, _op: &Op) -> bool {
        true
    }

    fn supports_all(&self) -> bool {
        true
    }

    unsafe fn enqueue(&self, ops: &[&Op], context: StreamContext<'_>) -> Result<()> {
        ops.iter().try_for_each(|op| {
            self.memory.with_buffer(self.len_for(op), context, |buffer| {
                let call = Call { ipc: self, buffer, context };
                // SAFETY: the caller keeps the buffers valid on the device, and has ordered the
                // stream after this rank's earlier calls. No other communicator uses `buffer`
                // until the stream has passed the call.
                unsafe {
                    match op.reduce {
                        Some(reduce) if op.kind.is_scan() => call.scan(op, reduce),
                        Some(reduce) => call.reduce(op, reduce),
                        None => call.move_blocks(op),
                    }
                }
            })
        })
    }

    fn skip(&self, is_captured: bool) {
        self.memory.leases.skip(UNKNOWN_LEN, is_captured);
    }

    fn shared_memory(&self) -> Option<&IpcMemory> {
        Some(&self.memory)
    }

    /// Ends all current and future waits of every rank's streams.
    fn release(&self) {
        self.memory.leases.cancel();
        for flag in &self.flags[..flag_count(self.size)] {
            flag.fetch_or(RELEASED, Release);
        }
    }
}
