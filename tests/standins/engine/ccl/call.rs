//! Checks the arguments of a call that moves data.

use std::sync::Arc;

use super::codes::{self, ARGUMENT};
use super::comm::Comm;
use crate::argument::Argument;
use crate::device;
use crate::error::{Outcome, require};
use crate::memory::Span;
use crate::number::{Op, Type};
use crate::options::spec;
use crate::slots::Kind;
use crate::state::state;

pub(super) struct Request {
    pub kind: Kind,
    pub buffers: [Argument; 2],
    pub count: Argument,
    pub dtype: Argument,
    pub op: Option<Argument>,
    pub peer: Option<Argument>,
    pub comm: Argument,
    pub stream: Argument,
}

pub(super) struct Call {
    pub kind: Kind,
    /// `None` for a side that this rank does not touch.
    pub input: Option<Span>,
    pub output: Option<Span>,
    /// The bytes in one rank's block.
    pub len: usize,
    pub dtype: Type,
    pub op: Op,
    /// The root, or the other end of a message.
    pub peer: usize,
    pub comm: Arc<Comm>,
    /// The stream's key.
    pub stream: usize,
    pub is_on_threads_stream: bool,
}

impl Request {
    pub(super) fn check(self) -> Outcome<Call> {
        let (kind, comm) = (self.kind, Comm::get(self.comm.word())?);
        comm.ensure_ready()?;
        if codes::is_hccl() {
            let has_null = self.buffers.iter().chain([&self.stream]).any(|it| it.word() == 0);
            require(!has_null, ARGUMENT, "a buffer or the stream is null")?;
            require(device::current()? == comm.device, ARGUMENT, "another device is current")?;
        }
        let dtype = codes::dtype(self.dtype.int())?;
        let op = self.op.map_or(Ok(Op::Sum), |op| codes::op(op.int(), dtype))?;
        let peer = self.peer.map_or(0, Argument::word);
        require(peer < comm.size(), ARGUMENT, "the root or peer is out of range")?;
        require(self.count.word() < 1 << 40, ARGUMENT, "the count is absurd")?;
        let (len, at_root) = (self.count.word() * dtype.size(), usize::from(peer == comm.rank));
        let blocks = match kind {
            Kind::AllReduce => [1, 1],
            // Between nodes, HCCL leaves partial results in every rank's output.
            Kind::Reduce if codes::is_hccl() => [1, 1],
            Kind::Reduce => [1, at_root],
            Kind::ReduceScatter => [comm.size(), 1],
            Kind::AllGather => [1, comm.size()],
            Kind::Broadcast => [at_root, 1],
            Kind::Send => [1, 0],
            Kind::Recv => [0, 1],
        };

        let mut state = state();
        let stream = state.stream_on(comm.device, self.stream.word())?;
        let span = |side: usize| {
            let (address, len) = (self.buffers[side].word(), blocks[side] * len);
            (len > 0)
                .then(|| state.mapped_span(comm.device, address, len, dtype.size()))
                .transpose()
        };
        let (input, output) = (span(0)?, span(1)?);
        let own_block = (comm.rank * len) as isize;
        let in_place = match kind {
            Kind::ReduceScatter => own_block,
            Kind::AllGather => -own_block,
            _ => 0,
        };
        let overlap = input.as_ref().zip(output.as_ref()).and_then(|(from, to)| from.overlap(to));
        require(
            overlap.is_none_or(|it| it == in_place),
            ARGUMENT,
            "the buffers overlap, but not in place",
        )?;
        let is_on_threads_stream = self.stream.word() == spec().per_thread;
        Ok(Call { kind, input, output, len, dtype, op, peer, comm, stream, is_on_threads_stream })
    }
}
