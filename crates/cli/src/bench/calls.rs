//! Makes the calls of one iteration.

use comm::{Call, Communicator, Device, Group, RawBuffer, Result, op};

use crate::bench::buffers::Buffers;
use crate::bench::case::Case;
use crate::bench::operation::Kind;

const TAG: u32 = 0;

/// A case, in place or out of place, with the buffers for each call of an iteration.
pub(crate) struct Workload<'a> {
    pub comm: &'a Communicator,
    pub case: &'a Case,
    pub in_place: bool,
    pub buffers: &'a mut [Buffers],
}

impl Workload<'_> {
    /// Makes a call on each set of buffers.
    #[inline]
    pub(crate) fn iterate(&mut self, root: usize) -> Result<()> {
        let Self { mut comm, case, in_place, ref mut buffers } = *self;
        match (case.operation.kind, &mut **buffers) {
            (Kind::PingPong, all) => all.iter_mut().try_for_each(|it| ping_pong(comm, case, it)),
            (kind, [only]) if kind != Kind::SendRecv => {
                submit(&mut comm, case, in_place, root, only)
            }
            (_, all) => {
                let mut group = comm.group();
                all.iter_mut().try_for_each(|it| submit(&mut group, case, in_place, root, it))?;
                group.run().map(drop)
            }
        }
    }

    /// Waits for the calls that are still queued on a device.
    #[inline]
    pub(crate) fn finish(&self) -> Result<()> {
        if self.comm.device() == Device::CPU { Ok(()) } else { self.comm.synchronize() }
    }

    /// Leaves the inputs modified in this core's cache, as a program that has computed them would.
    pub(crate) fn rewrite_inputs(&mut self) {
        for Buffers { input, output } in &mut *self.buffers {
            // In every floating-point type these bytes are near 1.
            if self.in_place {
                &mut output[self.case.input.clone()]
            } else {
                &mut input[..self.case.input.len()]
            }
            .fill(0x3f);
        }
    }

    /// The number of calls that an iteration's time is divided by. A ping-pong reports its one-way
    /// time.
    pub(crate) fn calls(&self) -> usize {
        self.buffers.len() * if self.case.operation.kind == Kind::PingPong { 2 } else { 1 }
    }
}

/// Where calls go: straight to the communicator, or into a group.
trait Sink<'a> {
    fn take<B: Send + 'a>(&mut self, call: Call<B>) -> Result<()>;
}

impl<'a> Sink<'a> for &Communicator {
    #[inline(always)]
    fn take<B: Send + 'a>(&mut self, call: Call<B>) -> Result<()> {
        self.run(call).map(drop)
    }
}

impl<'a> Sink<'a> for Group<'a> {
    fn take<B: Send + 'a>(&mut self, call: Call<B>) -> Result<()> {
        self.add(call)
    }
}

