"""Counts the bf16 sums whose bits depend on the batch size, or on a CUDA graph.

With the argument `same`, it fails unless there are none, and all are the CPU's.
"""

import sys

import torch
import torch.distributed as dist
from client import RANK, SIZE, report

BATCHES, WIDTH = [1, 2, 3, 8, 17, 64, 256, 1024], 4096

torch.cuda.set_device(0)
dist.init_process_group("nccl", device_id=torch.device("cuda:0"))
torch.manual_seed(0)
every = torch.randn(SIZE, BATCHES[-1], WIDTH).bfloat16()
own = every[RANK].cuda()


def eager_and_replayed(batch: int) -> list[torch.Tensor]:
    rows = own[:batch].clone()
    dist.all_reduce(rows)
    eager, graph = rows.cpu(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        dist.all_reduce(rows)
    rows.copy_(own[:batch])
    graph.replay()
    return [eager, rows.cpu()]


def differences(rows: torch.Tensor, whole: torch.Tensor) -> int:
    return int((rows.view(torch.int16) != whole[: len(rows)].view(torch.int16)).sum())


*others, largest = (rows for batch in BATCHES for rows in eager_and_replayed(batch))
dist.destroy_process_group()
changed = max(differences(rows, largest) / rows.numel() for rows in others)
in_rank_order = sum(every[1:].float(), every[0].float()).bfloat16()
unlike_cpu = differences(largest, in_rank_order) / largest.numel()
report(f"up to {changed:.1%} change in {len(BATCHES)} batch sizes, {unlike_cpu:.1%} unlike a CPU's")
if sys.argv[1:] == ["same"] and (changed or unlike_cpu):
    raise SystemExit(f"the bits differ on rank {RANK}")
