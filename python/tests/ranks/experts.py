"""Dispatch and combine give what a dense layer with all experts gives, and the same gradients."""

import infiniccl.torch
import pytest
import torch
import torch.distributed as dist
from place import DEVICE, RANK, SIZE, same, zeros

EXPERTS, HIDDEN, TOP_K = 2 * SIZE, 8, 2
# The last rank has no tokens.
TOKENS = [5, 7, 3][: SIZE - 1] + [0]


def problem():
    """All ranks' tokens, selections and weights, and all experts' matrices."""
    random, tokens = torch.Generator().manual_seed(1), sum(TOKENS)
    topk_idx = torch.rand(tokens, EXPERTS, generator=random).topk(TOP_K).indices
    topk_idx[0, 1] = -1
    shapes = (tokens, HIDDEN), (tokens, TOP_K), (EXPERTS, HIDDEN, HIDDEN)
    return topk_idx, *(torch.rand(shape, generator=random).requires_grad_() for shape in shapes)


def mine(tensor, counts=TOKENS):
    return tensor.detach().split(counts)[RANK].to(DEVICE)


def compare_layer(weighs_at_home, alignment=1, **options):
    topk_idx, *leaves = problem()
    x, weights, matrices = leaves
    made = torch.einsum("th,tkho->tko", x, matrices[topk_idx]).tanh()
    expected = (made * (weights * (topk_idx >= 0)).unsqueeze(2)).sum(1)
    expected.square().sum().backward()

    shares = TOKENS, TOKENS, 2
    x, weights, matrices = ours = [mine(*it).requires_grad_() for it in zip(leaves, shares)]
    group = infiniccl.torch.ExpertGroup(EXPERTS, 8, HIDDEN, TOP_K, torch.float32, **options)
    plan = group.prepare(mine(topk_idx), alignment=alignment)
    rows, row_weights, _ = plan.dispatch(x, None if weighs_at_home else weights)
    same(plan.counts, mine(topk_idx[topk_idx >= 0].bincount(minlength=EXPERTS), 2))
    first = int(plan.rows_per_expert[0])
    made = torch.cat([rows[:first] @ matrices[0], rows[first:] @ matrices[1]]).tanh()
    if weighs_at_home:
        result = plan.combine(made, weights)
    else:
        result = plan.combine(made * row_weights.unsqueeze(1))
    torch.testing.assert_close(result, mine(expected))
    # The graph keeps its plan, so another must not take its memory.
    del plan
    group.prepare(mine(topk_idx).flip(0), alignment=alignment)
    result.square().sum().backward()
    for actual, leaf, share in zip(ours, leaves, shares):
        torch.testing.assert_close(actual.grad, mine(leaf.grad, share), rtol=1e-4, atol=1e-5)


def check_weights_that_experts_apply():
    compare_layer(weighs_at_home=False)
    compare_layer(weighs_at_home=False, alignment=4, capacity=64)


def check_weights_that_combine_applies():
    compare_layer(weighs_at_home=True)
    compare_layer(weighs_at_home=True, alignment=4, capacity=64)


def check_narrow_tokens_carry_their_scales_and_their_weights_a_gradient():
    group = infiniccl.torch.ExpertGroup(SIZE, 1, HIDDEN, 1, torch.bfloat16)
    plan = group.prepare(torch.tensor([[SIZE - 1 - RANK]], device=DEVICE))
    weights = zeros(1, 1).requires_grad_()
    received = plan.dispatch(zeros(1, HIDDEN, dtype=torch.int8) + RANK, weights, zeros(1, 2) + RANK)
    same(received.tokens, zeros(1, HIDDEN, dtype=torch.int8) + SIZE - 1 - RANK)
    same(received.scales, zeros(1, 2) + SIZE - 1 - RANK)
    (RANK * received.weights).sum().backward()
    same(weights.grad, zeros(1, 1) + SIZE - 1 - RANK)


def check_bad_input_leaves_the_group_usable():
    group = infiniccl.torch.ExpertGroup(SIZE, 2, HIDDEN, 1, torch.float32)
    topk_idx, x = zeros(2, 1, dtype=torch.int32), zeros(2, HIDDEN) + RANK
    plan = group.prepare(topk_idx)
    for argument, call in [
        ("topk_idx", lambda: group.prepare(topk_idx.float())),
        ("topk_idx", lambda: group.prepare(topk_idx.repeat(2, 1))),
        ("top_k", lambda: group.prepare(topk_idx.repeat(1, 2))),
        ("alignment", lambda: group.prepare(topk_idx, alignment=3)),
        ("tokens", lambda: plan.dispatch(x[:1])),
        ("tokens", lambda: plan.dispatch(x.double())),
        ("tokens", lambda: plan.dispatch(x.to("meta"))),
        ("topk_weights", lambda: plan.dispatch(x, x)),
        ("scales", lambda: plan.dispatch(x, scales=x.double())),
        ("rows", lambda: plan.combine(zeros(plan.rows, HIDDEN).int())),
    ]:
        with pytest.raises(infiniccl.InvalidArgument, match=f"^`{argument}`"):
            call()
    same(plan.combine(plan.dispatch(x).tokens), x)
    with pytest.raises(infiniccl.InvalidArgument, match="`group`"):
        infiniccl.torch.ExpertGroup(SIZE, 2, 1, 1, x.dtype, group=dist.new_group(backend="gloo"))
