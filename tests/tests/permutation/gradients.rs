//! The backward forms against finite differences of the loss `dot(output, grad)`.

use comm::permute::{self, Shape};
use fastrand::Rng;

use crate::examples::{MAP, TOPK_IDX};

const HIDDEN: usize = 5;

fn draw(len: usize) -> Vec<f64> {
    let mut rng = Rng::with_seed(len as u64);
    (0..len).map(|_| f64::from(rng.f32()) - 0.5).collect()
}

#[track_caller]
fn assert_gradient(found: &[f64], at: &[f64], grad: &[f64], forward: impl Fn(&[f64], &mut [f64])) {
    const STEP: f64 = 1.0 / 64.0;
    for (index, found) in found.iter().enumerate() {
        let loss = |step| {
            let (mut input, mut output) = (at.to_vec(), vec![0.0; grad.len()]);
            input[index] += step;
            forward(&input, &mut output);
            output.iter().zip(grad).map(|(value, grad)| value * grad).sum::<f64>()
        };
        let slope = (loss(STEP) - loss(-STEP)) / (2.0 * STEP);
        assert!((slope - found).abs() < 1e-5, "{found} at {index}, but the slope is {slope}");
    }
}

fn narrow(probs: &[f64]) -> Vec<f32> {
    probs.iter().map(|&prob| prob as f32).collect()
}

/// Tries the padded form if there are `pads`.
fn check(map: &[i32], pads: &[i32], shape: Shape, rows: usize, cells: usize) {
    macro_rules! run {
        ($task:expr) => {
            if pads.is_empty() { $task.run().unwrap() } else { $task.padded(pads).run().unwrap() }
        };
    }
    let (tokens, rows, probs) = (draw(4 * HIDDEN), draw(rows * HIDDEN), draw(cells));
    let there = |from: &[f64], to: &mut [f64]| run!(permute::permute(from, map, shape, to));
    let back = |from: &[f64], to: &mut [f64]| run!(permute::unpermute(from, map, shape, to));
    let (mut tokens_grad, mut rows_grad) = (tokens.clone(), rows.clone());
    back(&rows, &mut tokens_grad);
    assert_gradient(&tokens_grad, &tokens, &rows, there);
    there(&tokens, &mut rows_grad);
    assert_gradient(&rows_grad, &rows, &tokens, back);

    let merge = |rows: &[f64], probs: &[f64], to: &mut [f64]| {
        let probs = narrow(probs);
        run!(permute::unpermute(rows, map, shape, to).merging_probs(&probs));
    };
    let (weights, mut probs_grad) = (narrow(&probs), narrow(&probs));
    run!(permute::unpermute_backward(
        &tokens,
        &rows,
        map,
        &weights,
        shape,
        &mut rows_grad,
        &mut probs_grad
    ));
    assert_gradient(&rows_grad, &rows, &tokens, |rows, to| merge(rows, &probs, to));
    let probs_grad = Vec::from_iter(probs_grad.into_iter().map(f64::from));
    assert_gradient(&probs_grad, &probs, &tokens, |probs, to| merge(&rows, probs, to));
}

#[test]
fn with_a_row_id_map() {
    check(&MAP, &[], Shape::masked(4, 3, 6, HIDDEN), 6, 12);
    check(&MAP, &[0, 0, 1], Shape::masked(4, 3, 8, HIDDEN), 8, 12);
}

#[test]
fn with_an_index_map_that_cuts_a_selection_off() {
    let mut map = [0; 8];
    permute::index_map(&TOPK_IDX, 4, 2, 3, 5, &mut map).run().unwrap();
    check(&map, &[], Shape::indexed(4, 2, 5, HIDDEN), 5, 8);
}

#[test]
fn of_sorted_chunks() {
    let (map, grad, mut found) = ([4, 5, 0, 1, 2, 3], draw(6 * HIDDEN), vec![0.0; 6 * HIDDEN]);
    permute::unsort_chunks(&grad, &map, 6, HIDDEN, &mut found).run().unwrap();
    let sort = |from: &[f64], to: &mut [f64]| {
        permute::sort_chunks(from, &map, 6, HIDDEN, to).run().unwrap()
    };
    assert_gradient(&found, &grad, &grad, sort);
}
