//! Element types other than numbers, single values, and the bounds of the calls.

use std::slice;

use bytemuck::{Pod, Zeroable};
use comm::ReduceOp::{Avg, Max, Sum};
use comm::rma::{Context, Window};
use comm::{
    Buffer, BufferMut, Communicator, DeviceBuffer, Element, Error, ErrorKind, HostBuffer, Scale,
    op, permute,
};

use crate::harness::{TAG, assert_rejected, on_one_rank_at_a_time, on_ranks, ranks};

#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
struct Point([f32; 3]);

/// Reads the bytes themselves, since a comparison of invalid `bool`s could give any result.
fn bytes(bools: &[bool]) -> Vec<u8> {
    // SAFETY: a `bool` is an initialised byte.
    bools.iter().map(|it| unsafe { std::ptr::from_ref(it).cast::<u8>().read_volatile() }).collect()
}

#[test]
fn any_byte_becomes_a_valid_bool_however_the_call_is_made() {
    const SENT: [u8; 4] = [0, 1, 2, 255];
    let [comm] = ranks();
    let check = |receive: &dyn Fn() -> Vec<u8>| {
        comm.send(&SENT, 0, TAG).unwrap();
        assert_eq!(receive(), [0, 1, 1, 1]);
    };
    check(&|| {
        let mut output = HostBuffer::<bool>::zeroed(4).unwrap();
        comm.recv(&mut output, 0, TAG).unwrap();
        bytes(&output)
    });
    check(&|| bytes(&comm.start(op::recv([false; 4], 0, TAG)).unwrap().wait().unwrap()));
    check(&|| bytes(&comm.recv_vec(0, TAG).unwrap().0));
    check(&|| {
        let (mut output, mut group) = (Vec::new(), comm.group());
        group.add(op::recv_vec(&mut output, 0, TAG)).unwrap();
        group.run().unwrap();
        bytes(&output)
    });
    check(&|| {
        let (mut output, mut group) = ([false; 4], comm.group());
        group.add(op::recv(&mut output, 0, TAG)).unwrap();
        group.run().unwrap();
        bytes(&output)
    });

    let (window, context) = (Window::new(&comm, 4).unwrap(), Context::new(&comm).unwrap());
    window.write(0, &SENT).unwrap();
    let [mut read, mut got] = [[false; 4]; 2];
    window.read(0, &mut read).unwrap();
    context.get(window.at(0, 0), &mut got).unwrap();
    let started = context.start_get(window.at(0, 0), [false; 4]).unwrap().wait().unwrap();
    assert_eq!([read, got, started].map(|it| bytes(&it)), [[0, 1, 1, 1]; 3]);
}

#[test]
fn a_group_that_fails_halfway_leaves_valid_bools() {
    let [sender, receiver] = ranks();
    sender.send(&[7_u8; 3], 1, TAG).unwrap();
    sender.send(&[7_u8; 2], 1, TAG).unwrap();
    let [mut first, mut second] = [[false; 3]; 2];
    let mut group = receiver.group();
    group.add(op::recv(&mut first, 0, TAG)).unwrap();
    group.add(op::recv(&mut second, 0, TAG)).unwrap();
    assert_eq!(group.run().unwrap_err().kind(), ErrorKind::Mismatch);
    assert_eq!([bytes(&first), bytes(&second)], [[1; 3], [0; 3]]);
}

#[test]
fn what_the_elements_do_not_allow_is_rejected() {
    on_one_rank_at_a_time(|comm| {
        assert_rejected(comm.all_reduce_in_place(&mut true, Avg), "op", &["bool"]);
        let scaled = op::all_reduce_in_place([true], Sum).scaled(Scale::new(1_u8));
        assert_rejected(comm.run(scaled), "scale", &["bool"]);
        // These have a multiple of three bytes, but not of three records.
        let mut points = [Point::zeroed(); 4];
        assert_rejected(comm.all_to_all_in_place(&mut points), "buffer", &["4"]);
        assert_rejected(comm.all_gather(&[Point::zeroed()], &mut points), "output", &["4", "3"]);
    });
}

#[test]
fn a_local_step_reads_bools_but_does_not_write_them() {
    let mut map = [0_i32; 5];
    permute::row_id_map(&[false, true], 1, 2, &mut map).run().unwrap();
    assert_eq!(map, [0, -1, 1, -1, 1]);
    let mut output = [false];
    let sort = permute::sort_chunks(&[true], &[0], 1, 1, &mut output);
    assert_rejected(sort.run(), "output", &["bool"]);
}

