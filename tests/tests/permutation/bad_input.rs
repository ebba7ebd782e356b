//! Which arguments are rejected, under which name, and that nothing is written when they are.

use std::ptr::null_mut;

use comm::permute::{self, Shape};
use comm::{DataType, ErrorKind, RawBuffer, Untyped, f8e4m3};
use iccl_tests::permutation::{EDITS, Edited};

use crate::examples::{MAP, TOPK_IDX, X};

#[track_caller]
fn assert_rejected(outcome: comm::Result<()>, argument: &str, words: &str) {
    let error = outcome.expect_err("it is refused");
    assert_eq!(
        (error.kind(), error.argument()),
        (ErrorKind::InvalidArgument, Some(argument)),
        "{error}"
    );
    assert!(error.to_string().contains(words), "{error}");
}

#[test]
fn small_buffers_and_wrong_types() {
    let (shape, rows) = (Shape::masked(4, 3, 6, 1), &mut [9.0; 6]);
    assert_rejected(
        permute::permute(&X[1..], &MAP, shape, rows).run(),
        "input",
        "has 3 elements, but needs 4",
    );
    assert_rejected(permute::permute(&X, &MAP[1..], shape, rows).run(), "map", "needs 28");
    assert_rejected(permute::permute(&X, &MAP, shape, &mut rows[1..]).run(), "output", "needs 6");
    assert_rejected(
        permute::permute(&X, &MAP, shape, rows).padded(&[0]).run(),
        "pad_offsets",
        "needs 3",
    );
    assert_rejected(
        permute::permute(&X, &[0_i64; 28], shape, rows).run(),
        "map",
        "holds i64, but must hold i32",
    );
    let task = permute::permute(&X, &MAP, shape, rows);
    assert_rejected(task.probs(&[1.0_f64; 12], &mut [0.0_f32; 6]).run(), "probs", "must hold f32");
    let task = permute::permute(&X, &MAP, shape, rows);
    assert_rejected(task.scales(&[1_u8; 8], 2, &mut [0; 11]).run(), "permuted_scales", "needs 12");
    assert_rejected(
        permute::unpermute(&[0_u8; 6], &MAP, shape, &mut [0; 4]).run(),
        "input",
        "f16, bf16",
    );
    assert_rejected(
        permute::unpermute(&[f8e4m3::MAX; 6], &MAP, shape, &mut [f8e4m3::MAX; 4]).run(),
        "input",
        "holds f8e4m3, but must hold f16",
    );
    let [input, mut output] =
        [DataType::F16, DataType::Bf16].map(|it| Untyped::new([0_u8; 12], it).unwrap());
    assert_rejected(
        permute::permute(&input, &MAP, shape, &mut output).run(),
        "output",
        "must hold f16",
    );
    assert_eq!(*rows, [9.0; 6]);
}

#[test]
fn sizes_that_are_too_large() {
    let permute = |shape| permute::permute(&X, &MAP, shape, &mut [0.0; 6]).run();
    assert_rejected(permute(Shape::masked(usize::MAX, 3, 6, 1)), "tokens", "at most");
    assert_rejected(permute(Shape::masked(1 << 30, 3, 6, 0)), "tokens", "times `experts`");
    assert_rejected(permute(Shape::masked(0, 1 << 30, 6, 1)), "experts", "at most");
    assert_rejected(permute(Shape::indexed(4, 2, usize::MAX, 1)), "rows", "at most");
    assert_rejected(permute(Shape::indexed(4, 2, 6, usize::MAX)), "hidden", "at most");
}

#[test]
fn null_and_overlapping_buffers() {
    let mut memory = [0.0_f32; 16];
    let first = memory.as_mut_ptr();
    // SAFETY: the calls that accept these use elements of `memory` that lie apart.
    let raw = |address: *mut f32| unsafe { RawBuffer::new(address.cast(), 6, DataType::F32) };
    let (at, shape) = (|start| raw(first.wrapping_add(start)), Shape::masked(4, 3, 6, 1));
    assert_rejected(
        permute::permute(&raw(null_mut()), &MAP, shape, &mut at(4)).run(),
        "input",
        "is null",
    );
    assert_rejected(
        permute::permute(&at(0), &MAP, shape, &mut at(3)).run(),
        "output",
        "overlaps `input`",
    );
    let both =
        permute::permute(&at(0), &MAP, shape, &mut at(4)).probs(&[1.0_f32; 12], &mut at(9)).run();
    assert_rejected(both, "output", "overlaps `permuted_probs`");
    permute::permute(&at(0), &MAP, shape, &mut at(4)).run().unwrap();
}

