#!/usr/bin/env python3
"""Times this library between hosts, beside Gloo, Open MPI and plain TCP. It needs root.

The hosts are network namespaces with no route out, and vanish with the run. This library gets no
settings, and the others are tuned for each network. docs/performance.md describes the method.
"""

from __future__ import annotations

import argparse
import json
import math
import os
import shutil
import subprocess
import sys
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path
from statistics import geometric_mean, median

from chart import duration, size_name
from compare import Mpi, build, compiler_for, is_open_mpi
from network_hosts import Failure, Network, create_hosts, isolated, private_folder
from network_jobs import Cluster, Job, Launcher, launch_forks, launch_open_mpi, launch_ours
from network_tcp import TcpRank

OURS, GLOO, MPI, TCP = "Ours", "Gloo", "Open MPI", "Plain TCP"
PEERS = {"gloo": GLOO, "mpi": MPI, "tcp": TCP}

# The hosts, and the ranks on each.
LAYOUTS = {"1+1": (2, 1), "2+2": (2, 2), "4x1": (4, 1)}

LARGE_CALLS = ["all_reduce", "all_gather", "all_to_all", "broadcast"]
# The number of all-reduces that are in flight together.
SMALL_CALLS = {"small": 1, "group": 100}
SMALL_SIZE = 64

# A large call keeps the links busy for about 0.13 s, and a turn of small calls lasts about 0.05 s.
BYTES_PER_MBIT = (16 << 20) / 1000
SMALL_TURN_SECONDS = 0.05

TOLERANCE = 1.05