fn error_of<A: Pod, B: Pod>(sent: &[A], expected: &mut [B]) -> Error {
    let [sender, receiver] = ranks();
    assert_eq!(size_of_val(sent), size_of_val(expected));
    sender.send(sent, 1, TAG).unwrap();
    receiver.recv(expected, 0, TAG).unwrap_err()
}

#[test]
fn as_many_bytes_of_another_type_are_a_mismatch() {
    let points = [Point::zeroed(); 2];
    for (error, parts) in [
        (error_of(&points, &mut [[0_u32; 2]; 3]), ["records of 12 bytes", "records of 8 bytes"]),
        (error_of(&points, &mut [0_u8; 24]), ["records of 12 bytes", "(24 x u8, tag 0)"]),
        (error_of(&[0_usize], &mut [0_isize]), ["u64", "i64"]),
        (error_of(&[0.0_f32], &mut [0_u32]), ["f32", "u32"]),
    ] {
        assert_eq!((error.kind(), error.culprit()), (ErrorKind::Mismatch, Some(0)), "{error}");
        assert!(parts.iter().all(|part| error.to_string().contains(part)), "{error}");
    }
}

#[test]
fn an_envelope_counts_records() {
    let [comm] = ranks();
    let points = [Point([1.0; 3]), Point([2.0; 3])];
    (0..3).for_each(|_| comm.send(&points, 0, TAG).unwrap());
    let probed = comm.probe(None, None).unwrap();
    assert_eq!((probed.len, probed.bytes()), (2, 24));
    assert_eq!(comm.recv_vec(None, None).unwrap(), (points.to_vec(), probed));
    let mut room = [Point::zeroed(); 3];
    assert_eq!(comm.recv_up_to(&mut room, 0, TAG).unwrap(), probed);
    assert_eq!(room, [points[0], points[1], Point::zeroed()]);

    assert_rejected(comm.recv_vec::<[u8; 4096]>(0, TAG), "output", &["4096"]);
    assert_eq!(comm.recv_vec::<[u32; 2]>(0, TAG).unwrap_err().kind(), ErrorKind::Mismatch);
}

#[test]
fn windows_and_every_kind_of_buffer_hold_records() {
    let [comm] = ranks();
    let (window, context) = (Window::new(&comm, 24).unwrap(), Context::new(&comm).unwrap());
    let mut points = HostBuffer::<Point>::zeroed(2).unwrap();
    points[1] = Point([1.0, 2.0, 3.0]);
    context.put(&points, window.at(0, 0)).unwrap();
    context.quiet().unwrap();
    let mut second = Point::zeroed();
    window.read(12, slice::from_mut(&mut second)).unwrap();
    assert_eq!(second, points[1]);

    let mut copy = DeviceBuffer::zeroed(comm::Device::CPU, 2).unwrap();
    comm.broadcast(&points, &mut copy, 0).unwrap();
    assert_eq!(copy.to_vec().unwrap(), *points);
}

#[test]
fn generic_code_needs_only_the_bound_that_it_would_name() {
    fn of_any_buffer<T>(
        comm: &Communicator,
        input: &impl Buffer<T>,
        output: &mut impl BufferMut<T>,
    ) {
        comm.all_reduce(input, output, Max).unwrap();
        comm.broadcast_in_place(output, 0).unwrap();
    }
    fn of_any_element<T: Element>(comm: &Communicator, mut value: T) -> T {
        comm.all_reduce_in_place(&mut [value], Max).unwrap();
        comm.all_reduce_in_place(&mut value, Max).unwrap();
        value
    }
    on_ranks(2, |comm| {
        let mut greatest = vec![0];
        of_any_buffer(comm, &[comm.rank()], &mut greatest);
        assert_eq!((greatest[0], of_any_element(comm, comm.rank() as f32)), (1, 1.0));
    });
}

#[test]
fn a_gather_into_a_vec_is_one_collective_that_matches_no_other() {
    on_one_rank_at_a_time(|comm| assert_rejected(comm.gather_vec(&[1], 3), "root", &["3"]));
    on_ranks(2, |comm| {
        assert_eq!(comm.all_gather_vec(&[comm.rank() == 1]).unwrap().0, [false, true]);
        assert_eq!(comm.completed(), 1);
        let outcome = match comm.rank() {
            0 => comm.all_gather_vec(&[1_u64]).map(drop),
            _ => comm.all_gather(&u64::MAX, &mut [0; 2]),
        };
        let error = outcome.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Mismatch, "{error}");
        assert!(error.to_string().contains("gather into a Vec"), "{error}");
    });
}
