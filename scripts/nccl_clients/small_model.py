"""A small transformer, its training, and the comparison with one process."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch
from client import RANK, SIZE, report
from torch import nn

WORDS, WIDTH, STEPS = 64, 256, 12


def transformer(device: str) -> nn.Sequential:
    torch.manual_seed(0)
    layers = [nn.TransformerEncoderLayer(WIDTH, 4, 512, 0.0, batch_first=True) for _ in range(2)]
    return nn.Sequential(nn.Embedding(WORDS, WIDTH), *layers, nn.Linear(WIDTH, WORDS)).to(device)


def train(
    model: nn.Module,
    device: str,
    rank: int = RANK,
    size: int = SIZE,
    after_backward: Callable[[], None] = lambda: None,
) -> Iterator[torch.Tensor]:
    """Teaches `model` to add one to each word, on a rank's share of the data. Yields the losses."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.5)
    random = torch.Generator().manual_seed(0)
    for _ in range(STEPS):
        words = torch.randint(WORDS, (24, 12), generator=random).chunk(size)[rank].to(device)
        guesses = model(words).flatten(0, 1)
        loss = nn.functional.cross_entropy(guesses, (words.flatten() + 1) % WORDS)
        optimizer.zero_grad()
        loss.backward()
        after_backward()
        optimizer.step()
        yield loss.detach()


def compare_with_one_process(losses: torch.Tensor, device: str) -> None:
    """Exits unless `losses`, the means over the ranks, are those of one process with all data."""
    alone = torch.stack(list(train(transformer(device), device, 0, 1)))
    error = ((losses - alone).abs() / alone).max().item()
    report(f"loss {losses[0]:.4f} to {losses[-1]:.4f}, within {error:.1e} of one process's")
    # Only the order of the additions differs.
    if not error < 1e-4:
        raise SystemExit(f"the losses are {losses.tolist()}, and not {alone.tolist()}")
