"""A rank of network.py on Gloo, which is tuned for several links."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from network_hosts import SCRATCH
from network_jobs import Cluster
from torch._C._distributed_c10d import FileStore

VERSION = f"Gloo of torch {torch.__version__}"

SMALLEST_PIECE = 4096


class GlooRank:
    """Gloo gives whole calls to its interfaces in turn, so a large call is made as several.

    Each piece has contiguous buffers of its own, which a program's all-gather or all-to-all would
    have to copy into place. That copy is not timed.
    """

    def __init__(self, cluster: Cluster, rank: int) -> None:
        self.rank, self.ranks = rank, len(cluster.rank_hosts)
        # It has no weights, so a slower link would hold back the others.
        speeds = cluster.network.interfaces
        devices = [name for name in speeds if speeds[name] == max(speeds.values())]
        devices *= cluster.connections
        # It has two threads for each device. Further pieces overlap its copies with the transfers,
        # but on a delayed link each would wait for its own round trips.
        self.most_pieces = len(devices) * (2 if cluster.network.delay_ms else 4)
        os.environ["GLOO_SOCKET_IFNAME"] = ",".join(devices)
        torch.set_num_threads(1)
        store = FileStore(str(SCRATCH / "gloo.store"), self.ranks)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=self.ranks)

    def prepare(self, operation: str, size: int, calls: int) -> None:
        pieces = calls if calls > 1 else max(min(self.most_pieces, size // SMALLEST_PIECE), 1)
        count = size * calls // 4
        values = torch.arange(509.0).repeat(count // 509 + 1)[:count] + 3 * self.rank
        self.operation = operation
        self.input = values.view(pieces, self.ranks, -1)
        self.output = torch.empty_like(self.input)
        inputs, outputs = (list(it.flatten(1)) for it in (self.input, self.output))
        starts: list[Callable[..., Any]]
        if calls > 1:
            # Gloo's form of a group, which is far faster than as many non-blocking calls.
            group: Any = dist.group.WORLD
            self.starts = [partial(group.allreduce_coalesced, outputs)]
            return
        if operation == "all_reduce":
            starts = [partial(dist.all_reduce, it) for it in outputs]
        elif operation == "broadcast":
            starts = [partial(dist.broadcast, it, 0) for it in outputs]
        elif operation == "all_gather":
            blocks = zip(self.output, self.input[:, 0])
            starts = [partial(dist.all_gather, list(output), own) for output, own in blocks]
        else:
            starts = [partial(dist.all_to_all_single, *it) for it in zip(outputs, inputs)]
        self.starts = [partial(start, async_op=True) for start in starts]

    def clear(self) -> None:
        # Its all-reduce and broadcast are in place. No other result equals the input.
        self.output.copy_(self.input)

    def call(self) -> None:
        for work in [start() for start in self.starts]:
            work.wait()

    def barrier(self) -> None:
        dist.barrier()

    def is_right(self) -> bool:
        expected = self.input - 3 * self.rank
        if self.operation == "all_reduce":
            expected.mul_(self.ranks).add_(1.5 * self.ranks * (self.ranks - 1))
        elif self.operation != "broadcast":
            block = 0 if self.operation == "all_gather" else self.rank
            expected = expected[:, block, None] + 3 * torch.arange(self.ranks)[:, None]
        return torch.equal(self.output, expected)
