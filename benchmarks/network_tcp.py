"""A rank of network.py with no library, which shows what plain TCP carries on the network."""

from __future__ import annotations

import socket
import time
from concurrent.futures import ThreadPoolExecutor

from network_jobs import Cluster

PORT = 29600
PATTERN = bytes(range(251))


class TcpRank:
    """Sends to the next host and receives from the previous one, with one stream on each link.

    The links share the bytes by their speeds. There must be one rank on each host.
    """

    def __init__(self, cluster: Cluster, rank: int) -> None:
        self.speeds, hosts = cluster.network.mbits, cluster.hosts
        links, following = range(len(self.speeds)), hosts[(rank + 1) % len(hosts)]
        listeners = [socket.create_server((hosts[rank].address(link), PORT)) for link in links]
        self.senders = [connect(following.address(link)) for link in links]
        self.receivers = [listener.accept()[0] for listener in listeners]
        self.threads = ThreadPoolExecutor(2 * len(links))

    def prepare(self, operation: str, size: int, calls: int) -> None:
        shares = [size * speed // sum(self.speeds) for speed in self.speeds]
        self.inputs = [(PATTERN * (share // len(PATTERN) + 1))[:share] for share in shares]

    def clear(self) -> None:
        self.outputs = [bytearray(b"\xff") * len(it) for it in self.inputs]

    def call(self) -> None:
        sends = self.threads.map(socket.socket.sendall, self.senders, self.inputs)
        receives = self.threads.map(receive, self.receivers, self.outputs)
        list(zip(sends, receives))

    def barrier(self) -> None:
        """The kernel sends what is left, whatever this process does."""

    def is_right(self) -> bool:
        return all(sent == received for sent, received in zip(self.inputs, self.outputs))


def connect(address: str) -> socket.socket:
    """Retries until the host listens. The job's limit on starting ends this too."""
    while True:
        try:
            connection = socket.create_connection((address, PORT))
        except ConnectionRefusedError:
            time.sleep(0.01)
        else:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            return connection


def receive(connection: socket.socket, output: bytearray) -> None:
    if connection.recv_into(output, len(output), socket.MSG_WAITALL) < len(output):
        raise ConnectionError("the previous host has closed its connection")
