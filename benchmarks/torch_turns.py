"""Times contenders in alternating turns, on the ranks of torch's default process group."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist

Contender = Callable[[int], float]
"""Makes that many calls, and returns the seconds that they took on this rank."""

TURN_SECONDS = 0.02
"""About how long a turn lasts, unless its number of calls is given."""


def repeated(call: Callable[[], object]) -> Contender:
    """Returns the contender that makes `call` back to back."""

    def run(repeats: int) -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        return time.perf_counter() - start

    return run


def time_turn(contender: Contender, repeats: int) -> float:
    """Returns the slowest rank's mean, in microseconds."""
    contender(1)
    dist.barrier()
    mean = torch.tensor(1e6 * contender(repeats) / repeats)
    dist.all_reduce(mean, dist.ReduceOp.MAX)
    return float(mean)


def alternate(
    contenders: Sequence[Contender], turns: int, repeats: int | None = None
) -> list[list[float]]:
    """Returns the time of each turn, for each contender."""
    counts = [repeats or _repeats_for(contender) for contender in contenders]
    times = [[time_turn(*it) for it in zip(contenders, counts)] for _ in range(turns)]
    return [list(of_contender) for of_contender in zip(*times)]


def _repeats_for(contender: Contender) -> int:
    # The first calls touch new pages, and so are far slower.
    microseconds = min(time_turn(contender, 3) for _ in range(2))
    return max(round(1e6 * TURN_SECONDS / microseconds), 3)


def say(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


def print_row(*cells: object) -> None:
    say("| " + " | ".join(map(str, cells)) + " |")


def print_header(*titles: str) -> None:
    print_row(*titles)
    print_row(*("---" for _ in titles))
