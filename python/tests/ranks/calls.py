"""Every call of torch.distributed gives what it should."""

import functools
import operator

import torch
import torch.distributed as dist
from place import DEVICE, DEVICES, LEFT, RANK, RIGHT, SIZE, Skip, every, same, values, zeros
from torch.distributed import ReduceOp

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64]
REDUCTIONS = [
    (ReduceOp.SUM, operator.add),
    (ReduceOp.PRODUCT, operator.mul),
    (ReduceOp.MAX, torch.maximum),
    (ReduceOp.MIN, torch.minimum),
]
BITWISE = [
    (ReduceOp.BAND, operator.and_),
    (ReduceOp.BOR, operator.or_),
    (ReduceOp.BXOR, operator.xor),
]
ROOT = SIZE - 1


def strided(tensor):
    """The same elements, with gaps that must stay as they are."""
    return torch.stack([tensor, torch.ones_like(tensor)], -1)[..., 0]


def in_every_way(check):
    """Runs `check(lay_out, call)` on both layouts, with calls that block and that do not."""

    def blocking(function, *arguments, **options):
        function(*arguments, **options)

    def started(function, *arguments, **options):
        function(*arguments, async_op=True, **options).wait()

    def run():
        for lay_out in torch.clone, strided:
            for call in blocking, started:
                check(lay_out, call)

    return run