#[inline(always)]
fn submit<'a>(
    sink: &mut impl Sink<'a>,
    case: &Case,
    in_place: bool,
    root: usize,
    buffers: &'a mut Buffers,
) -> Result<()> {
    let Case { operation, op, ref blocks, .. } = *case;
    if in_place {
        let range = match operation.kind {
            Kind::Gather if root != case.rank => case.input.clone(),
            Kind::Scatter if root != case.rank => case.output.clone(),
            _ => 0..case.bytes(),
        };
        // SAFETY: no case is larger than the buffers, and the sink borrows them until the call has
        // run.
        let buffer = unsafe { buffers.output.raw_buffer(range, case.dtype) };
        return sink.take(match (operation.kind, operation.is_vector) {
            (Kind::AllReduce, _) => op::all_reduce_in_place(buffer, op),
            (Kind::Reduce, _) => op::reduce_in_place(buffer, op, root),
            (Kind::Scan, _) => op::scan_in_place(buffer, op),
            (Kind::Broadcast, _) => op::broadcast_in_place(buffer, root),
            (Kind::AllGather, false) => op::all_gather_in_place(buffer),
            (Kind::AllGather, true) => op::all_gather_v_in_place(buffer, blocks),
            (Kind::Gather, false) => op::gather_in_place(buffer, root),
            (Kind::Gather, true) => op::gather_v_in_place(buffer, blocks, root),
            (Kind::Scatter, false) => op::scatter_in_place(buffer, root),
            (Kind::Scatter, true) => op::scatter_v_in_place(buffer, blocks, root),
            (Kind::ReduceScatter, false) => op::reduce_scatter_in_place(buffer, op),
            (Kind::ReduceScatter, true) => op::reduce_scatter_v_in_place(buffer, blocks, op),
            (Kind::AllToAll, false) => op::all_to_all_in_place(buffer),
            (Kind::AllToAll, true) => op::all_to_all_v_in_place(buffer, blocks),
            (Kind::Barrier | Kind::SendRecv | Kind::PingPong, _) => unreachable!("not in place"),
        });
    }
    // SAFETY: no case is larger than the buffers, and the sink borrows them until the call has run.
    let (input, output) = unsafe { operands(case, buffers) };
    let call = match (operation.kind, operation.is_vector) {
        (Kind::AllReduce, _) => op::all_reduce(input, output, op),
        (Kind::Reduce, _) => op::reduce(input, output, op, root),
        (Kind::Scan, _) => op::scan(input, output, op),
        (Kind::Broadcast, _) => op::broadcast(input, output, root),
        (Kind::AllGather, false) => op::all_gather(input, output),
        (Kind::AllGather, true) => op::all_gather_v(input, output, blocks),
        (Kind::Gather, false) => op::gather(input, output, root),
        (Kind::Gather, true) => op::gather_v(input, output, blocks, root),
        (Kind::Scatter, false) => op::scatter(input, output, root),
        (Kind::Scatter, true) => op::scatter_v(input, blocks, output, root),
        (Kind::ReduceScatter, false) => op::reduce_scatter(input, output, op),
        (Kind::ReduceScatter, true) => op::reduce_scatter_v(input, blocks, output, op),
        (Kind::AllToAll, false) => op::all_to_all(input, output),
        (Kind::AllToAll, true) => op::all_to_all_v(input, blocks, output, blocks),
        (Kind::Barrier, _) => return sink.take(op::barrier()),
        (Kind::SendRecv, _) => {
            let (before, after) = case.ring_peers();
            sink.take(op::send(input, after, TAG))?;
            return sink.take(op::recv(output, before, TAG));
        }
        (Kind::PingPong, _) => unreachable!("its calls depend on each other"),
    };
    sink.take(call)
}

fn ping_pong(comm: &Communicator, case: &Case, buffers: &mut Buffers) -> Result<()> {
    // SAFETY: no case is larger than the buffers, and they stay borrowed until the calls below have
    // run.
    let (input, mut output) = unsafe { operands(case, buffers) };
    if case.rank == 0 {
        comm.send(&input, case.partner(), TAG)?;
        comm.recv(&mut output, case.partner(), TAG)?;
    } else if case.takes_part(case.rank) {
        comm.recv(&mut output, case.partner(), TAG)?;
        comm.send(&input, case.partner(), TAG)?;
    }
    Ok(())
}

/// # Safety
///
/// `case` must not be larger than the buffers. They must stay alive, and their host memory must not
/// be accessed, until the call has finished.
#[inline(always)]
unsafe fn operands(case: &Case, Buffers { input, output }: &mut Buffers) -> (RawBuffer, RawBuffer) {
    // SAFETY: both ranges are those of `case`, which the caller has sized the buffers for. The
    // caller leaves the buffers alone until the call has finished.
    unsafe {
        (
            input.raw_buffer(0..case.input.len(), case.dtype),
            output.raw_buffer(0..case.output.len(), case.dtype),
        )
    }
}
