//! Checks that invalid arguments are rejected by name, before anything is sent or written.

use std::ptr;

use comm::DataType::{F32, IndexedF32, U32};
use comm::ReduceOp::{Avg, Sum, Xor};
use comm::{Blocks, Communicator, ErrorKind, RawBuffer, op};
use fastrand::Rng;

use super::{Checked, Suite, expect_eq};

/// Only one rank makes the bad calls, so the others would notice if one used up a sequence number.
pub(super) fn check(suite: &Suite<'_>, rng: &mut Rng) -> Checked {
    let comm = suite.comm;
    if comm.rank() == rng.usize(..comm.size()) {
        let mut memory = vec![7_u32; 8 * comm.size()];
        for (nth, (argument, outcome)) in bad_calls(comm, &mut memory)?.into_iter().enumerate() {
            let error = outcome.err().map(|error| (error.kind(), error.argument()));
            let expected = Some((ErrorKind::InvalidArgument, Some(argument)));
            expect_eq(&format!("the error of bad call {nth}"), error, expected)?;
        }
        expect_eq("the memory", memory, vec![7; 8 * comm.size()])?;
    }
    let mut count = [1_u32];
    comm.all_reduce_in_place(&mut count, Sum)?;
    expect_eq("the next result", count, [comm.size() as u32])
}

/// Makes the bad calls, and returns each result with the argument that its error must name.
fn bad_calls(
    comm: &Communicator,
    memory: &mut [u32],
) -> Checked<Vec<(&'static str, comm::Result<()>)>> {
    let (rank, size, base) = (comm.rank(), comm.size(), memory.as_mut_ptr());
    // SAFETY: the library must reject these buffers without accessing them. Accepting one is the
    // bug that this case looks for.
    let raw = |address: *mut u32, len, dtype| unsafe { RawBuffer::new(address.cast(), len, dtype) };
    let input = |len| raw(base, len, U32);
    let at = |offset, len| raw(base.wrapping_add(offset), len, U32);
    let output = |len| at(4 * size, len);
    let (ones, too_many) = (Blocks::packed(&vec![1; size])?, Blocks::packed(&vec![1; size + 1])?);

    let mut calls = vec![
        ("output", comm.all_reduce(&input(2), &mut output(3), Sum)),
        ("output", comm.all_gather(&input(2), &mut output(2 * size + 1))),
        ("input", comm.reduce_scatter(&input(2 * size - 1), &mut output(2), Sum)),
        ("output", comm.all_reduce(&input(2), &mut raw(base.wrapping_add(2), 2, F32), Sum)),
        ("op", comm.all_reduce_in_place(&mut raw(base, 2, F32), Xor)),
        ("op", comm.reduce_in_place(&mut raw(base, 1, IndexedF32), Sum, 0)),
        ("op", comm.scan_in_place(&mut output(2), Avg)),
        ("root", comm.broadcast_in_place(&mut output(2), size)),
        ("peer", comm.send(&input(2), size, 0)),
        ("peer", comm.recv(&mut output(2), usize::MAX, 0)),
        ("blocks", comm.all_gather_v(&input(1), &mut output(size + 1), &too_many)),
        ("blocks", comm.gather_v(&input(2), &mut output(size), &ones, rank)),
        ("output", comm.all_gather_v(&input(1), &mut output(size - 1), &ones)),
        ("input", comm.all_reduce(&raw(ptr::null_mut(), 2, U32), &mut output(2), Sum)),
        ("buffer", comm.all_reduce_in_place(&mut input(usize::MAX / 4 + 1), Sum)),
        ("output", comm.all_reduce(&input(2), &mut at(1, 2), Sum)),
        ("output", comm.all_gather(&at(2 * rank + 1, 2), &mut input(2 * size))),
        ("output", comm.all_to_all(&input(2 * size), &mut at(1, 2 * size))),
        ("root", comm.group().add(op::reduce_in_place(output(2), Sum, size))),
        ("peer", comm.start(op::send(input(2), size, 0)).map(drop).map_err(Into::into)),
    ];
    if size > 1 {
        let stacked = Blocks::with_offsets(&vec![1; size], &vec![0; size])?;
        calls.push(("blocks", comm.all_gather_v(&input(1), &mut output(size), &stacked)));
        calls.push(("buffer", comm.all_to_all_in_place(&mut output(size + 1))));
    }
    Ok(calls)
}
