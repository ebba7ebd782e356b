"""Times torch.distributed's calls on 8 bytes, beside a backend that does nothing, and Gloo.

torchrun --standalone --nproc-per-node 2 benchmarks/torch_overhead.py

What the backend that does nothing takes is spent in torch, and no backend in Python can save it.
"""

from __future__ import annotations

import argparse
import statistics
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d
from torch_turns import alternate, print_header, print_row, repeated, say

# This is the class that our backend extends in that version.
_Base: Any = dist.ProcessGroup if torch.__version__ < "2.16" else c10d.Backend


class Completed(dist.Work):
    def wait(self, timeout: object = None) -> bool:
        return True


COMPLETED = Completed()


class Nothing(_Base):  # type: ignore[misc]
    """A backend whose methods return at once."""

    def getBackendName(self) -> str:
        return "nothing"

    def _get_sequence_number_for_group(self) -> int:
        return 0

    def _blocking(self, *arguments: object, opts: object = None) -> Completed | None:
        return None

    def _started(self, *arguments: object, opts: object = None) -> Completed | None:
        return COMPLETED

    allreduce = broadcast = reduce = barrier = allgather = gather = scatter = _blocking
    all_gather_single = reduce_scatter_single = all_to_all_single = _blocking
    _allgather_base = _reduce_scatter_base = alltoall_base = _blocking
    send = recv = _started


class AsyncNothing(Nothing):
    """The same for `async_op=True`, which needs a `Work`."""

    allreduce = Nothing._started


def group_of(backend: type[Nothing]) -> Any:
    def create(options: Any, _backend_options: object) -> Any:
        return backend(options.group_rank, options.group_size)

    name = backend.__name__.lower()
    dist.Backend.register_backend(name, create, extended_api=True, devices=["cpu"])
    return dist.new_group(backend=name)


def calls_on(group: Any) -> tuple[dict[str, Callable[[], object]], list[Tensor]]:
    """Returns the calls by their labels, and the tensors that they use."""
    rank, size = dist.get_rank(), dist.get_world_size()
    block, whole, other = torch.zeros(2), torch.zeros(2 * size), torch.zeros(2 * size)
    blocks = [torch.zeros(2) for _ in range(size)]
    at_root = blocks if rank == 0 else None
    started: Any = dist.all_reduce
    all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
    reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)

    def round_trip() -> None:
        if rank == 0:
            dist.send(block, 1, group)
            dist.recv(block, 1, group)
        elif rank == 1:
            dist.recv(block, 0, group)
            dist.send(block, 0, group)

    calls: dict[str, Callable[[], object]] = {
        "all_reduce": lambda: dist.all_reduce(block, group=group),
        "all_reduce, async": lambda: started(block, group=group, async_op=True).wait(),
        "broadcast": lambda: dist.broadcast(block, 0, group),
        "reduce": lambda: dist.reduce(block, 0, group=group),
        "all_gather_single": lambda: all_gather(whole, block, group),
        "reduce_scatter_single": lambda: reduce_scatter(block, whole, group=group),
        "all_to_all_single": lambda: dist.all_to_all_single(other, whole, group=group),
        "all_gather": lambda: dist.all_gather(blocks, block, group),
        "gather": lambda: dist.gather(block, at_root, 0, group),
        "scatter": lambda: dist.scatter(block, at_root, 0, group),
        "barrier": lambda: dist.barrier(group),
        "send and recv, round trip": round_trip,
    }
    return calls, [block, whole, other, *blocks]


def result_of(call: Callable[[], object], tensors: list[Tensor]) -> Tensor:
    """Makes `call` on values that differ everywhere, and leaves zeros, which never overflow."""
    for index, tensor in enumerate(tensors):
        tensor.copy_(torch.arange(len(tensor)) + 100 * index + 10_000 * dist.get_rank())
    call()
    result = torch.cat(tensors)
    for tensor in tensors:
        tensor.zero_()
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--turns", type=int, default=15)
    parser.add_argument("--repeats", type=int, help="calls in a turn (default: 20 ms of them)")
    flags = parser.parse_args()

    dist.init_process_group("infiniccl")
    # All are subgroups, since torch's functions take a little longer for the default group.
    ours, our_tensors = calls_on(dist.new_group())
    gloo, gloo_tensors = calls_on(dist.new_group(backend="gloo"))
    (nothing, _), (async_nothing, _) = calls_on(group_of(Nothing)), calls_on(group_of(AsyncNothing))
    say(f"torch {torch.__version__}, {dist.get_world_size()} ranks, medians of {flags.turns} turns")
    print_header("Call", "Ours, µs", "Doing nothing", "Difference", "Gloo")
    for label in ours:
        results = result_of(ours[label], our_tensors), result_of(gloo[label], gloo_tensors)
        # Gloo leaves partial sums on the other ranks.
        if (label != "reduce" or dist.get_rank() == 0) and not torch.equal(*results):
            raise AssertionError(f"{label} gives {results[0]}, but Gloo gives {results[1]}")
        calls = ours, async_nothing if "async" in label else nothing, gloo
        times = alternate([repeated(it[label]) for it in calls], flags.turns, flags.repeats)
        our_time, floor, gloo_time = map(statistics.median, times)
        print_row(label, *(f"{it:,.2f}" for it in (our_time, floor, our_time - floor, gloo_time)))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
