"""Times blocking calls on NumPy arrays with this package and with mpi4py, in alternating turns.

mpirun -n 2 python benchmarks/python_calls.py

Both run in the same processes, so they have the same cores. Every turn's result is checked.
"""

from __future__ import annotations

import argparse
import statistics
import timeit
from collections.abc import Callable
from typing import Any, NamedTuple

import infiniccl
import numpy as np
from mpi4py import MPI


class Case(NamedTuple):
    """Two statements that compute `y` from `x`, or `ys` from `xs`, which have a row for each rank."""

    ours: str
    theirs: str

    expected: Callable[[Any, int], Any]
    """The output of a rank, given all ranks' `xs`, or None if it has none. `x` is `xs[0]`."""


CASES = {
    "all_reduce": Case(
        "world.all_reduce(x, y)", "mpi.Allreduce(x, y)", lambda every, _: every[:, 0].sum(0)
    ),
    "all_reduce, max": Case(
        "world.all_reduce(x, y, op='max')",
        "mpi.Allreduce(x, y, op=MAX)",
        lambda every, _: every[:, 0].max(0),
    ),
    "reduce": Case(
        "world.reduce(x, y, root=0)",
        "mpi.Reduce(x, y, root=0)",
        lambda every, rank: None if rank else every[:, 0].sum(0),
    ),
    "broadcast": Case(
        "world.broadcast(y if rank else x, root=0)",
        "mpi.Bcast(y if rank else x, root=0)",
        lambda every, rank: every[0, 0] if rank else None,
    ),
    "all_gather": Case(
        "world.all_gather(x, ys)", "mpi.Allgather(x, ys)", lambda every, _: every[:, 0]
    ),
    "gather": Case(
        "world.gather(x, ys, root=0)",
        "mpi.Gather(x, ys, root=0)",
        lambda every, rank: None if rank else every[:, 0],
    ),
    "scatter": Case(
        "world.scatter(xs, y, root=0)",
        "mpi.Scatter(xs, y, root=0)",
        lambda every, rank: every[0, rank],
    ),
    "reduce_scatter": Case(
        "world.reduce_scatter(xs, y)",
        "mpi.Reduce_scatter_block(xs, y)",
        lambda every, rank: every[:, rank].sum(0),
    ),
    "all_to_all": Case(
        "world.all_to_all(xs, ys)", "mpi.Alltoall(xs, ys)", lambda every, rank: every[:, rank]
    ),
    "ping_pong": Case(
        "if rank == 0: world.send(x, 1); world.recv(y, 1)\n"
        "elif rank == 1: world.recv(y, 0); world.send(x, 0)",
        "if rank == 0: mpi.Send(x, 1); mpi.Recv(y, 1)\n"
        "elif rank == 1: mpi.Recv(y, 0); mpi.Send(x, 0)",
        lambda every, rank: every[1 - rank, 0] if rank < 2 else None,
    ),
    "barrier": Case("world.barrier()", "mpi.Barrier()", lambda *_: None),
}


def time_case(
    world: infiniccl.Communicator, case: Case, size: int, turns: int, calls: int
) -> list[list[float]]:
    """Returns the slowest rank's mean in microseconds, for ours and for mpi4py's in each turn."""
    mpi, rank = MPI.COMM_WORLD, world.rank
    # The sums of these are exact in any order.
    every = np.random.default_rng(0).integers(1, 1000, (world.size, world.size, size // 4))
    xs = every[rank].astype("float32")
    y, ys = np.empty_like(xs[0]), np.empty_like(xs)
    names = {"world": world, "mpi": mpi, "MAX": MPI.MAX, "rank": rank}
    names |= {"x": xs[0], "xs": xs, "y": y, "ys": ys}
    expected = case.expected(every, rank)

    def turn(statement: str) -> float:
        timer = timeit.Timer(statement, globals=names)
        timer.timeit(calls // 10 + 1)
        y[...] = ys[...] = 0
        mpi.Barrier()
        seconds = timer.timeit(calls)
        if expected is not None:
            np.testing.assert_array_equal(y if expected.ndim == 1 else ys, expected, statement)
        return float(mpi.allreduce(1e6 * seconds / calls, MPI.MAX))

    return [[turn(case.ours), turn(case.theirs)] for _ in range(turns)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sizes", default="8,1024,65536", help="the bytes in a block")
    parser.add_argument("--turns", type=int, default=15)
    parser.add_argument("--calls", type=int, default=20000, help="the calls in a turn, at 8 bytes")
    options = parser.parse_args()
    words, mpi = options.sizes.split(","), MPI.COMM_WORLD
    if not all(word.isdigit() and int(word) > 0 and int(word) % 4 == 0 for word in words):
        parser.error("--sizes must list positive multiples of 4")
    if min(options.turns, options.calls) < 1:
        parser.error("--turns and --calls must be at least 1")
    if mpi.size < 2:
        parser.error("this needs two or more ranks, from the mpirun of mpi4py's MPI")

    def report(line: str) -> None:
        if mpi.rank == 0:
            print(line, flush=True)

    id = mpi.bcast(infiniccl.unique_id() if mpi.rank == 0 else None)
    with infiniccl.Communicator.join(id, mpi.rank, mpi.size) as world:
        vendor, version = MPI.get_vendor()
        peer = f"mpi4py on {vendor} {'.'.join(map(str, version))}"
        report(f"{peer}, {mpi.size} ranks, medians of {options.turns} turns")
        report("| Call | Bytes | Ours, µs | mpi4py | Times as fast | In our worst turn |")
        for name, case in CASES.items():
            for size in [0] if name == "barrier" else map(int, words):
                calls = max(options.calls * 4096 // (4088 + size), 1)
                turns = time_case(world, case, size, options.turns, calls)
                ours, theirs = (statistics.median(times) for times in zip(*turns))
                ratios = [turn[1] / turn[0] for turn in turns]
                figures = [ours, theirs, statistics.median(ratios), min(ratios)]
                report(f"| {name} | {size} | {' | '.join(f'{it:.2f}' for it in figures)} |")


if __name__ == "__main__":
    main()
