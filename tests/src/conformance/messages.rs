//! Sends and receives.

use std::collections::{BTreeMap, VecDeque};

use comm::{DataType, ReduceOp, op};
use fastrand::Rng;
use iccl_core::OpKind;

use super::batch::{self, Mode};
use super::call::{Call, Form};
use super::counts::{self, Count};
use super::memory::{Location, Memory, Pattern};
use super::{Checked, Suite, expect_eq, pick, rng_for};

/// There are few tags, so that messages share them. They lie at the limits of an MPI tag and of an
/// `int`.
const TAGS: &[u32] = &[0, 1, 1 << 15, 1 << 31, u32::MAX];

/// A separate tag keeps a receive from any rank from matching another case's message.
const TAG_FOR_ANY: u32 = 77;

/// A message, as all ranks see it.
pub(super) struct Message {
    from: usize,
    to: usize,
    tag: u32,
    dtype: DataType,
    pub count: usize,
    seed: u64,
}

impl Message {
    pub(super) fn draw(from: usize, to: usize, count: Count, rng: &mut Rng) -> Self {
        let dtype = pick(DataType::ALL, rng);
        Self { from, to, tag: pick(TAGS, rng), dtype, count: count.of(dtype), seed: rng.u64(..) }
    }

    /// Returns this rank's calls for the message: a send, a receive, both or none.
    pub(super) fn calls(&self, suite: &Suite<'_>) -> impl Iterator<Item = Call> + use<> {
        let (rank, location) = (suite.comm.rank(), suite.location(self.seed));
        let send = (rank == self.from).then(|| self.call(OpKind::Send, location));
        send.into_iter().chain((rank == self.to).then(|| self.call(OpKind::Recv, location)))
    }

    fn call(&self, kind: OpKind, location: Location) -> Call {
        let Self { from, to, tag, dtype, count, seed } = *self;
        let (lens, peer) = if kind == OpKind::Send { ([count, 0], to) } else { ([0, count], from) };
        let (mut memory, views) =
            Memory::new(dtype, lens, location, &mut rng_for(seed, [kind as usize]));
        let pattern = Pattern::noise(dtype, count, rng_for(seed, []));
        memory.fill(views[0], &pattern);
        memory.expect(views[1], pattern);
        let name = format!("{kind} of {count} x {dtype} from {from} to {to} with tag {tag}");
        let form = Form { kind, is_vector: false, in_place: false };
        Call {
            name,
            form,
            op: ReduceOp::Sum,
            scale: None,
            peer,
            tag,
            memory,
            views,
            blocks: Default::default(),
        }
    }
}

/// Shuffles `calls` as far as the rules allow. Collectives keep their order, and so do the sends
/// and the receives that have one peer and one tag.
pub(super) fn reorder(calls: Vec<Call>, rng: &mut Rng) -> Vec<Call> {
    let (mut queues, mut turns) = (BTreeMap::<_, VecDeque<_>>::new(), Vec::new());
    for call in calls {
        let kind = call.form.kind;
        let queue = (!kind.is_collective()).then_some((kind as u8, call.peer, call.tag));
        queues.entry(queue).or_default().push_back(call);
        turns.push(queue);
    }
    rng.shuffle(&mut turns);
    turns.iter().filter_map(|queue| queues.get_mut(queue)?.pop_front()).collect()
}

/// Every rank sends to every rank, itself included, before it receives.
pub(super) fn exchange(suite: &Suite<'_>, count: Count, rng: &mut Rng) -> Checked {
    let size = suite.comm.size();
    let messages = (0..size * size).map(|pair| Message::draw(pair / size, pair % size, count, rng));
    let mut calls: Vec<_> = messages.flat_map(|message| message.calls(suite)).collect();
    calls.sort_by_key(|call| call.form.kind == OpKind::Recv);
    batch::run(suite.comm, calls, pick(Mode::concurrent(suite), rng), rng)
}

