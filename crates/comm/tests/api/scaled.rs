//! Scaled sums: their rounds, their place among other calls, and what is rejected.

use comm::ReduceOp::{Max, Sum};
use comm::{Blocks, DataType, ErrorKind, Scale, bf16, op};

use crate::harness::{assert_in_step, on_ranks};

#[test]
fn narrow_floats_are_rounded_once() {
    on_ranks(3, |comm| {
        // With the middle scale rounded to bf16, the sum would be 255.
        let scale = Scale::new([256.0, 1.0 + 1.0 / 256.0, -256.0_f32][comm.rank()]);
        let mut values = [bf16::from_f32(if comm.rank() == 1 { 255.0 } else { 1.0 })];
        comm.run(op::all_reduce_in_place(&mut values, Sum).scaled(scale)).unwrap();
        assert_eq!(values, [bf16::from_f32(256.0)]);
    });
}

#[test]
fn a_call_of_several_rounds_keeps_its_place_among_others() {
    const COUNT: usize = (4 << 20) / 8 + 5;
    on_ranks(2, |comm| {
        let (rank, scale) = (comm.rank(), Scale::new(2 + 3 * comm.rank() as u64));
        let input = Vec::from_iter(0..COUNT as u64);
        let blocks = Blocks::with_offsets(&[COUNT / 2 + 9, 4], &[7, 1]).unwrap();
        let (mut first, mut last) = ([1_u8], [2_u8]);
        let (mut whole, mut own) = (input.clone(), vec![0; blocks.ranges()[rank].len()]);
        let mut group = comm.group();
        group.add(op::all_reduce_in_place(&mut first, Sum)).unwrap();
        group.add(op::all_reduce_in_place(&mut whole, Sum).scaled(scale)).unwrap();
        group.add(op::reduce_scatter_v(&input, &blocks, &mut own, Sum).scaled(scale)).unwrap();
        group.add(op::all_reduce_in_place(&mut last, Sum)).unwrap();
        group.run().unwrap();
        assert_eq!((first, last), ([2], [4]));
        assert!(whole.iter().zip(&input).all(|(sum, element)| *sum == 7 * element));
        assert!(own == whole[blocks.ranges()[rank].clone()]);
        assert_in_step(comm);
    });
}

#[test]
fn a_scaled_sum_does_not_match_a_plain_one() {
    on_ranks(2, |comm| {
        let call = op::all_reduce_in_place([1.0_f32], Sum);
        let call = if comm.rank() == 0 { call.scaled(Scale::new(2.0_f32)) } else { call };
        let error = comm.run(call).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Mismatch, "{error}");
        let text = error.to_string();
        assert!(text.contains("f32, scaled sum)") && text.contains("f32, sum)"), "{text}");
    });
}

#[test]
fn a_scale_that_does_not_suit_its_call_is_rejected() {
    on_ranks(1, |comm| {
        let (one, half) = (Scale::new(1.0_f32), [bf16::ONE]);
        // SAFETY: the call is rejected, so nothing reads the address.
        let on_device = unsafe { Scale::on_device(half.as_ptr().cast(), DataType::Bf16) };
        let sum = |scale| comm.run(op::all_reduce_in_place(half, Sum).scaled(scale));
        for (outcome, words) in [
            (comm.run(op::all_reduce_in_place([1.0_f32], Max).scaled(one)), "but it is max"),
            (comm.run(op::broadcast_in_place([1.0_f32], 0).scaled(one)), "not a reduction"),
            (comm.run(op::all_reduce_in_place([1_i32], Sum).scaled(one)), "must be i32 for"),
            (sum(Scale::new(1.0_f64)), "is f64, but must be bf16 or f32"),
            (sum(on_device), "the buffers are in host memory"),
        ] {
            let error = outcome.unwrap_err();
            assert_eq!(error.argument(), Some("scale"));
            assert!(error.to_string().contains(words), "{error}");
        }
        assert_in_step(comm);
    });
}
