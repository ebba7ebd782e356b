"""Bad input is rejected by name, and does not use up a collective's sequence number."""

import infiniccl
import pytest
import torch
import torch.distributed as dist
from place import DEVICE, DEVICES, RANK, SIZE, every, same, values, zeros
from torch.distributed import ReduceOp


def assert_rejected(argument, cause, function, *arguments):
    if RANK == 0:
        with pytest.raises(
            infiniccl.InvalidArgument, match=f"^`{argument}` .*{cause}"
        ) as rejection:
            function(*arguments)
        assert rejection.value.argument == argument
    dist.all_reduce(tensor := values(RANK))
    same(tensor, every().sum(0))


def backend():
    """Returns the backend itself, since from 2.16 torch rejects some tensors before we see them."""
    return dist.group.WORLD._get_backend(DEVICE)


def check_types():
    assert_rejected("tensor", "float32.*'and'", dist.all_reduce, zeros(2), ReduceOp.BAND)
    assert_rejected(
        "tensor", "bool.*avg", dist.all_reduce, zeros(2, dtype=torch.bool), ReduceOp.AVG
    )
    unknown = zeros(2, dtype=torch.uint8).view(torch.float8_e5m2fnuz)
    assert_rejected("tensor", "float8_e5m2fnuz", dist.all_reduce, unknown)
    assert_rejected(
        "tensor", "bits8", dist.broadcast, zeros(2, dtype=torch.uint8).view(torch.bits8), 0
    )
    assert_rejected("op", "sparse", dist.all_reduce, zeros(2).to_sparse(), ReduceOp.MAX)
    assert_rejected("tensor", "sparse", backend().broadcast, [zeros(2).to_sparse()])
    whole = zeros(SIZE, dtype=torch.int32)
    assert_rejected("output_tensor", "int32.*float32", dist.all_gather_into_tensor, whole, zeros(1))


def check_sizes():
    whole, blocks = zeros(2 * SIZE), [zeros(2) for _ in range(SIZE)]
    assert_rejected("output_tensor", "must have", dist.all_gather_into_tensor, whole, zeros(3))
    assert_rejected("input", "must have", dist.reduce_scatter_tensor, zeros(3), whole)
    assert_rejected("tensor_list", "ranks", dist.all_gather, blocks[1:], zeros(2))
    assert_rejected("tensor_list", "must have 3", dist.all_gather, blocks, zeros(3))
    assert_rejected("gather_list", "must have 2", dist.gather, zeros(2), [*blocks[1:], zeros(3)])
    assert_rejected("scatter_list", "must have 3", dist.scatter, zeros(3), blocks)
    assert_rejected("input_list", "must have 3", dist.reduce_scatter, zeros(3), blocks)
    assert_rejected("output", "elements", dist.all_to_all_single, zeros(SIZE), whole)
    assert_rejected("input", "evenly", dist.all_to_all_single, zeros(SIZE + 1), zeros(SIZE + 1))
    splits = [2] * SIZE, [3] * SIZE
    assert_rejected(
        "input_split_sizes", "rows", dist.all_to_all_single, zeros(2 * SIZE), whole, *splits
    )


def check_outputs_that_cannot_be_written():
    assert_rejected("tensor", "expanded", dist.all_reduce, zeros(1).expand(4))
    whole = zeros(2 * SIZE)
    assert_rejected("output_tensor", "overlaps", dist.all_gather_into_tensor, whole, whole[1:3])


def check_devices():
    meta, blocks = torch.zeros(SIZE, device="meta"), zeros(SIZE, SIZE)
    assert_rejected("tensor", "meta", backend().allreduce, [meta])
    assert_rejected("tensor_list", "mixes", backend().allgather, [[meta, *blocks[1:]]], [blocks[0]])
    on_host = torch.zeros(SIZE)
    if DEVICES[0] == "cuda":
        assert_rejected(
            "output_tensor", "host memory", dist.all_gather_into_tensor, on_host, zeros(1)
        )