/// Small messages go around a ring, and blocking calls receive them in a different order.
pub(super) fn tags_out_of_order(suite: &Suite<'_>, rng: &mut Rng) -> Checked {
    let size = suite.comm.size();
    let smallest = counts::interesting(OpKind::Send, suite)[0];
    let mut calls = Vec::new();
    for from in (0..size).cycle().take(12 * size) {
        let message = Message::draw(from, (from + 1) % size, smallest, rng);
        // Tag 0 goes through the vendor library, where even a small send may wait for its receive.
        let tag = message.tag.max(suite.options.devices.into());
        calls.extend(Message { count: rng.usize(..8), tag, ..message }.calls(suite));
    }
    let mut calls = reorder(calls, rng);
    calls.sort_by_key(|call| call.form.kind == OpKind::Recv);
    batch::run(suite.comm, calls, Mode::Blocking, rng)
}

/// Every rank sends three messages to one rank, which receives them from any source in each of
/// three modes.
pub(super) fn from_any(suite: &Suite<'_>, rng: &mut Rng) -> Checked {
    let (comm, size) = (suite.comm, suite.comm.size());
    let counts = counts::interesting(OpKind::Send, suite);
    for count in [counts[1], pick(&counts, rng), counts[counts.len() - 1]] {
        let (reader, count) = (rng.usize(..size), count.of(DataType::U32));
        let text = |from: usize, nth: usize| -> Vec<u32> {
            (0..count).map(|index| ((index * size + from) * 3 + nth) as u32).collect()
        };
        let send = |nth| comm.start(op::send(text(comm.rank(), nth), reader, TAG_FOR_ANY));
        let sends = (0..3).map(send).collect::<Result<Vec<_>, _>>()?;
        if comm.rank() == reader {
            let mut texts = vec![vec![0_u32; count]; 2 * size];
            let (blocking, grouped) = texts.split_at_mut(size);
            let senders = blocking.iter_mut().map(|text| comm.recv_any(text, TAG_FOR_ANY));
            let mut senders = senders.collect::<Result<Vec<_>, _>>()?;

            let mut group = comm.group();
            grouped.iter_mut().try_for_each(|text| group.add(op::recv_any(text, TAG_FOR_ANY)))?;
            senders.extend(group.run()?.senders());

            let start = |_| comm.start(op::recv_any(vec![0_u32; count], TAG_FOR_ANY));
            for request in (0..size).map(start).collect::<Result<Vec<_>, _>>()? {
                let (text, receipt) = request.wait_with_receipt().map_err(comm::Error::from)?;
                texts.push(text);
                senders.extend(receipt.senders());
            }

            let mut seen = vec![0; size];
            for (found, from) in texts.into_iter().zip(senders) {
                if from >= size || found != text(from, seen[from]) {
                    return Err(format!("{count} x u32 are not the next of rank {from}").into());
                }
                seen[from] += 1;
            }
            expect_eq("the number of messages from each rank", seen, vec![3; size])?;
        }
        sends.into_iter().try_for_each(|send| send.wait().map(drop))?;
        comm.barrier()?;
    }
    Ok(())
}

/// A collective overtakes a message that waits for its receive, and a message overtakes a
/// collective.
pub(super) fn beside_collectives(suite: &Suite<'_>, _: &mut Rng) -> Checked {
    let (comm, rank, size) = (suite.comm, suite.comm.rank(), suite.comm.size());
    let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
    let large = |from: usize| vec![from as u64 + 1; 1 << 18];
    let send = comm.start(op::send(large(rank), next, 0))?;
    comm.barrier()?;
    let mut received = large(size);
    comm.recv(&mut received, previous, 0)?;
    send.wait()?;
    expect_eq("the long message's arrival", received == large(previous), true)?;

    // Each rank enters the collective only after the previous rank has entered it.
    if rank > 0 {
        comm.recv(&mut [0_u8], previous, 0)?;
    }
    let sum = comm.start(op::all_reduce_in_place(large(0), ReduceOp::Sum))?;
    if next > 0 {
        comm.send(&[0_u8], next, 0)?;
    }
    expect_eq("the sum's arrival", sum.wait()? == large(size - 1), true)
}
