"""Makes hosts out of network namespaces, and joins them with capped or delayed links.

As a program it stands in for ssh: `network_hosts.py ADDRESS COMMAND...`.
"""

from __future__ import annotations

import ctypes
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

CLONE_NEWNS, CLONE_NEWUTS, CLONE_NEWPID, CLONE_NEWNET = 1 << 17, 1 << 26, 1 << 29, 1 << 30
MS_REC, MS_PRIVATE = 1 << 14, 1 << 18
PR_SET_PDEATHSIG = 1

MTU = 9000
NAMESPACES = Path("/run/netns")
SCRATCH = Path("/run/hosts")
"""Within `isolated`, a folder in memory that vanishes with the hosts."""

LIBC = ctypes.CDLL(None, use_errno=True)


class Failure(Exception):
    """Ends the measurements on one network and layout."""


@dataclass(frozen=True)
class Network:
    mbits: tuple[int, ...]
    """The speed of each link. On a delayed link it is no cap, and only sets the calls' sizes."""
    delay_ms: int = 0

    @property
    def interfaces(self) -> dict[str, int]:
        """The speed of each interface of a host, by its name."""
        return {f"eth{link}": speed for link, speed in enumerate(self.mbits)}


@dataclass(frozen=True)
class Host:
    index: int

    @property
    def name(self) -> str:
        return f"host{self.index}"

    def address(self, link: int = 0) -> str:
        return f"10.20.{link}.{self.index + 1}"

    def enter(self) -> None:
        """Moves this process to the host. Libraries tell hosts apart by name, and read sysfs."""
        with open(NAMESPACES / self.name) as namespace:
            system_call("setns", namespace.fileno(), CLONE_NEWNET)
        system_call("unshare", CLONE_NEWUTS | CLONE_NEWNS)
        system_call("sethostname", self.name.encode(), len(self.name))
        mount("sysfs", "/sys")

    def start(self, body: Callable[[], object]) -> int:
        """Runs `body` in a new process on this host, and returns its id."""

        def entered() -> None:
            self.enter()
            body()

        return fork(entered)

    def bytes_sent(self) -> dict[str, int]:
        links = json.loads(run(f"ip -n {self.name} -json -statistics link"))
        return {link["ifname"]: link["stats64"]["tx"]["bytes"] for link in links}


def system_call(name: str, *arguments: object) -> None:
    if getattr(LIBC, name)(*arguments) != 0:
        raise Failure(f"{name}{arguments}: {os.strerror(ctypes.get_errno())}")


def mount(kind: str, target: str, flags: int = 0) -> None:
    system_call("mount", kind.encode(), target.encode(), kind.encode(), ctypes.c_ulong(flags), None)


def run(command: str) -> str:
    done = subprocess.run(command.split(), capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise Failure(f"{command}: {done.stderr.strip()}")
    return done.stdout


def fork(body: Callable[[], object]) -> int:
    """Runs `body` in a child that dies with this process, and returns its id."""
    if child := os.fork():
        return child
    try:
        system_call("prctl", PR_SET_PDEATHSIG, signal.SIGKILL)
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        body()
        os._exit(0)
    except Failure as failure:
        print(f"network.py: {failure}", file=sys.stderr)
    except Exception:  # noqa: BLE001
        traceback.print_exc()
    finally:
        os._exit(1)


def private_folder() -> Path:
    """Gives this process a `/run` and a `/dev/shm` that vanish with it. `isolated` needs that."""
    system_call("unshare", CLONE_NEWNS)
    mount("none", "/", MS_REC | MS_PRIVATE)
    mount("tmpfs", "/run")
    mount("tmpfs", "/dev/shm")
    for folder in (NAMESPACES, SCRATCH):
        folder.mkdir()
    return Path("/run")


def isolated(body: Callable[[], Iterable[T]]) -> Iterator[T]:
    """Yields what `body` yields in new namespaces, which have no interface that leads out.

    It is the first process of its PID namespace. When it ends, or this process does, the kernel
    therefore kills all that it has started, and so removes the hosts and their files.
    """
    receiver, sender = multiprocessing.Pipe(duplex=False)

    def first_process() -> None:
        mount("proc", "/proc")
        os.environ["TMPDIR"] = str(SCRATCH)
        for item in body():
            sender.send(item)
        sender.send(None)

    def creator() -> None:
        system_call("unshare", CLONE_NEWNET | CLONE_NEWNS | CLONE_NEWPID)
        # Before the fork, in which LLVM's OpenMP makes a file in /dev/shm that is named by the id.
        for folder in ("/dev/shm", NAMESPACES, SCRATCH):
            mount("tmpfs", str(folder))
        os.waitpid(fork(first_process), 0)

    child = fork(creator)
    sender.close()
    try:
        while (item := receiver.recv()) is not None:
            yield item
    except EOFError:
        raise Failure("the run has ended early") from None
    finally:
        receiver.close()
    os.waitpid(child, 0)


def create_hosts(count: int, network: Network, delay_switch: str) -> list[Host]:
    """Call this within `isolated`. Each link is a subnet with a switch of its own."""
    hosts = [Host(index) for index in range(count)]
    for host in hosts:
        run(f"ip netns add {host.name}")
        run(f"ip -n {host.name} link set lo up")
        # A library's connections are idle during the turns of the others.
        run(f"ip netns exec {host.name} sysctl net.ipv4.tcp_slow_start_after_idle=0")
    for link, speed in enumerate(network.mbits):
        if network.delay_ms:
            add_delayed_link(hosts, link, network.delay_ms, delay_switch)
        else:
            add_capped_link(hosts, link, speed)
    return hosts


def bring_up(host: Host, link: int) -> None:
    mac = f"02:00:00:00:{link:02x}:{host.index:02x}"
    run(f"ip -n {host.name} address add {host.address(link)}/24 dev eth{link}")
    run(f"ip -n {host.name} link set eth{link} address {mac} mtu {MTU} up")


def add_capped_link(hosts: list[Host], link: int, mbits: int) -> None:
    # The bucket holds 2 ms of traffic, and at least two packets of segmentation offload.
    cap = f"root tbf rate {mbits}mbit burst {max(250 * mbits, 136 << 10)} latency 50ms"
    run(f"ip link add switch{link} up type bridge")
    for host in hosts:
        port = f"port{link}-{host.index}"
        run(f"ip link add {port} type veth peer name eth{link} netns {host.name}")
        run(f"ip link set {port} mtu {MTU} master switch{link} up")
        run(f"tc -n {host.name} qdisc add dev eth{link} {cap}")
        # Only several senders together can exceed what a host's link receives.
        if len(hosts) > 2:
            run(f"tc qdisc add dev {port} {cap}")
        bring_up(host, link)


def add_delayed_link(hosts: list[Host], link: int, delay_ms: int, delay_switch: str) -> None:
    taps = [f"tap{host.index}" for host in hosts]
    command = [delay_switch, str(delay_ms), *taps]
    switch = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert switch.stdin and switch.stdout
    if not switch.stdout.readline():
        raise Failure("the switch of the delayed link has not started")
    for host, tap in zip(hosts, taps):
        # The queue must hold all that TCP sends while the switch waits for a core.
        run(f"ip link set {tap} netns {host.name} name eth{link} txqueuelen 16384")
        bring_up(host, link)
    switch.stdin.close()


if __name__ == "__main__":
    Host(int(sys.argv[1].rpartition(".")[2]) - 1).enter()
    os.execvp("sh", ["sh", "-c", " ".join(sys.argv[2:])])
