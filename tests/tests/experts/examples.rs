//! One small layer, with every number written out. A token is the row [v, 10v].

use comm::experts::{ExpertGroup, GroupConfig, Layer, Plan};
use comm::{Communicator, DataType, HostBuffer};
use iccl_tests::as_rank;

use crate::run;

const TOPK_IDX: [[i32; 6]; 2] = [[0, 2, 1, 0, 3, -1], [2, 0, 3, 2, -1, -1]];
const WEIGHTS: [[f32; 6]; 2] =
    [[0.75, 0.25, 0.5, 0.5, 1.0, 0.5], [0.25, 0.75, 0.75, 0.25, 0.5, 0.5]];

fn config() -> GroupConfig {
    GroupConfig::new(4, 3, 2, DataType::F32)
}

fn rows(values: &[f32]) -> Vec<f32> {
    values.iter().flat_map(|&v| [v, 10.0 * v]).collect()
}

struct Forward {
    rank: usize,
    group: ExpertGroup,
    plan: Plan,
    /// The selections of each expert, its rows, and the total.
    counts: ([i64; 2], [i32; 2], i64),
    recv_tokens: Vec<f32>,
    recv_weights: Vec<f32>,
    /// What each row's expert multiplies by.
    factors: Vec<f32>,
    expert_out: HostBuffer<f32>,
    result: [f32; 6],
}

fn forward(config: GroupConfig, alignment: usize) -> Forward {
    let comm = Communicator::world().unwrap();
    let (rank, mut group) = (comm.rank(), ExpertGroup::new(&comm, config).unwrap());
    let mut plan = group.plan(Layer::new(2).alignment(alignment)).unwrap();
    let (mut selected, mut padded, mut total) = ([0; 2], [0; 2], [0]);
    let prepare = group.prepare(&mut plan, &TOPK_IDX[rank], 3, &mut padded);
    prepare.unpadded(&mut selected).total(&mut total).run().unwrap();

    let tokens = rows(&[[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]][rank]);
    let (mut recv_tokens, mut recv_weights) =
        (vec![f32::NAN; 2 * plan.rows()], vec![f32::NAN; plan.rows()]);
    let dispatch = group.dispatch(&plan, &tokens, &mut recv_tokens);
    dispatch.weights(&WEIGHTS[rank], &mut recv_weights).run().unwrap();

    let factor = |row| (2 * rank + 1 + usize::from(row >= padded[0] as usize)) as f32;
    let factors = Vec::from_iter((0..plan.rows()).map(factor));
    let (mut expert_out, mut result) =
        (HostBuffer::zeroed(recv_tokens.len()).unwrap(), [f32::NAN; 6]);
    for (at, value) in expert_out.iter_mut().enumerate() {
        *value = recv_tokens[at] * factors[at / 2] * recv_weights[at / 2];
    }
    group.combine(&plan, &expert_out, &mut result).run().unwrap();
    let counts = (selected, padded, total[0]);
    Forward { rank, group, plan, counts, recv_tokens, recv_weights, factors, expert_out, result }
}

#[test]
fn forward_and_backward() {
    let program = as_rank(|| {
        for config in
            [config().capacity(8), config().capacity(8).zero_copy(true), config().top_k(2)]
        {
            let it = forward(config, 2);
            let Forward { rank, mut group, plan, recv_tokens, recv_weights, factors, .. } = it;
            assert_eq!(it.counts, ([[3, 1], [3, 2]][rank], [4, 2], 6));
            let received = [[1.0, 2.0, 4.0, 0.0, 2.0, 0.0], [1.0, 4.0, 5.0, 0.0, 3.0, 5.0]];
            assert_eq!(recv_tokens[..12], rows(&received[rank]));
            let weights = [[0.75, 0.5, 0.75, 0.0, 0.5, 0.0], [0.25, 0.25, 0.25, 0.0, 1.0, 0.75]];
            assert_eq!(recv_weights[..6], weights[rank]);
            let made = [[0.75, 1.0, 3.0, 0.0, 2.0, 0.0], [0.75, 3.0, 3.75, 0.0, 12.0, 15.0]];
            assert_eq!(it.expert_out[..12], rows(&made[rank]));
            assert_eq!(it.result[..], rows(&[[1.5, 3.0, 12.0], [6.0, 18.75, 0.0]][rank]));

            let mut grad_out = vec![f32::NAN; 2 * plan.rows()];
            group.combine_bwd(&plan, &[1.0_f32, 0.0].repeat(3), &mut grad_out).run().unwrap();
            let firsts = |values: &[f32]| Vec::from_iter(values.iter().copied().step_by(2));
            let ones = [[1.0, 1.0, 1.0, 0.0, 1.0, 0.0], [1.0, 1.0, 1.0, 0.0, 1.0, 1.0]];
            assert_eq!(firsts(&grad_out[..12]), ones[rank]);
            let grad = Vec::from_iter(
                (0..grad_out.len()).map(|at| grad_out[at] * factors[at / 2] * recv_weights[at / 2]),
            );
            let grad_weights = Vec::from_iter(
                (0..plan.rows()).map(|row| grad_out[2 * row] * factors[row] * recv_tokens[2 * row]),
            );
            let (mut grad_tokens, mut grad_topk) = ([f32::NAN; 6], [f32::NAN; 6]);
            let backward = group.dispatch_bwd(&plan, &grad, &mut grad_tokens);
            backward.weights(&grad_weights, &mut grad_topk).run().unwrap();
            assert_eq!(firsts(&grad_tokens), [[1.5, 1.5, 4.0], [1.5, 3.75, 0.0]][rank]);
            assert_eq!(
                grad_topk,
                [[1.0, 3.0, 4.0, 2.0, 12.0, 0.0], [12.0, 4.0, 20.0, 15.0, 0.0, 0.0]][rank]
            );
        }
    });
    run(2, &program);
}

#[test]
fn without_padding() {
    let program = as_rank(|| {
        let Forward { rank, counts, recv_tokens, .. } = forward(config().capacity(8), 1);
        assert_eq!((counts.1, counts.2), [([3, 1], 4), ([3, 2], 5)][rank]);
        assert!(
            recv_tokens
                .starts_with(&rows([&[1.0, 2.0, 4.0, 2.0][..], &[1.0, 4.0, 5.0, 3.0, 5.0]][rank]))
        );
    });
    run(2, &program);
}

#[test]
fn dropping_takes_from_the_last_experts() {
    let program = as_rank(|| {
        let Forward { rank, counts, result, .. } =
            forward(config().capacity(5).drop_on_overflow(true), 2);
        assert_eq!((counts.1, counts.2), ([4, 1], 6));
        assert_eq!(result[..], rows(&[[1.5, 3.0, 12.0], [6.0, 3.75, 0.0]][rank]));
    });
    run(2, &program);
}
