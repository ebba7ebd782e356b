"""Starts each library's ranks on the hosts, tuned for the network, and gives them commands.

A rank connects to a Unix socket once its library has started, and sleeps there between commands. It
answers each with a line that holds a number, and exits if a call fails or a result is wrong.

    prepare OPERATION BYTES CALLS   Allocates for CALLS calls in a group, each of that size.
    clear                           Restores the buffers to their state before a call.
    run NANOSECONDS REPEATS         Starts at that time of the monotonic clock, and answers with the
                                    time in seconds at which it has finished.
    check                           Checks the result of one run of one repeat since `clear`.
"""

from __future__ import annotations

import os
import secrets
import shlex
import socket
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from typing import Protocol

from network_hosts import SCRATCH, Failure, Host, Network

LIMIT = 30
"""The seconds that a library has to start, and then for each command."""

START_NOTICE_NS = 3_000_000


@dataclass(frozen=True)
class Cluster:
    network: Network
    hosts: list[Host]
    ranks_per_host: int
    connections: int
    """How many connections Gloo and Open MPI make to a peer on each link."""

    @property
    def rank_hosts(self) -> list[Host]:
        return [host for host in self.hosts for _ in range(self.ranks_per_host)]


Launcher = Callable[[Cluster, str], list[int]]
"""Starts ranks that connect to the given socket, and returns the ids of the processes it made."""


class Job:
    """The running ranks of one library."""

    def __init__(self, name: str, launch: Launcher, cluster: Cluster) -> None:
        self.name, path = name, str(SCRATCH / f"{name}.socket")
        self.sockets: list[socket.socket] = []
        with socket.create_server(path, family=socket.AF_UNIX) as listener:
            processes, deadline = launch(cluster, path), time.monotonic() + LIMIT
            listener.settimeout(0.1)
            while len(self.sockets) < len(cluster.rank_hosts):
                try:
                    self.sockets.append(listener.accept()[0])
                except socket.timeout:
                    has_ended = any(os.waitpid(it, os.WNOHANG)[0] for it in processes)
                    if has_ended or time.monotonic() > deadline:
                        raise Failure(f"{name} has not started") from None
        for connection in self.sockets:
            connection.settimeout(LIMIT)
        self.answers = [connection.makefile() for connection in self.sockets]

    def command(self, line: str) -> list[float]:
        try:
            for connection in self.sockets:
                connection.sendall(f"{line}\n".encode())
            return [float(answers.readline()) for answers in self.answers]
        except socket.timeout:
            raise Failure(f"{self.name} has not answered `{line}` in {LIMIT} s") from None
        except (OSError, ValueError):
            raise Failure(f"a rank of {self.name} has exited at `{line}`") from None

    def time(self, repeats: int) -> float:
        """The seconds for each repeat, from the ranks' common start until the last has finished.

        The hosts share a clock, so no library's barrier, which a delay would skew, is involved.
        """
        start = time.monotonic_ns() + START_NOTICE_NS
        return (max(self.command(f"run {start} {repeats}")) - start / 1e9) / repeats

    def stop(self) -> None:
        for connection in self.sockets:
            connection.shutdown(socket.SHUT_WR)
        for answers in self.answers:
            answers.read()


class Rank(Protocol):
    """A rank in Python. `network_rank.c` is the same in C."""

    def prepare(self, operation: str, size: int, calls: int) -> None: ...
    def clear(self) -> None: ...
    def call(self) -> None: ...
    def barrier(self) -> None: ...
    def is_right(self) -> bool: ...


def serve(create: Callable[[], Rank], path: str) -> None:
    rank = create()
    # It stays open until the exit. Otherwise the run could end before an error has been printed.
    driver = socket.socket(socket.AF_UNIX)
    driver.connect(path)
    for line in driver.makefile():
        (command, *words), answer = line.split(), 0.0
        if command == "prepare":
            rank.prepare(words[0], int(words[1]), int(words[2]))
        elif command == "clear":
            rank.clear()
        elif command == "run":
            time.sleep(max(int(words[0]) / 1e9 - time.monotonic(), 0))
            for _ in range(int(words[1])):
                rank.call()
            answer = time.monotonic()
            rank.barrier()
        elif not rank.is_right():
            raise Failure(f"{type(rank).__name__} has a wrong result")
        driver.sendall(f"{answer}\n".encode())


def launch_forks(create: Callable[[Cluster, int], Rank], cluster: Cluster, path: str) -> list[int]:
    """Forks the ranks, which spares each the seconds that it takes to import torch."""
    return [
        host.start(partial(serve, partial(create, cluster, rank), path))
        for rank, host in enumerate(cluster.rank_hosts)
    ]


def launch_ours(program: str, cluster: Cluster, path: str) -> list[int]:
    """Says only who the ranks are, and where they meet."""
    job = os.environ | {
        "WORLD_SIZE": str(len(cluster.rank_hosts)),
        "MASTER_ADDR": cluster.hosts[0].address(),
        "MASTER_PORT": "29500",
        "INFINICCL_SECRET": secrets.token_hex(),
    }
    return [
        host.start(partial(os.execve, program, [program, path], job | {"RANK": str(rank)}))
        for rank, host in enumerate(cluster.rank_hosts)
    ]


def open_mpi_tuning(cluster: Cluster) -> dict[str, object]:
    interfaces = cluster.network.interfaces
    # The switch of a delayed link needs a core too.
    busy = len(cluster.rank_hosts) + bool(cluster.network.delay_ms)
    stripes = max(len(interfaces) * cluster.connections, 4)
    tuning: dict[str, object] = {
        "pml": "ob1",
        "btl": "self,vader,tcp",
        "btl_tcp_if_include": ",".join(interfaces),
        "btl_tcp_links": cluster.connections,
        # Otherwise it stripes only over the connections with the lowest latency.
        "pml_ob1_use_all_rdma": 1,
        "pml_ob1_max_rdma_per_request": stripes,
        "pml_ob1_max_send_per_range": stripes,
        "mpi_yield_when_idle": int(busy > len(os.sched_getaffinity(0))),
    }
    # Large messages are striped by bandwidth, and small ones take the lowest latency. Without
    # weights of their own, an interface's further connections would get half of the first's.
    for (name, speed), index in product(interfaces.items(), range(cluster.connections)):
        tuning[f"btl_tcp_bandwidth_{name}:{index}"] = speed
        is_first_choice = speed == max(interfaces.values()) and index == 0
        tuning[f"btl_tcp_latency_{name}:{index}"] = 100 if is_first_choice else 200
    return tuning


def launch_open_mpi(mpirun: Path, program: str, cluster: Cluster, path: str) -> list[int]:
    # Open MPI splits its agent's command at spaces, which a script's path here does not have.
    agent, hosts_program = SCRATCH / "remote-shell", Path(__file__).with_name("network_hosts.py")
    agent.write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, str(hosts_program)])} "$@"\n')
    agent.chmod(0o700)
    slots = ",".join(f"{host.address()}:{cluster.ranks_per_host}" for host in cluster.hosts)
    command = [str(mpirun), "--allow-run-as-root", "--stdin", "none", "--host", slots]
    # Every host would bind its ranks to the same cores.
    command += ["--map-by", "slot", "--bind-to", "none"]
    for name, value in {"plm_rsh_agent": agent, **open_mpi_tuning(cluster)}.items():
        command += ["--mca", name, str(value)]
    return [cluster.hosts[0].start(partial(os.execv, mpirun, [*command, program, path]))]
