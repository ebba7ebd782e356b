"""Times torch.distributed on CPU tensors with our backend and with Gloo, in alternating turns.

torchrun --standalone --nproc-per-node 2 benchmarks/gloo.py
"""

from __future__ import annotations

import statistics
from collections.abc import Callable
from functools import partial

import infiniccl.torch
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch_turns import alternate, print_header, print_row, repeated, say

TURNS = 15

# Each entry has a label, the size in bytes, and the number of calls in a turn.
ALL_REDUCES = [("1 KiB", 1 << 10, 200), ("4 MiB", 4 << 20, 20), ("64 MiB", 64 << 20, 3)]

# The width, the layers and the tokens of a rank's batch.
TRANSFORMERS = [(128, 2, 128), (512, 4, 128)]


def compare(label: str, calls: list[Callable[[], object]], repeats: int) -> None:
    """Prints a row that compares ours with Gloo, which are the first two of `calls`."""
    times = alternate([repeated(call) for call in calls], TURNS, repeats)
    ours, gloo, *others = map(statistics.median, times)
    cells = f"{ours:,.1f}", f"{gloo:,.1f}", f"{gloo / ours:.2f}", f"{min(times[1]) / ours:.2f}"
    print_row(label, *cells, *(f"{it:,.1f}" for it in others))


def transformer(width: int, layers: int) -> nn.Module:
    layer = partial(nn.TransformerEncoderLayer, width, 4, 4 * width, 0.0, batch_first=True)
    return nn.Sequential(*(layer() for _ in range(layers)))


def stepper(model: nn.Module, batch: torch.Tensor) -> Callable[[], object]:
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)

    def step() -> None:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()

    return step


def main() -> None:
    dist.init_process_group("infiniccl")
    groups = [None, dist.new_group(backend="gloo")]
    say(f"torch {torch.__version__}, {dist.get_world_size()} ranks, medians of {TURNS} turns")
    titles = "Call", "Ours, µs", "Gloo", "Times as fast", "Against Gloo's best turn"
    print_header(*titles, "Ours, in host buffers", "Without DDP")
    for label, size, repeats in ALL_REDUCES:
        tensor = torch.zeros(size // 4)
        calls: list[Callable[[], object]]
        calls = [partial(dist.all_reduce, tensor, group=group) for group in groups]
        calls.append(partial(dist.all_reduce, infiniccl.torch.host_buffer(size // 4)))
        compare(f"all_reduce, {label}", calls, repeats)
    for width, layers, tokens in TRANSFORMERS:
        models = [
            DistributedDataParallel(transformer(width, layers), process_group=group)
            for group in (*groups, None)
        ]
        models[-1].register_comm_hook(None, infiniccl.torch.host_buffer_hook)
        batch, alone = torch.randn(2, tokens // 2, width), transformer(width, layers)
        millions = sum(parameter.numel() for parameter in alone.parameters()) / 1e6
        calls = [stepper(model, batch) for model in (*models, alone)]
        compare(f"DDP step, {millions:.1f} M parameters", calls, 3)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
