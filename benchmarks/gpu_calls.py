"""The calls that the GPU benchmark times. Each is checked once, and returned to be repeated."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.distributed_c10d import _coalescing_manager

HOST_CALLS = 100
"""How many calls are enqueued before one synchronization, when their host time is measured."""

Call = Callable[[], object]


class Place(NamedTuple):
    rank: int
    device: torch.device
    group: Any
    """None if nothing is sent."""

    def values(self, rank: int, size: int) -> Tensor:
        """`size` bytes that differ between ranks and chunks, and whose sums are exact."""
        numbers = torch.arange(size // 4, dtype=torch.int32, device=self.device)
        return ((numbers + 1000 * rank) % 65521).float()


def _checked(call: Call, output: Tensor, expected: Tensor) -> Call:
    call()
    torch.testing.assert_close(output, expected, rtol=0, atol=0)
    return call


def all_reduce(place: Place, size: int) -> Call:
    tensor, expected = place.values(place.rank, size), place.values(0, size) + place.values(1, size)
    call = _checked(lambda: dist.all_reduce(tensor, group=place.group), tensor, expected)
    # Repeated sums would overflow.
    tensor.zero_()
    return call


def broadcast(place: Place, size: int) -> Call:
    tensor = place.values(place.rank, size)
    return _checked(lambda: dist.broadcast(tensor, 0, place.group), tensor, place.values(0, size))


def all_gather(place: Place, size: int) -> Call:
    blocks = [place.values(rank, size // 2) for rank in range(2)]
    whole = torch.zeros(size // 4, device=place.device)
    call = partial(dist.all_gather_into_tensor, whole, blocks[place.rank], place.group)
    return _checked(call, whole, torch.cat(blocks))


def all_to_all(place: Place, size: int) -> Call:
    input, output = place.values(place.rank, size), torch.zeros(size // 4, device=place.device)
    expected = torch.cat([place.values(rank, size).chunk(2)[place.rank] for rank in range(2)])
    call = partial(dist.all_to_all_single, output, input, group=place.group)
    return _checked(call, output, expected)


def round_trip(place: Place, size: int) -> Call:
    sent, received = place.values(0, size), torch.zeros(size // 4, device=place.device)

    def call() -> None:
        if place.rank == 0:
            dist.send(sent, 1, place.group)
            dist.recv(received, 1, place.group)
        else:
            dist.recv(received, 0, place.group)
            dist.send(received, 0, place.group)

    return _checked(call, received, sent)


def exchange(place: Place, size: int) -> Call:
    peer = 1 - place.rank
    sent, received = place.values(place.rank, size), torch.zeros(size // 4, device=place.device)

    def call() -> None:
        # This is what `batch_isend_irecv` does from torch 2.14.
        with _coalescing_manager(place.group, place.device):
            dist.isend(sent, peer, place.group)
            dist.irecv(received, peer, place.group)

    return _checked(call, received, place.values(peer, size))


def copies(place: Place, size: int) -> Call:
    """Each GPU rank copies `size` bytes to pinned memory, and as many from it at the same time."""
    if place.device.type == "cpu":
        return lambda: None
    on_gpu = [place.values(rank, size) for rank in range(2)]
    pinned = [tensor.cpu().pin_memory() for tensor in on_gpu]
    down, up = torch.cuda.Stream(), torch.cuda.Stream()

    def call() -> None:
        with down:
            pinned[0].copy_(on_gpu[0], non_blocking=True)
        with up:
            on_gpu[1].copy_(pinned[1], non_blocking=True)

    return call


def host_calls(place: Place, size: int, is_async: bool) -> Call:
    tensor, group = place.values(0, size), place.group

    def call() -> None:
        for _ in range(HOST_CALLS):
            work = dist.all_reduce(tensor, group=group, async_op=is_async)
            if is_async:
                work.wait()

    return _checked(call, tensor, tensor.clone())


CALLS: dict[str, Callable[[Place, int], Call]] = {
    "all_reduce": all_reduce,
    "broadcast": broadcast,
    "all_gather": all_gather,
    "all_to_all": all_to_all,
    "round_trip": round_trip,
    "exchange": exchange,
    "copies": copies,
    "async_calls": partial(host_calls, is_async=True),
    "sync_calls": partial(host_calls, is_async=False),
}