#[test]
fn wrong_maps() {
    let (shape, rows, tokens) = (Shape::masked(4, 3, 6, 1), &mut [9.0; 6], &mut [9.0; 4]);
    let entries = [
        (0, 6, "row 6"),
        (0, -1, "row -1"),
        (21, 3, "row 3, which is taken"),
        (3, 3, "expert 3"),
        (3, 0, "expert 0 twice"),
        (6, 4, "4 experts"),
        (27, i32::MIN, "experts"),
    ];
    for (at, value, words) in entries {
        let (mut map, probs) = (MAP, &mut [9.0_f32; 12]);
        map[at] = value;
        assert_rejected(permute::permute(&X, &map, shape, rows).run(), "map", words);
        assert_rejected(permute::unpermute(rows, &map, shape, tokens).run(), "map", words);
        let backward =
            permute::unpermute_backward(&X, &[0.0; 6], &map, &[0.0_f32; 12], shape, rows, probs);
        assert_rejected(backward.run(), "map", words);
    }
    assert_rejected(
        permute::permute(&X, &MAP, shape, rows).padded(&[0, 0, 1]).run(),
        "map",
        "`pad_offsets`",
    );
    assert_rejected(
        permute::permute(&X, &MAP, shape, rows).padded(&[0, 1, 0]).run(),
        "pad_offsets",
        "never fall",
    );
    let shape = Shape::indexed(4, 1, 6, 1);
    assert_rejected(permute::permute(&X, &[0, -2, 1, 2], shape, rows).run(), "map", "row -2");
    assert_rejected(
        permute::permute(&X, &[0, 1, 2, 3], shape, rows).padded(&[0]).run(),
        "pad_offsets",
        "row id map",
    );
    assert_rejected(
        permute::sort_chunks(&X, &[0, 1, 1, 2], 4, 1, rows).run(),
        "map",
        "permutation",
    );
    assert_rejected(
        permute::unsort_chunks(&X, &[0, 1, 4, 2], 4, 1, rows).run(),
        "map",
        "permutation",
    );
    assert_eq!((*rows, *tokens), ([9.0; 6], [9.0; 4]));
}

#[test]
fn wrong_indices() {
    let map = &mut [9; 8];
    assert_rejected(permute::index_map(&TOPK_IDX, 4, 2, 2, 6, map).run(), "topk_idx", "has 2 at 0");
    assert_rejected(permute::index_map(&[-2], 1, 1, 2, 6, map).run(), "topk_idx", "has -2");
    assert_rejected(
        permute::chunk_map(&[2, -1], &[1, 0], 2, 6, map).run(),
        "split_sizes",
        "has -1",
    );
    assert_rejected(
        permute::chunk_map(&[2, 5], &[1, 0], 2, 6, map).run(),
        "split_sizes",
        "4 of the 6",
    );
    for order in [[1, 1], [0, 2], [-1, 0]] {
        assert_rejected(
            permute::chunk_map(&[2, 4], &order, 2, 6, map).run(),
            "sorted_idx",
            "permutation",
        );
    }
    assert_eq!(*map, [9; 8]);
}

/// `iccl-permute` checks that a GPU gives the CPU's answers for these.
#[test]
fn every_wrong_edit_is_rejected_and_no_other() {
    for edit in EDITS {
        let cases = Vec::from_iter(Edited::all(edit).take(5));
        assert_eq!(cases.len(), 5, "{} fits too few cases", edit.name);
        cases.iter().for_each(|it| assert_eq!(it.is_refused, edit.is_wrong, "{it}"));
    }
}
