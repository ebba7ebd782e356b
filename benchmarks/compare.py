#!/usr/bin/env python3
"""Times this library beside installed MPIs, and prints how many times faster it is.

The libraries run in alternating turns, since a machine's speed drifts. A ratio is the fastest MPI's
time divided by ours within one turn, and the median over the turns is reported.

With two ranks, each sample is also classed as near or far by the core-to-core latency at that
moment. The last two columns give the fastest MPI's median time divided by ours, for each class.
"""

from __future__ import annotations

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from statistics import geometric_mean, median

from chart import Cell, draw, size_name

ROOT = Path(__file__).resolve().parent.parent
OPERATIONS = (
    "all_reduce,reduce,reduce_scatter,all_gather,gather,scatter,all_to_all,broadcast,ping_pong"
)
BARE_OPERATIONS = "gather,broadcast,ping_pong"

# From 8 bytes to 64 MiB, in steps of about 1.7. Few of users' sizes are powers of two.
SIZES = ",".join(str(8 * round(2 ** (23 * step / 30))) for step in range(31))

# On an EPYC, the latency between cores is well below this only if they share the last-level cache.
FAR_NANOSECONDS = 70


@dataclass
class Sample:
    microseconds: float
    distance: float

    @property
    def is_far(self) -> bool:
        return self.distance > FAR_NANOSECONDS


@dataclass
class Library:
    name: str
    command: list[str]

    def time(self, operation: str, sizes: list[int], has_distance: bool) -> list[Sample]:
        with tempfile.NamedTemporaryFile() as page:
            page.truncate(4096)
            command = ["env", *[f"DISTANCE_FILE={page.name}"] * has_distance, *self.command]
            command += [operation, *map(str, sizes)]
            output = subprocess.check_output(command, text=True, timeout=900)
        return [Sample(*map(float, line.split())) for line in output.splitlines()]


def ratio_in_state(columns: list[list[Sample]], is_far: bool) -> float | None:
    """The fastest MPI's time divided by ours (the last column), if all have samples in the class."""
    times = [[it.microseconds for it in column if it.is_far == is_far] for column in columns]
    return min(map(median, times[:-1])) / median(times[-1]) if all(times) else None


def summary(ratios: dict[Cell, float]) -> str:
    operation, size = min(ratios, key=ratios.__getitem__)
    worst = f"{ratios[operation, size]:.2f} ({operation}, {size_name(size)})"
    return f"geometric mean {geometric_mean(ratios.values()):.2f}, worst {worst}"


def is_open_mpi(version: str) -> bool:
    return "Open MPI" in version or "OpenRTE" in version


@dataclass
class Mpi:
    mpirun: Path

    def tool(self, name: str) -> str:
        """The path of another of this MPI's programs, such as mpicc.mpich for mpirun.mpich."""
        return str(self.mpirun.with_name(name + self.mpirun.suffix))

    def version(self) -> str:
        done = subprocess.run(
            [self.mpirun, "--version"], capture_output=True, text=True, check=True
        )
        return done.stdout

    def launch(self, ranks: int, tcp: bool) -> list[str]:
        """Pins the ranks if there are enough cores, and otherwise makes them yield."""
        oversubscribed, version = ranks > len(os.sched_getaffinity(0)), self.version()
        variables, flags = [], ["-n", str(ranks)]
        if is_open_mpi(version):
            # Open MPI 5 still accepts version 4's name for its shared-memory transport.
            flags += ["--mca", "pml", "ob1", "--mca", "btl", "self,tcp" if tcp else "self,vader"]
            flags += ["--allow-run-as-root"]
            flags += ["--mca", "btl_tcp_if_include", "lo", *["--oversubscribe"] * oversubscribed]
        elif "Intel" in version:
            if tcp:
                sys.exit("compare.py: --tcp works with Open MPI and MPICH only")
            variables += ["I_MPI_FABRICS=shm", f"I_MPI_ROOT={self.mpirun.parent.parent}"]
            variables += ["I_MPI_THREAD_YIELD=2", "I_MPI_SPIN_COUNT=1"] * oversubscribed
        else:
            variables += ["UCX_NET_DEVICES=lo", "FI_TCP_IFACE=lo"]
            variables += ["MPIR_CVAR_NOLOCAL=1", "UCX_TLS=self,tcp"] * tcp
            flags += [] if oversubscribed else ["-bind-to", "core"]
        path = f"PATH={self.mpirun.parent}:{os.environ['PATH']}"
        return ["env", path, *variables, str(self.mpirun), *flags]

    def compiler(self) -> list[str]:
        prefix = self.mpirun.parent.parent
        if not (prefix / "include/mpi.h").exists():
            return [self.tool("mpicc")]
        # The wrappers of relocated installations often name a compiler that is not there.
        return [*compiler_for(prefix), "-lmpi"]