@in_every_way
def check_reductions_of_every_type_and_operator(lay_out, call):
    for dtype in FLOATS + INTEGERS:
        for op, combine in REDUCTIONS + (BITWISE if dtype in INTEGERS else []):
            expected, mine = functools.reduce(combine, every(6, dtype)), values(RANK, 6, dtype)
            call(dist.all_reduce, tensor := lay_out(mine), op)
            same(tensor, expected)
            call(dist.reduce, tensor := lay_out(mine), ROOT, op)
            same(tensor, expected if RANK == ROOT else mine)
            part = lay_out(zeros(6 // SIZE, dtype=dtype))
            call(dist.reduce_scatter_tensor, part, lay_out(mine), op)
            same(part, expected.chunk(SIZE)[RANK])


def check_averages_and_scaled_sums():
    dist.all_reduce(tensor := values(RANK), ReduceOp.AVG)
    torch.testing.assert_close(tensor, every().mean(0))
    for factor in 0.5, torch.tensor([0.5], device=DEVICE):
        part, whole = zeros(6 // SIZE), values(RANK)
        dist.reduce_scatter_tensor(part, whole, dist._make_nccl_premul_sum(factor))
        same((part, whole), (every().sum(0).chunk(SIZE)[RANK] / 2, values(RANK)))
        dist.all_reduce(whole, dist._make_nccl_premul_sum(factor))
        same(whole, every().sum(0) / 2)
    # bfloat16 lacks 257, so rounding the factor or its product would give 0.
    for factor in 257.0 - RANK, torch.tensor([257.0 - RANK], device=DEVICE):
        tensor = zeros(3, dtype=torch.bfloat16) + {0: 1, 1: -1}.get(RANK, 0)
        dist.all_reduce(tensor, dist._make_nccl_premul_sum(factor))
        same(tensor, zeros(3, dtype=torch.bfloat16) + 1)


def check_bools_reduce_as_on_gloo():
    gloo = dist.new_group(backend="gloo")
    flags = torch.tensor([True, RANK == 0, RANK > 0, False])
    for op, _ in REDUCTIONS + BITWISE:
        dist.all_reduce(theirs := flags.clone(), op, gloo)
        dist.all_reduce(ours := flags.to(DEVICE, copy=True), op)
        same(ours.cpu().view(torch.uint8), theirs.view(torch.uint8).clamp(max=1))


def check_transposed_tensors_keep_their_order_and_gaps_their_values():
    matrix = values(RANK).view(2, 3)
    dist.all_reduce(tensor := matrix.t().contiguous().t() if RANK == 0 else matrix.clone())
    same(tensor, every().sum(0).view(2, 3))
    dist.all_reduce(matrix[:, 1])
    same(matrix[:, ::2], values(RANK).view(2, 3)[:, ::2])


def check_complex_empty_scalar_and_trainable_tensors():
    dist.all_reduce(number := torch.tensor(1 + 2j, device=DEVICE))
    same(number, torch.tensor(SIZE * (1 + 2j), device=DEVICE))
    dist.all_gather_into_tensor(numbers := zeros(SIZE, dtype=number.dtype), number.view(1))
    same(numbers, number.expand(SIZE))
    for op in ReduceOp.SUM, ReduceOp.BOR:
        dist.all_reduce(zeros(0, 3, dtype=torch.int32), op)
    dist.all_gather([zeros(0) for _ in range(SIZE)], zeros(0))
    parameter = torch.nn.Parameter(strided(values(RANK)))
    dist.all_reduce(parameter)
    same(parameter.detach(), every().sum(0))
    with torch.inference_mode():
        inferred = strided(values(RANK))
    dist.all_reduce(inferred, async_op=True).get_future().wait()
    same(inferred, every().sum(0))


def check_sparse_gradients_are_averaged():
    embedding = torch.nn.Embedding(SIZE + 2, 2, sparse=True, device=DEVICE)
    model = torch.nn.parallel.DistributedDataParallel(embedding)
    (SIZE * model(torch.tensor([*range(RANK + 1), 0], device=DEVICE))).sum().backward()
    uses = torch.tensor([2 * SIZE, *range(SIZE - 1, 0, -1), 0, 0.0], device=DEVICE)
    same(embedding.weight.grad.to_dense(), uses.unsqueeze(1).expand(-1, 2))
    dist.all_reduce(tensor := (RANK * values(0)).to_sparse())
    same(tensor.to_dense(), sum(range(SIZE)) * values(0))


def check_float8_moves():
    for dtype in torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz:
        tensor = values(RANK).cpu().to(dtype).to(DEVICE)
        dist.broadcast(tensor, ROOT)
        same(tensor.cpu().float(), values(ROOT).cpu())


def check_float8_is_reduced_as_float32_and_saturates():
    """The first two ranks hold every pair of values."""
    pairs = torch.arange(1 << 16)
    bits = [((pairs >> 8 * (rank % 2)) * (rank | 1) % 256).to(torch.uint8) for rank in range(SIZE)]
    for dtype in torch.float8_e4m3fn, torch.float8_e5m2:
        inputs, most = [it.view(dtype) for it in bits], torch.finfo(dtype).max
        for op, combine in [*REDUCTIONS, (ReduceOp.AVG, operator.add)]:
            wide = functools.reduce(combine, [it.float() for it in inputs])
            wide /= torch.full_like(wide, SIZE if op == ReduceOp.AVG else 1)
            stays = wide.isinf() & (dtype == torch.float8_e5m2)
            expected = torch.where(stays, wide, wide.clamp(-most, most)).to(dtype).float()
            dist.all_reduce(tensor := inputs[RANK].to(DEVICE, copy=True), op)
            actual = tensor.cpu().float()
            torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def check_a_large_tensor_and_one_on_the_host():
    dist.all_reduce(tensor := values(RANK, 5_000_001))
    same(tensor, every(5_000_001).sum(0))
    dist.all_reduce(tensor := values(RANK).cpu())
    same(tensor, every().sum(0).cpu())
    dist.all_to_all_single(tensor, values(RANK).cpu(), *[[6 // SIZE] * SIZE] * 2)
    same(tensor, every().chunk(SIZE, 1)[RANK].flatten().cpu())


@in_every_way
def check_broadcast_gather_and_scatter(lay_out, call):
    for dtype in torch.float32, torch.bool:
        call(dist.broadcast, tensor := lay_out(values(RANK).gt(2).to(dtype)), ROOT)
        same(tensor, values(ROOT).gt(2).to(dtype))
    blocks = [lay_out(zeros(6)) for _ in range(SIZE)] if RANK == ROOT else None
    call(dist.gather, lay_out(values(RANK)), blocks, ROOT)
    if blocks:
        same(torch.stack(blocks), every())
    call(dist.scatter, tensor := lay_out(zeros(6)), blocks, ROOT)
    same(tensor, values(RANK))


def check_gather_into_one_tensor():
    if torch.__version__ < "2.16":
        raise Skip("needs torch 2.16")
    whole = zeros(SIZE, 6) if RANK == ROOT else None
    dist.gather_single(values(RANK), whole, ROOT)
    same(whole, every() if RANK == ROOT else None)


@in_every_way
def check_all_gather_and_reduce_scatter(lay_out, call):
    call(dist.all_gather_into_tensor, whole := lay_out(zeros(SIZE, 6)), lay_out(values(RANK)))
    same(whole, every())
    call(dist.reduce_scatter_tensor, whole[RANK], whole)
    call(dist.all_gather_into_tensor, whole, whole[RANK])
    same(whole, SIZE * every())
    for counts in [2] * SIZE, range(SIZE):
        blocks = [lay_out(zeros(count, dtype=torch.int64)) for count in counts]
        mine = values(RANK, counts[RANK], torch.int64)
        call(dist.all_gather, blocks, lay_out(mine))
        same(blocks, [values(rank, count, torch.int64) for rank, count in enumerate(counts)])
        for op, factor in (ReduceOp.SUM, SIZE), (ReduceOp.BOR, 1):
            call(dist.reduce_scatter, part := lay_out(0 * mine), blocks, op)
            same(part, factor * mine)


@in_every_way
def check_all_to_all(lay_out, call):
    call(dist.all_to_all_single, output := lay_out(zeros(6)), lay_out(values(RANK)))
    same(output, every().chunk(SIZE, 1)[RANK].flatten())
    # Rank r gets r rows of 2 from each.
    sent = [lay_out(zeros(rank, 2) + 10 * RANK + rank) for rank in range(SIZE)]
    expected = [zeros(RANK, 2) + 10 * rank + RANK for rank in range(SIZE)]
    call(dist.all_to_all, received := [lay_out(0 * it) for it in expected], sent)
    same(received, expected)
    output, splits = lay_out(zeros(SIZE * RANK, 2)), ([RANK] * SIZE, list(range(SIZE)))
    call(dist.all_to_all_single, output, lay_out(torch.cat(sent)), *splits)
    same(output, torch.cat(expected))


def check_messages_match_by_tag_and_tell_their_sender():
    works = [dist.isend(strided(values(RANK + tag)), RIGHT, tag=tag) for tag in (0, 1)]
    tensor = strided(zeros(6))
    assert dist.recv(tensor, tag=1) == LEFT
    same(tensor, values(LEFT + 1))
    dist.recv(tensor, LEFT)
    same(tensor, values(LEFT))
    assert all(work.wait() for work in works)


def check_large_messages_cross_in_either_order():
    for step in 1, -1:
        tensor = zeros(1 << 20)
        send = dist.P2POp(dist.isend, values(RANK, 1 << 20), RIGHT)
        for work in dist.batch_isend_irecv([send, dist.P2POp(dist.irecv, tensor, LEFT)][::step]):
            work.wait()
        same(tensor, values(LEFT, 1 << 20))


def check_coalesced_calls():
    first, second, received = values(RANK), values(RANK, 3), zeros(1 << 20)
    with dist._coalescing_manager():
        dist.all_reduce(first)
        dist.all_reduce(second)
    same((first, second), (every().sum(0), every(3).sum(0)))
    with dist._coalescing_manager(device=DEVICE, async_ops=True) as batch:
        dist.irecv(received, LEFT)
        dist.isend(values(RANK, 1 << 20), RIGHT)
    batch.wait()
    same(received, values(LEFT, 1 << 20))


def check_objects():
    dist.all_gather_object(all_ranks := [None] * SIZE, {"rank": "x" * RANK})
    assert all_ranks == [{"rank": "x" * rank} for rank in range(SIZE)]
    dist.broadcast_object_list(one := [RANK], ROOT)
    assert one == [ROOT]
    dist.gather_object(RANK, gathered := [None] * SIZE if RANK == 0 else None)
    dist.scatter_object_list(one, gathered)
    assert one == [RANK]


def check_subgroups_use_global_ranks():
    members = list(range(1, SIZE))
    group = dist.new_group(members)
    if RANK in members:
        dist.broadcast(tensor := values(RANK), ROOT, group)
        dist.all_reduce(tensor, group=group)
        same(tensor, len(members) * values(ROOT))
        dist.destroy_process_group(group)


def check_a_group_that_is_bound_to_a_device():
    if "cpu" in DEVICES:
        raise Skip("needs a GPU on every rank")
    group = dist.new_group(device_id=torch.device("cuda", 0))
    dist.all_reduce(tensor := values(RANK), group=group)
    same(tensor, every().sum(0))


def check_split_group():
    if torch.__version__ < "2.15":
        raise Skip("needs torch 2.15")
    group = dist.split_group(split_ranks=[[0], list(range(1, SIZE))])
    dist.all_reduce(tensor := values(RANK), group=group)
    same(tensor, every()[1:].sum(0) if RANK else values(0))


def check_functional_collectives_and_dtensor():
    import torch.distributed._functional_collectives as functional
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    world = dist.group.WORLD
    same(functional.all_reduce(values(RANK), "sum", world) + 0, every().sum(0))
    same(functional.all_gather_tensor(values(RANK), 0, world) + 0, every().flatten())
    part = functional.reduce_scatter_tensor(values(RANK), "sum", 0, world)
    same(part + 0, every().sum(0).chunk(SIZE)[RANK])
    swapped = functional.all_to_all_single(values(RANK), None, None, world)
    same(swapped + 0, every().chunk(SIZE, 1)[RANK].flatten())
    if len(set(DEVICES)) == 1:
        mesh = DeviceMesh.from_group(world, DEVICE.type)
        sharded = distribute_tensor(values(RANK, 7), mesh, [Shard(0)])
        same(sharded.redistribute(mesh, [Replicate()]).to_local() + 0, values(0, 7))


def check_a_compiled_collective():
    import torch.distributed._functional_collectives as functional

    @torch.compile(backend="aot_eager", fullgraph=True)
    def twice_the_sum(tensor):
        return 2 * functional.all_reduce(tensor, "sum", dist.group.WORLD)

    same(twice_the_sum(values(RANK)), 2 * every().sum(0))
