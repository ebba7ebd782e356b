"""Times our all-reduce of CPU tensors beside DeepSpeed's shared-memory one, in alternating turns.

torchrun --standalone --nproc-per-node 2 benchmarks/deepspeed_shm.py

Each call is in place, on data that its rank has just written. The first run compiles DeepSpeed's
operator into `TORCH_EXTENSIONS_DIR`, which takes a minute or two.
"""

from __future__ import annotations

import argparse
import os
import statistics
import sysconfig
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import infiniccl
import infiniccl.torch
import torch
import torch.distributed as dist
from torch import Tensor
from torch_turns import Contender, alternate, print_header, print_row, say

SIZES = [4096 << doublings for doublings in range(14)]
DTYPES = {"bf16": torch.bfloat16, "f32": torch.float32}
# The `vector_kernel_level` that DeepSpeed's operator needs: 1 is AVX2, and 2 is AVX-512.
LEVELS = {"bf16": 2, "f32": 1}

AllReduce = Callable[[Tensor], object]


def start_deepspeed() -> tuple[Any, int]:
    """Returns the package with its operator loaded, and this CPU's `vector_kernel_level`."""
    # The operator connects only if DeepSpeed's launcher has said that all ranks are on this node.
    os.environ.update(DS_ACCELERATOR="cpu", LOCAL_SIZE=str(dist.get_world_size()))
    # Its builder looks for ninja, which pip has installed with it.
    os.environ["PATH"] += os.pathsep + sysconfig.get_path("scripts")
    import deepspeed

    deepspeed.init_distributed()
    operator = deepspeed.comm.comm.cdb.shm_comm_op
    if operator is None:
        raise SystemExit("DeepSpeed cannot build its shared-memory operator here")
    dist.barrier()
    # DeepSpeed would leave this file of 66 MiB behind.
    name = os.getuid(), os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"], dist.get_rank()
    Path("/dev/shm/deepspeed_allreduce_buffer_" + "_".join(map(str, name))).unlink()
    return deepspeed, operator.vector_kernel_level()


def join() -> infiniccl.Communicator:
    ids = [infiniccl.unique_id()]
    dist.broadcast_object_list(ids)
    return infiniccl.Communicator.join(ids[0], dist.get_rank(), dist.get_world_size(), device="cpu")


class Data:
    """Two inputs that take turns, so that a stale result is wrong, and their exact sums."""

    def __init__(self, count: int, dtype: torch.dtype):
        def values(rank: int, phase: int) -> Tensor:
            period = (torch.arange(1021) * (rank + 2) + phase) % 13 - 6
            return period.to(dtype).repeat(count // len(period) + 1)[:count]

        ranks = range(dist.get_world_size())
        self._inputs = [values(dist.get_rank(), phase) for phase in (0, 1)]
        self._sums = [torch.stack([values(it, phase) for it in ranks]).sum(0) for phase in (0, 1)]

    def contender(self, all_reduce: AllReduce, tensor: Tensor) -> Contender:
        """Only the all-reduces are timed, and the last result of each turn is checked."""

        def run(repeats: int) -> float:
            total, clock = 0.0, time.perf_counter
            for repeat in range(repeats):
                tensor.copy_(self._inputs[repeat % 2])
                start = clock()
                all_reduce(tensor)
                total += clock() - start
            if not torch.equal(tensor, self._sums[(repeats - 1) % 2]):
                raise AssertionError(f"{all_reduce} gives a wrong sum of {len(tensor)} elements")
            return total

        return run


def cells(theirs: float | None, ordinary: float, shared: float, note: str = "") -> list[str]:
    if theirs is None:
        return ["cannot run", f"{ordinary:,.1f}", f"{shared:,.1f}"]
    ours = (f"{it:,.1f} ({theirs / it:.2f}×)" for it in (ordinary, shared))
    return [f"{theirs:,.1f}{note}", *ours]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sizes", type=int, nargs="+", default=SIZES, help="in bytes")
    parser.add_argument("--dtypes", choices=DTYPES, nargs="+", default=list(DTYPES))
    parser.add_argument("--turns", type=int, default=7)
    parser.add_argument("--repeats", type=int, help="calls in a turn (default: 20 ms of them)")
    flags = parser.parse_args()

    dist.init_process_group("infiniccl")
    (deepspeed, level), comm = start_deepspeed(), join()
    operator = torch.ops.deepspeed.inference_all_reduce_.default
    gloo = dist.new_group(backend="gloo")
    versions = f"torch {torch.__version__}, DeepSpeed {deepspeed.__version__}"
    say(f"{versions}, {comm.size} ranks, medians of {flags.turns} turns in µs (times as fast)")
    print_header(
        *("Type", "KiB", "DeepSpeed's operator", "Communicator.all_reduce", "In a host buffer"),
        *("deepspeed.comm", "dist.all_reduce", "In a host buffer"),
    )
    for name in flags.dtypes:
        dtype, can_run = DTYPES[name], level >= LEVELS[name]
        function = deepspeed.comm.inference_all_reduce
        if not can_run:
            # It then uses the process group, which for DeepSpeed's users on CPUs is Gloo.
            function = partial(function, group=gloo)
        for size in flags.sizes:
            count = size // dtype.itemsize
            data, ordinary = Data(count, dtype), torch.zeros(count, dtype=dtype)
            tensors = ordinary, infiniccl.torch.host_buffer(count, dtype=dtype)
            contenders = [
                *([data.contender(operator, ordinary)] if can_run else []),
                *(data.contender(comm.all_reduce, tensor) for tensor in tensors),
                data.contender(function, ordinary),
                *(data.contender(dist.all_reduce, tensor) for tensor in tensors),
            ]
            times = list(map(statistics.median, alternate(contenders, flags.turns, flags.repeats)))
            low = cells(times.pop(0) if can_run else None, times[0], times[1])
            high = cells(times[2], times[3], times[4], "" if can_run else " on Gloo")
            print_row(name, f"{size / 1024:,g}", *low, *high)
    comm.close()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