def compiler_for(prefix: Path) -> list[str]:
    search_paths = [f"-I{prefix}/include", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib"]
    return ["cc", *search_paths, "-Wl,--no-as-needed"]


def build(compiler: list[str], program: Path, flags: list[str], file: str = "timing.c") -> str:
    source = ROOT / "benchmarks" / file
    subprocess.run([*compiler, "-O2", source, "-o", program, *flags], check=True)
    return str(program)


def libraries_to_compare(arguments: argparse.Namespace, scratch: Path) -> list[Library]:
    """Returns the MPIs, followed by our library or by the baseline that replaces it."""
    paths = [shutil.which(name) for name in arguments.mpi or ["mpirun"]]
    mpis = [Mpi(Path(path).absolute()) for path in paths if path]
    if len(mpis) < len(paths):
        sys.exit(f"compare.py: cannot find all of {arguments.mpi or ['mpirun']}")
    libraries = []
    for index, mpi in enumerate(mpis):
        flags = ["-DWITH_MPI", *["-DSTAGED"] * arguments.staged]
        program = build(mpi.compiler(), scratch / f"mpi{index}", flags)
        launch = mpi.launch(arguments.ranks, arguments.tcp)
        libraries.append(Library(f"MPI {index + 1}", [*launch, program]))
        print(f"MPI {index + 1}: {' '.join(mpi.version().split()[:12])}")

    if arguments.control:
        return [*libraries, Library("MPI 1", libraries[0].command)]
    if arguments.bare:
        return [*libraries, Library("bare", [build(["cc"], scratch / "bare", ["-DBARE"])])]

    prefix = (arguments.prefix or scratch).resolve()
    if not arguments.prefix:
        install = [str(ROOT / "scripts/install.sh"), str(prefix)]
        if arguments.backend:
            install = ["env", f"MPICC={mpis[0].tool('mpicc')}", *install, "--features", "mpi"]
        subprocess.run(install, check=True, stdout=sys.stderr)
    flags = ["-linfiniccl", *["-DMEM_ALLOC"] * arguments.mem_alloc]
    launch = [str(prefix / "bin/icclrun"), "-n", str(arguments.ranks)]
    launch += ["env", "INFINICCL_TRANSPORT=tcp"] * arguments.tcp
    if arguments.backend:
        launch = [*mpis[0].launch(arguments.ranks, arguments.tcp), "env", "INFINICCL_BACKEND=mpi"]
    ours = Library("ours", [*launch, build(compiler_for(prefix), scratch / "ours", flags)])
    return [*libraries, ours]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mpi", action="append", metavar="MPIRUN", help="may be repeated")
    parser.add_argument("--prefix", type=Path, help="our installation (default: build one)")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--operations", help="separated by commas (default: all)")
    parser.add_argument("--sizes", default=SIZES, help="in bytes (default: 31 up to 64 MiB)")
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--tcp", action="store_true", help="over loopback, not shared memory")
    parser.add_argument("--mem-alloc", action="store_true", help="ours use infinicclMemAlloc")
    ours = parser.add_mutually_exclusive_group()
    ours.add_argument("--backend", action="store_true", help="ours is the backend on the MPI")
    ours.add_argument("--bare", action="store_true", help="in our place, two copies and no library")
    ours.add_argument("--control", action="store_true", help="in our place, the first MPI again")
    parser.add_argument("--staged", action="store_true", help="MPI is non-blocking, with copies")
    parser.add_argument("--chart", type=Path, metavar="SVG", help="draw the ratios too")
    arguments = parser.parse_args()
    known = BARE_OPERATIONS if arguments.bare else OPERATIONS
    arguments.operations = arguments.operations or known
    if not set(arguments.operations.split(",")) <= set(known.split(",")):
        parser.error(f"--operations takes some of {known}")
    if arguments.bare and (arguments.ranks != 2 or arguments.tcp):
        parser.error("--bare has two ranks, on shared memory")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    sizes = [int(size) for size in arguments.sizes.split(",")]
    has_distance = arguments.ranks == 2 <= len(os.sched_getaffinity(0))
    ratios: dict[Cell, float] = {}
    by_state: dict[str, dict[Cell, float]] = {"near": {}, "far": {}} if has_distance else {}
    with tempfile.TemporaryDirectory() as scratch:
        libraries = libraries_to_compare(arguments, Path(scratch))
        names = (f"{it.name:>10}" for it in libraries)
        print(f"{'microseconds':25}", *names, *(f"{it:>7}" for it in ["ratio", *by_state]))
        operations = arguments.operations.split(",")
        # An operation's turns are spread over time, so that they sample both near and far.
        turns = [
            {name: [it.time(name, sizes, has_distance) for it in libraries] for name in operations}
            for _ in range(arguments.turns)
        ]
    for operation, (index, size) in product(operations, enumerate(sizes)):
        cell = [[samples[index] for samples in turn[operation]] for turn in turns]
        times = [[sample.microseconds for sample in turn] for turn in cell]
        ratio = ratios[operation, size] = median(min(turn[:-1]) / turn[-1] for turn in times)
        figures = [f"{median(column):10.2f}" for column in zip(*times)] + [f"{ratio:7.2f}"]
        for state, of_state in by_state.items():
            found = ratio_in_state([list(column) for column in zip(*cell)], state == "far")
            figures.append(f"{found:7.2f}" if found else f"{'-':>7}")
            if found:
                of_state[operation, size] = found
        print(f"{operation:16}{size_name(size):>9}", *figures)
    for state, of_state in by_state.items():
        if of_state:
            print(f"{state}, in {len(of_state)} cells: {summary(of_state)}")
    print(summary(ratios))
    if arguments.chart:
        arguments.chart.write_text(draw(ratios))


if __name__ == "__main__":
    try:
        main()
    except (OSError, subprocess.SubprocessError) as error:
        sys.exit(f"compare.py: {error}")
