//! What only the Rust API has: records, `bool`, `usize`, single values, and gathers into a `Vec`.

use bytemuck::{Pod, Zeroable};
use comm::ReduceOp::{And, Max, Min, Or, Prod, Sum, Xor};
use comm::{Blocks, Device, DeviceBuffer, op};
use fastrand::Rng;

use super::memory::Location;
use super::{Checked, Suite, expect_eq, pick};

/// Its size divides no chunk's, so chunks end in the middle of a record.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
struct Record {
    from: u16,
    to: u16,
    index: [u16; 5],
}

/// The block of `len` records that `from` has for `to`.
fn block(from: usize, to: usize, len: usize) -> Vec<Record> {
    let record = |index| Record { from: from as u16, to: to as u16, index: [index as u16; 5] };
    (0..len).map(record).collect()
}

fn device(suite: &Suite<'_>, rng: &mut Rng) -> Device {
    match suite.location(rng.u64(..)) {
        Location::Device(device) => device,
        _ => Device::CPU,
    }
}

pub(super) fn records(suite: &Suite<'_>, rng: &mut Rng) -> Checked {
    let (comm, rank, size) = (suite.comm, suite.comm.rank(), suite.comm.size());
    let (device, len) = (device(suite, rng), pick(&[1, 333, 20_000], rng));
    let check = |what: &str, found: &DeviceBuffer<Record>, expected: Vec<Record>| {
        comm.synchronize()?;
        expect_eq(&format!("whether {what} are right"), found.to_vec()? == expected, true)
    };

    let mut all = vec![Record::zeroed(); len * size];
    all[rank * len..][..len].copy_from_slice(&block(rank, 0, len));
    let mut all = DeviceBuffer::from_slice(device, &all)?;
    comm.all_gather_in_place(&mut all)?;
    check("the gathered records", &all, (0..size).flat_map(|from| block(from, 0, len)).collect())?;

    // Each block is followed by a record that belongs to none.
    let count = |from: usize, to: usize| (from + 2 * to + 1) % 3 * len;
    let layout = |counts: Vec<usize>| {
        let offsets = (0..size).map(|peer| counts[..peer].iter().sum::<usize>() + peer);
        Blocks::with_offsets(&counts, &Vec::from_iter(offsets))
    };
    let spaced = |from, to| [block(from, to, count(from, to)), vec![Record::zeroed()]].concat();
    let sent = Vec::from_iter((0..size).flat_map(|to| spaced(rank, to)));
    let expected = Vec::from_iter((0..size).flat_map(|from| spaced(from, rank)));
    let input = DeviceBuffer::from_slice(device, &sent)?;
    let mut output = DeviceBuffer::zeroed(device, expected.len())?;
    let input_blocks = layout((0..size).map(|to| count(rank, to)).collect())?;
    let output_blocks = layout((0..size).map(|from| count(from, rank)).collect())?;
    comm.all_to_all_v(&input, &input_blocks, &mut output, &output_blocks)?;
    check("the exchanged records", &output, expected)?;

    let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
    let input = DeviceBuffer::from_slice(device, &block(rank, next, len))?;
    let mut output = DeviceBuffer::<Record>::zeroed(device, len)?;
    let mut group = comm.group();
    group.add(op::send(&input, next, 0))?;
    group.add(op::recv(&mut output, previous, 0))?;
    group.run()?;
    check("the received records", &output, block(previous, rank, len))
}

pub(super) fn bools(suite: &Suite<'_>, rng: &mut Rng) -> Checked {
    let (comm, rank, size) = (suite.comm, suite.comm.rank(), suite.comm.size());
    let (device, chosen) = (device(suite, rng), rng.usize(..size));
    let input = DeviceBuffer::from_slice(device, &[false, rank == chosen, rank != chosen, true])?;
    let (any, all) = ([false, true, size > 1, true], [false, size == 1, false, true]);
    let mut output = DeviceBuffer::zeroed(device, 4)?;
    let odd = [false, true, size.is_multiple_of(2), !size.is_multiple_of(2)];
    for (op, expected) in
        [(Sum, any), (Prod, all), (Max, any), (Min, all), (And, all), (Or, any), (Xor, odd)]
    {
        comm.all_reduce(&input, &mut output, op)?;
        comm.synchronize()?;
        expect_eq(&format!("the {op} of bools"), output.to_vec()?, expected.into())?;
    }

    // The root has bytes, as a rank in C does.
    if rank == chosen {
        let mut bytes = DeviceBuffer::from_slice(device, &[0_u8, 1, 2, 255])?;
        comm.broadcast_in_place(&mut bytes, chosen)?;
        return Ok(comm.synchronize()?);
    }
    comm.broadcast_in_place(&mut output, chosen)?;
    comm.synchronize()?;
    expect_eq(
        "the bytes of the bools",
        bytemuck::cast_slice(&output.to_vec()?),
        &[0_u8, 1, 1, 1][..],
    )
}

pub(super) fn single_values(suite: &Suite<'_>, rng: &mut Rng) -> Checked {
    let (comm, rank, size) = (suite.comm, suite.comm.rank(), suite.comm.size());
    let mut sum = rank + 1;
    comm.all_reduce_in_place(&mut sum, Sum)?;
    expect_eq("the sum", sum, size * (size + 1) / 2)?;
    let least = comm.start(op::all_reduce_in_place(-(rank as isize), Min))?.wait()?;
    expect_eq("the minimum", least, 1 - size as isize)?;

    let root = rng.usize(..size);
    let mut is_set = rank == root;
    comm.broadcast_in_place(&mut is_set, root)?;
    expect_eq("the root's flag", is_set, true)?;

    // The odd ranks have the type that a rank in C has.
    if rank % 2 == 1 {
        return Ok(comm.all_gather(&(rank as u64), &mut vec![0; size])?);
    }
    let mut ranks = vec![0; size];
    comm.all_gather(&rank, &mut ranks)?;
    expect_eq("the ranks", ranks, (0..size).collect())
}

pub(super) fn gathers_into_vecs(suite: &Suite<'_>, rng: &mut Rng) -> Checked {
    let (comm, rank, size) = (suite.comm, suite.comm.rank(), suite.comm.size());
    for choices in [&[0][..], &[0, 1, 333, 20_000]] {
        let lengths = Vec::from_iter((0..size).map(|_| pick(choices, rng)));
        let (input, root) = (block(rank, 0, lengths[rank]), rng.usize(..size));
        let all = Vec::from_iter((0..size).flat_map(|from| block(from, 0, lengths[from])));
        let expected = (all, Blocks::packed(&lengths)?);
        expect_eq("whether the result is right", comm.all_gather_vec(&input)? == expected, true)?;
        let is_right = comm.gather_vec(&input, root)? == (rank == root).then_some(expected);
        expect_eq(&format!("whether the result with root {root} is right"), is_right, true)?;
    }
    Ok(())
}