def networks(mbits: int) -> dict[str, Network]:
    return {
        "one-link": Network((mbits,)),
        "two-links": Network((mbits,) * 2),
        "four-links": Network((mbits,) * 4),
        # The ranks meet on the first link, which is the slow one, as a management network is.
        "mixed": Network((mbits // 10, mbits)),
        "delay": Network((2 * mbits,), delay_ms=10),
    }


@dataclass(frozen=True)
class Case:
    operation: str
    size: int
    """The bytes of one call's larger buffer."""
    calls: int = 1
    traffic: int | None = None
    """For a large call, the bytes that a host must send even with the best algorithm."""


@dataclass
class Sample:
    seconds: list[float]
    """For each turn."""
    bytes_sent: dict[str, int]
    """What the first host has sent on each interface in the checked run, with its headers."""


@dataclass
class Row:
    network: str
    layout: str
    case: Case
    samples: dict[str, Sample]
    tcp_bytes_per_second: float | None

    def seconds(self, library: str) -> float:
        return median(self.samples[library].seconds)

    @property
    def ratio(self) -> float | None:
        """The faster peer's time divided by ours."""
        peers = [self.seconds(library) for library in self.samples if library != OURS]
        return min(peers) / self.seconds(OURS) if peers else None

    @property
    def is_lost(self) -> bool:
        return self.ratio is not None and self.ratio * TOLERANCE < 1


# Measuring


def case_of(call: str, cluster: Cluster, traffic: float) -> Case:
    """A large call has the power of two as its size with which a host sends about `traffic`."""
    if call in SMALL_CALLS:
        return Case("all_reduce", SMALL_SIZE, SMALL_CALLS[call])
    remote = 1 - 1 / len(cluster.hosts)
    sent_per_byte = {
        "all_reduce": 2 * remote,
        "all_gather": remote,
        "all_to_all": cluster.ranks_per_host * remote,
        "broadcast": 1,
    }[call]
    size = 1 << max(round(math.log2(traffic / sent_per_byte)), 16)
    return Case(call, size, traffic=round(size * sent_per_byte))


def warm_up(job: Job, case: Case, cluster: Cluster) -> int:
    """Returns the number of repeats in a turn."""
    job.command(f"prepare {case.operation} {case.size} {case.calls}")
    job.command("clear")
    job.time(1)
    if case.traffic:
        # TCP's windows grow once in a round trip, so on a long path one call is not enough.
        if cluster.network.delay_ms:
            job.time(1)
        return 1
    repeats = 1
    while (seconds := job.time(repeats)) * repeats < SMALL_TURN_SECONDS / 2:
        repeats = math.ceil(SMALL_TURN_SECONDS / seconds)
    return repeats


def checked_run(job: Job, cluster: Cluster) -> tuple[float, dict[str, int]]:
    """Returns the seconds of one call, and what the first host has sent on each interface."""
    job.command("clear")
    before = cluster.hosts[0].bytes_sent()
    seconds = job.time(1)
    after = cluster.hosts[0].bytes_sent()
    job.command("check")
    return seconds, {name: after[name] - before[name] for name in cluster.network.interfaces}


def measure(jobs: list[Job], case: Case, cluster: Cluster, turns: int) -> dict[str, Sample]:
    """The libraries alternate, since a machine's speed drifts, and each turn begins with the next."""
    repeats = {job: warm_up(job, case, cluster) for job in jobs}
    seconds: dict[Job, list[float]] = {job: [] for job in jobs}
    # A large call's checked run is its last turn.
    for turn in range(turns - bool(case.traffic)):
        first = turn % len(jobs)
        for job in jobs[first:] + jobs[:first]:
            seconds[job].append(job.time(repeats[job]))
    samples = {}
    for job in jobs:
        last, bytes_sent = checked_run(job, cluster)
        samples[job.name] = Sample(seconds[job] + [last] * bool(case.traffic), bytes_sent)
    return samples


def plain_tcp(launch: Launcher, cluster: Cluster, traffic: int, turns: int) -> float:
    """The bytes that each host sends in a second, while it receives as many."""
    cluster = replace(cluster, ranks_per_host=1)
    job = Job(TCP, launch, cluster)
    sample = measure([job], Case("ring", traffic, traffic=traffic), cluster, turns)[TCP]
    job.stop()
    return traffic / median(sample.seconds)


def rows_of(
    name: str, layout: str, launchers: dict[str, Launcher], switch: str, options: argparse.Namespace
) -> Iterator[Row]:
    """Makes the hosts, starts each library once, and measures all calls."""
    network, (hosts, ranks_per_host) = networks(options.mbits)[name], LAYOUTS[layout]
    connections = options.connections if network.delay_ms else 1
    cluster = Cluster(network, create_hosts(hosts, network, switch), ranks_per_host, connections)
    traffic = math.ceil(sum(network.mbits) * BYTES_PER_MBIT * options.scale)
    tcp = plain_tcp(launchers[TCP], cluster, traffic, options.turns) if TCP in launchers else None
    jobs = [Job(library, launchers[library], cluster) for library in launchers if library != TCP]
    for call in options.calls:
        case = case_of(call, cluster, traffic)
        yield Row(name, layout, case, measure(jobs, case, cluster, options.turns), tcp)
    for job in jobs:
        job.stop()


# Reporting


def print_cells(cells: Iterable[str]) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def figure(row: Row, library: str) -> str:
    traffic = row.case.traffic
    if library == TCP:
        speed = traffic and row.tcp_bytes_per_second
        return f"{speed / 1e6:,.1f}" if speed else ""
    seconds = row.seconds(library)
    return f"{traffic / seconds / 1e6:,.1f}" if traffic else duration(seconds * 1e6)


def print_row(row: Row, libraries: Iterable[str]) -> None:
    case = row.case
    call = f"{case.calls} × " * (case.calls > 1) + f"`{case.operation}`, {size_name(case.size)}"
    ratio = "" if row.ratio is None else f"{row.ratio:.2f}"
    figures = (figure(row, library) for library in libraries)
    print_cells(
        [row.network, row.layout, call, *figures, f"**{ratio} lost**" if row.is_lost else ratio]
    )


def print_summary(rows: list[Row]) -> None:
    if ratios := [row.ratio for row in rows if row.ratio is not None]:
        lost = sum(row.is_lost for row in rows)
        print(f"\nWe lose {lost} of {len(ratios)} cases by more than {TOLERANCE - 1:.0%}.", end=" ")
        print(f"Speed-up: geometric mean {geometric_mean(ratios):.2f}, worst {min(ratios):.2f}.")


def save(path: Path, conditions: list[str], rows: list[Row]) -> None:
    figures = [asdict(row) | {"ratio": row.ratio, "lost": row.is_lost} for row in rows]
    path.write_text(json.dumps({"conditions": conditions, "rows": figures}, indent=1) + "\n")


# Setting up


def find_libraries(
    options: argparse.Namespace, folder: Path
) -> tuple[dict[str, Launcher], list[str]]:
    """Returns how to start each library, and their versions."""
    source = "network_rank.c"
    ours = build(compiler_for(options.prefix.resolve()), folder / "ours", ["-linfiniccl"], source)
    launchers: dict[str, Launcher] = {OURS: partial(launch_ours, ours)}
    versions = []
    if "gloo" in options.peers:
        try:
            import network_gloo
        except ImportError as error:
            raise Failure(f"Gloo needs torch ({error}); see --peers") from None
        launchers[GLOO] = partial(launch_forks, network_gloo.GlooRank)
        versions.append(network_gloo.VERSION)
    if "mpi" in options.peers:
        mpirun = shutil.which(options.mpi)
        if not mpirun or not is_open_mpi((mpi := Mpi(Path(mpirun).absolute())).version()):
            raise Failure(f"{options.mpi} is missing, or not Open MPI's; see --mpi and --peers")
        program = build(mpi.compiler(), folder / "mpi", ["-DWITH_MPI"], source)
        launchers[MPI] = partial(launch_open_mpi, mpi.mpirun, program)
        versions.append(f"{MPI} {mpi.version().splitlines()[0].split()[-1]}")
    if "tcp" in options.peers:
        launchers[TCP] = partial(launch_forks, TcpRank)
    return launchers, versions


def conditions_of(options: argparse.Namespace) -> list[str]:
    congestion_control = Path("/proc/sys/net/ipv4/tcp_congestion_control").read_text().strip()
    settings = [it for it in os.environ if it.startswith("INFINICCL_") and "SECRET" not in it]
    return [
        f"{len(os.sched_getaffinity(0))} cores",
        f"links of {options.mbits} Mbit/s",
        f"TCP with {congestion_control}",
        f"medians of {options.turns} turns",
        *(f"{name}={os.environ[name]}" for name in settings),
    ]


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)

    def add_selection(flag: str, known: Iterable[str]) -> None:
        names = list(known)

        def parse(text: str) -> list[str]:
            chosen = list(dict.fromkeys(filter(None, text.split(","))))
            if unknown := [name for name in chosen if name not in names]:
                raise argparse.ArgumentTypeError(f"{unknown[0]} is none of {', '.join(names)}")
            return chosen

        parser.add_argument(flag, type=parse, default=names, help=f"some of {','.join(names)}")

    def add_number(flag: str, default: float, least: float, meaning: str) -> None:
        def number(text: str) -> float:
            if not least <= (value := type(default)(text)) < math.inf:
                raise argparse.ArgumentTypeError(f"it must be at least {least}")
            return value

        parser.add_argument(flag, type=number, default=default, help=f"{meaning} ({default})")

    parser.add_argument("prefix", type=Path, help="our installation")
    add_selection("--networks", networks(0))
    add_selection("--layouts", LAYOUTS)
    add_selection("--calls", [*LARGE_CALLS, *SMALL_CALLS])
    add_selection("--peers", PEERS)
    add_number("--turns", 3, 1, "how often each library is timed in each case")
    add_number("--mbits", 1000, 10, "the speed of a link, which the large sizes follow")
    add_number("--scale", 1.0, 0.001, "multiplies the large sizes")
    parser.add_argument(
        "--connections",
        type=int,
        choices=[1, 2, 4, 8, 16],
        default=4,
        help="of Gloo and Open MPI to each peer on the delayed link (%(default)s)",
    )
    parser.add_argument("--mpi", default="mpirun", metavar="MPIRUN", help="Open MPI's launcher")
    parser.add_argument("--json", type=Path, metavar="FILE", help="save every turn's time too")
    options = parser.parse_args()
    if not (options.prefix / "lib/libinfiniccl.so").exists():
        parser.error(f"{options.prefix} has no lib/libinfiniccl.so; see scripts/install.sh")
    if os.geteuid() != 0:
        parser.error("making network namespaces needs root")
    return options


def main() -> None:
    options = parse_options()
    rows: list[Row] = []
    failed = []
    folder = private_folder()
    launchers, versions = find_libraries(options, folder)
    switch = build(["cc"], folder / "delay_switch", [], "delay_switch.c")
    conditions = [*versions, *conditions_of(options)]
    print(f"{', '.join(conditions)}. Large calls are in MB/s for each host.\n")
    columns = ["Network", "Layout", "Call", *launchers, "Speed-up"]
    print_cells(columns)
    print_cells("---" for _ in columns)
    for network, layout in product(options.networks, options.layouts):
        try:
            for row in isolated(partial(rows_of, network, layout, launchers, switch, options)):
                print_row(row, launchers)
                rows.append(row)
                if options.json:
                    save(options.json, conditions, rows)
        except Failure:
            failed.append(f"{network} with {layout}")
    print_summary(rows)
    if failed:
        raise Failure(f"these have not finished: {', '.join(failed)}")


if __name__ == "__main__":
    try:
        main()
    except (Failure, OSError, subprocess.SubprocessError) as error:
        sys.exit(f"network.py: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
