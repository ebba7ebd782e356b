//! Four tokens and three experts, worked out in full.

use comm::bf16;
use comm::permute::{self, Shape};

pub(crate) const X: [f32; 4] = [10.0, 20.0, 30.0, 40.0];
pub(crate) const TOPK_IDX: [i32; 8] = [2, 0, 1, 2, -1, -1, 0, 2];
const PROBS: [f32; 12] = [0.75, 0.0, 0.25, 0.0, 0.5, 0.5, 0.0, 0.0, 0.0, 0.5, 0.0, 0.25];
const ROWS: [f32; 6] = [10.0, 40.0, 20.0, 10.0, 20.0, 40.0];
const ROW_PROBS: [f32; 6] = [0.75, 0.5, 0.5, 0.25, 0.5, 0.25];
#[rustfmt::skip]
pub(crate) const MAP: [i32; 28] = [
     3,  0, -1,   2,  0, -1,  2,
     4,  2, -1,   2,  1, -1,  2,
    -1, -1, -1,  -1, -1, -1,  0,
     5,  1, -1,   2,  0, -1,  2,
];

#[test]
fn the_row_id_map() {
    let mut map = [9; 28];
    permute::row_id_map(&PROBS.map(|prob| u8::from(prob > 0.0)), 4, 3, &mut map).run().unwrap();
    assert_eq!(map, MAP);
}

#[test]
fn there_and_back() {
    let (shape, mut rows, mut row_probs) = (Shape::masked(4, 3, 6, 1), [9.0; 6], [9.0_f32; 6]);
    permute::permute(&X, &MAP, shape, &mut rows).probs(&PROBS, &mut row_probs).run().unwrap();
    assert_eq!((rows, row_probs), (ROWS, ROW_PROBS));
    let (mut tokens, mut probs) = ([9.0; 4], [9.0_f32; 12]);
    permute::unpermute(&rows, &MAP, shape, &mut tokens)
        .probs(&row_probs, &mut probs)
        .run()
        .unwrap();
    assert_eq!((tokens, probs), ([20.0, 40.0, 0.0, 80.0], PROBS));
    permute::unpermute(&rows, &MAP, shape, &mut tokens).merging_probs(&PROBS).run().unwrap();
    assert_eq!(tokens, [10.0, 20.0, 0.0, 30.0]);
}

#[test]
fn a_probability_of_zero_gives_a_zero_row() {
    let (mut probs, mut rows) = (PROBS, [9.0; 6]);
    (probs[0], probs[2], probs[4]) = (0.0, -0.0, f32::from_bits(1));
    let task = permute::permute(&X, &MAP, Shape::masked(4, 3, 6, 1), &mut rows);
    task.probs(&probs, &mut [0.0_f32; 6]).run().unwrap();
    assert_eq!(rows, [0.0, 40.0, 20.0, 0.0, 20.0, 40.0]);
}

#[test]
fn padded_to_two() {
    let (shape, mut rows, mut tokens) = (Shape::masked(4, 3, 8, 1), [9.0; 8], [9.0; 4]);
    permute::permute(&X, &MAP, shape, &mut rows).padded(&[0, 0, 1]).run().unwrap();
    assert_eq!(rows, [10.0, 40.0, 20.0, 0.0, 10.0, 20.0, 40.0, 0.0]);
    permute::unpermute(&rows, &MAP, shape, &mut tokens).padded(&[0, 0, 1]).run().unwrap();
    assert_eq!(tokens, [20.0, 40.0, 0.0, 80.0]);
}

#[test]
fn the_index_form() {
    let mut map = [9; 8];
    for (rows, last) in [(5, -1), (8, 5), (6, 5)] {
        permute::index_map(&TOPK_IDX, 4, 2, 3, rows, &mut map).run().unwrap();
        assert_eq!(map, [3, 2, -1, 1, 0, 4, -1, last]);
    }
    let (shape, mut rows, mut tokens) = (Shape::indexed(4, 2, 6, 1), [9.0; 6], [9.0; 4]);
    let probs = [0.25_f32, 0.75, 0.5, 0.5, 0.0, 0.0, 0.5, 0.25];
    permute::permute(&X, &map, shape, &mut rows).run().unwrap();
    permute::unpermute(&rows, &map, shape, &mut tokens).merging_probs(&probs).run().unwrap();
    assert_eq!((rows, tokens), (ROWS, [10.0, 20.0, 0.0, 30.0]));
}

#[test]
fn a_sum_is_rounded_once() {
    let (rows, mut token) = ([256.0, 1.0, 1.0].map(bf16::from_f32), [bf16::ZERO]);
    permute::unpermute(&rows, &[0, 1, 2], Shape::indexed(1, 3, 3, 1), &mut token).run().unwrap();
    assert_eq!(token, [bf16::from_f32(258.0)]);
}

#[test]
fn chunks() {
    let (rows, [mut map, mut sorted, mut back]) = ([10, 20, 30, 40, 50, 60], [[9; 6]; 3]);
    permute::chunk_map(&[2, 1, 3], &[1, 2, 0], 3, 6, &mut map).run().unwrap();
    permute::sort_chunks(&rows, &map, 6, 1, &mut sorted).run().unwrap();
    permute::unsort_chunks(&sorted, &map, 6, 1, &mut back).run().unwrap();
    assert_eq!((map, sorted, back), ([4, 5, 0, 1, 2, 3], [30, 40, 50, 60, 10, 20], rows));
}
