"""Calls on a GPU follow stream order, and do not block the host."""

import os
from unittest import mock

import infiniccl
import pytest
import torch
import torch.distributed as dist
from place import RANK, every, same, values, zeros
from torch.utils._python_dispatch import TorchDispatchMode

COUNT = 1 << 22


def late(tensor):
    """A copy of `tensor` that the current stream makes only after a tenth of a second or so."""
    copy = torch.zeros_like(tensor)
    torch.cuda._sleep(200_000_000)
    return copy.copy_(tensor)


def check_calls_follow_and_hold_back_the_callers_stream():
    mine, expected = values(RANK, COUNT), every(COUNT).sum(0)
    torch.cuda.synchronize()
    for end in None, lambda work: work.wait(), lambda work: work.get_future().wait():
        with torch.cuda.stream(torch.cuda.Stream()):
            work = dist.all_reduce(tensor := late(mine), async_op=end is not None)
            if end:
                end(work)
            same(tensor.clone(), expected)


def check_a_wait_covers_the_copies_that_follow_a_call():
    mine, expected, blocks = values(RANK, COUNT), every(COUNT), list(zeros(2, COUNT))
    torch.cuda.synchronize()
    work = dist.all_gather(blocks, late(mine), async_op=True)
    with torch.cuda.stream(torch.cuda.Stream()):
        work.wait()
        same(blocks[-1].clone(), expected[-1])
        same(torch.stack(blocks), expected)


def check_a_work_is_independent_of_later_ones():
    side, expected = dist.new_group(backend="gloo"), every().sum(0)
    first = dist.all_reduce(values(RANK), async_op=True)
    torch.cuda.synchronize()
    tensors = [values(RANK) for _ in range(20)]
    if RANK == 1:
        dist.barrier(side)
    for tensor in tensors:
        # Each of these is dropped while its call is in flight.
        last = dist.all_reduce(tensor, async_op=True)
    if RANK == 0:
        assert first.is_completed() and not last.is_completed()
        dist.barrier(side)
    last.wait()
    same(torch.stack(tensors), expected.expand(20, -1))


def check_a_freed_input_is_not_reused_early_and_the_host_does_not_wait():
    side, whole, expected = dist.new_group(backend="gloo"), zeros(2, COUNT), every(COUNT)
    # A kernel's first launch waits for the device.
    zeros(COUNT).fill_(-1)
    if RANK == 1:
        dist.barrier(side)
    work = dist.all_gather_into_tensor(whole, expected[RANK].clone(), async_op=True)
    zeros(COUNT).fill_(-1)
    if RANK == 0:
        assert not work.is_completed()
        dist.barrier(side)
    work.wait()
    same(whole, expected)


def check_a_graph_replays_a_collective():
    tensor, graph = values(RANK), torch.cuda.CUDAGraph()
    dist.all_reduce(tensor)
    with torch.cuda.graph(graph):
        dist.all_reduce(tensor)
    graph.replay()
    graph.replay()
    same(tensor, 4 * every().sum(0))


def check_a_graph_replays_an_asynchronous_collective():
    tensor, graph = values(RANK), torch.cuda.CUDAGraph()
    dist.all_reduce(tensor, async_op=True).wait()
    with torch.cuda.graph(graph):
        dist.all_reduce(tensor.add_(1), async_op=True).wait()
        tensor.sub_(2)
    graph.replay()
    graph.replay()
    dist.all_reduce(tensor, async_op=True).wait()
    same(tensor, 8 * every().sum(0))


def check_the_profiler_sees_calls_on_plain_tensors():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        dist.all_reduce(values(RANK), async_op=True).wait()
        dist.all_gather_into_tensor(zeros(12), values(RANK))
        dist.reduce_scatter_tensor(zeros(3), values(RANK))
    names = {event.name for event in profile.events()}
    assert {f"infiniccl:{it}" for it in ("all_reduce", "all_gather", "reduce_scatter")} <= names


def check_a_dispatch_mode_sees_calls_on_plain_tensors():
    seen = []

    class Mode(TorchDispatchMode):
        def __torch_dispatch__(self, operator, _types, arguments=(), keywords=None):
            seen.append(operator)
            return operator(*arguments, **keywords or {})

    tensor = values(RANK)
    with Mode():
        dist.all_reduce(tensor)
    assert torch.ops.c10d.allreduce_.default in seen
    same(tensor, every().sum(0))


def check_a_graph_replays_a_message():
    tensor, graph = values(RANK, COUNT), torch.cuda.CUDAGraph()

    def there_and_back():
        for sender in 0, 1:
            (dist.send if RANK == sender else dist.recv)(tensor, 1 - RANK)
            tensor.add_(1)

    # NCCL connects a pair in its first call.
    there_and_back()
    with torch.cuda.graph(graph):
        there_and_back()
    graph.replay()
    graph.replay()
    same(tensor, values(0, COUNT) + 6)


def check_a_communicator_takes_tensors_through_dlpack():
    mine, expected = values(RANK, COUNT), every(COUNT).sum(0)
    torch.cuda.synchronize()
    with infiniccl.Communicator.world() as world, torch.cuda.stream(stream := torch.cuda.Stream()):
        assert world.device == "nvidia:0"
        for caller in world, world.on(stream):
            caller.all_reduce(tensor := late(mine))
            same(tensor, expected)
            same(caller.all_gather(late(mine)[None]), every(COUNT))
            same(caller.broadcast(late(mine), torch.zeros_like(mine), root=0), values(0, COUNT))
            assert caller.all_reduce(1) == world.size
        with pytest.raises(infiniccl.InvalidArgument, match="`output` is in host memory"):
            world.all_reduce(mine, mine.cpu())


def check_a_group_for_the_host_rejects_a_gpus_tensor():
    with mock.patch.dict(os.environ, INFINICCL_DEVICE="cpu"):
        group = dist.new_group()
    with pytest.raises(infiniccl.InvalidArgument, match="`tensor` is on device 0.*on cpu"):
        dist.all_reduce(zeros(1), group=group)
