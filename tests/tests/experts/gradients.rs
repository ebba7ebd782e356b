//! The backward steps against finite differences of the forward ones.

use comm::experts::{ExpertGroup, GroupConfig, Layer};
use comm::{Communicator, DataType, ReduceOp};
use iccl_tests::as_rank;

use crate::run;

const TOKENS: usize = 4;
const HIDDEN: usize = 3;
/// Too few for all selections, so some are dropped.
const ROWS: usize = 7;

/// The loss of all ranks, and its gradients here. Expert e is `sin((e + 1) x)`.
fn layer(comm: &Communicator, tokens: &[f64], weights: &[f32]) -> (f64, Vec<f64>, Vec<f32>) {
    let config = GroupConfig::new(6, TOKENS, HIDDEN, DataType::F64).capacity(ROWS);
    let mut group = ExpertGroup::new(comm, config.drop_on_overflow(true)).unwrap();
    let (mut plan, mut counts) = (group.plan(Layer::new(2).alignment(2)).unwrap(), [0; 2]);
    let topk_idx = [0, 1, 5, 2 + comm.rank() as i32, -1, 1, 4, 0];
    group.prepare(&mut plan, &topk_idx, TOKENS, &mut counts).run().unwrap();
    let (mut rows, mut row_weights) = ([0.0; ROWS * HIDDEN], [0.0_f32; ROWS]);
    group.dispatch(&plan, tokens, &mut rows).weights(weights, &mut row_weights).run().unwrap();
    let factor = |at| (2 * comm.rank() + 1 + usize::from(at / HIDDEN >= counts[0] as usize)) as f64;
    let weight = |at: usize| f64::from(row_weights[at / HIDDEN]);
    let made = Vec::from_iter((0..rows.len()).map(|at| weight(at) * (factor(at) * rows[at]).sin()));
    let mut result = [0.0; TOKENS * HIDDEN];
    group.combine(&plan, &made, &mut result).run().unwrap();
    let mut loss = [result.iter().map(|it| it * it / 2.0).sum()];
    comm.all_reduce_in_place(&mut loss, ReduceOp::Sum).unwrap();

    let (mut grad, mut grad_row_weights) = ([0.0; ROWS * HIDDEN], [0.0; ROWS]);
    group.combine_bwd(&plan, &result, &mut grad).run().unwrap();
    for (at, grad) in grad.iter_mut().enumerate() {
        grad_row_weights[at / HIDDEN] += (*grad * (factor(at) * rows[at]).sin()) as f32;
        *grad *= weight(at) * factor(at) * (factor(at) * rows[at]).cos();
    }
    let (mut grad_tokens, mut grad_weights) = (vec![0.0; tokens.len()], vec![0.0; weights.len()]);
    let backward = group.dispatch_bwd(&plan, &grad, &mut grad_tokens);
    backward.weights(&grad_row_weights, &mut grad_weights).run().unwrap();
    (loss[0], grad_tokens, grad_weights)
}

#[test]
fn gradients_agree_with_finite_differences() {
    let program = as_rank(|| {
        let comm = Communicator::world().unwrap();
        let mut rng = fastrand::Rng::with_seed(comm.rank() as u64);
        let tokens = Vec::from_iter((0..TOKENS * HIDDEN).map(|_| rng.f64()));
        let weights = Vec::from_iter((0..TOKENS * 2).map(|_| f32::from(rng.u8(1..)) / 256.0));
        let (_, grad_tokens, grad_weights) = layer(&comm, &tokens, &weights);
        let gradient =
            Vec::from_iter(grad_tokens.into_iter().chain(grad_weights.into_iter().map(f64::from)));
        assert!(gradient.iter().filter(|it| it.abs() > 1e-3).count() > 8);
        let step = 2_f64.powi(-16);
        for (owner, at) in (0..3).flat_map(|owner| (0..gradient.len()).map(move |at| (owner, at))) {
            let [above, below] = [step, -step].map(|step| {
                let (mut tokens, mut weights) = (tokens.clone(), weights.clone());
                match at.checked_sub(tokens.len()) {
                    _ if owner != comm.rank() => {}
                    Some(at) => weights[at] += step as f32,
                    None => tokens[at] += step,
                }
                layer(&comm, &tokens, &weights).0
            });
            let slope = (above - below) / (2.0 * step);
            assert!(owner != comm.rank() || (slope - gradient[at]).abs() < 1e-5, "{at}: {slope}");
        }
    });
    run(3, &program);
}
