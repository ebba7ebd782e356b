"""The backend of a group that the program requested as Gloo or NCCL."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from datetime import timedelta
from typing import Any

import torch
from torch._C import _distributed_c10d as c10d

from .._errors import Error
from .._replace import replacing
from ._backend import Backend
from ._devices import CPU
from ._rank import Rank
from ._tracing import tensors_in, uncompiled

_COLLECTIVES = "all", "_allgather", "broadcast", "gather", "reduce", "_reduce", "scatter"
"""The prefixes of the collectives' method names."""

successor: ContextVar[Backend | None] = ContextVar("successor", default=None)
"""While torch creates the group that replaces a shrunk one: its backend, which is connected."""


def create(options: Any, bound: torch.device | None) -> Backend:
    """Creates the backend of any group. `bound` is the user's `device_id`."""
    backend = successor.get()
    if backend is not None:
        return backend
    asked = replacing.get() or {}
    if set(asked) == {"cpu"}:
        return Backend.create(options, CPU)
    backend = Backend.create(options, bound)
    if "cpu" not in asked or len(set(asked.values())) == 1:
        return backend
    options.store = _for_host(options.store)
    return BackendPair(backend, Backend.create(options, CPU), bound is not None)


class BackendPair(Backend):
    """Replaces both backends of "cpu:gloo,cuda:nccl", and has a communicator for each.

    Programs rely on the two being unordered: `checkpoint.async_save` runs collectives of CPU
    tensors on a separate thread during training. Point-to-point calls are unordered anyway.
    """

    _host: Backend

    def __init__(self, device: Backend, host: Backend, is_bound: bool):
        super().__init__(device.this_rank)
        self._host, self._is_bound = host, is_bound
        self._coalescing_thread: int | None = None

    def _is_for_host(self, arguments: Sequence[Any]) -> bool:
        if self._open_batch is not None and self._coalescing_thread == threading.get_ident():
            return False
        first = next(tensors_in(arguments), None)
        return first is not None and first.is_cpu

    @uncompiled
    def barrier(self, opts: Any = None) -> Any:
        # This is how torch chooses between two backends.
        if self._is_bound or getattr(opts, "device_ids", None):
            return super().barrier(opts)
        return self._host.barrier(opts)

    @uncompiled
    def monitored_barrier(self, opts: Any, wait_all_ranks: bool = False) -> None:
        self._host.monitored_barrier(opts, wait_all_ranks)

    @uncompiled
    def start_coalescing(self, device: torch.device | None = None) -> None:
        self._coalescing_thread = threading.get_ident()
        super().start_coalescing(device)

    _start_coalescing = start_coalescing

    def split(self, store: c10d.Store, ranks: Sequence[int], opts: Any) -> Backend | None:
        device = super().split(store, ranks, opts)
        host = self._host.split(_for_host(store), ranks, opts)
        return None if device is None or host is None else BackendPair(device, host, self._is_bound)

    def successor(self, survivor: Rank) -> Backend:
        """The second communicator is split from the first, so that both have the same ranks."""
        try:
            comm = survivor.comm.split(0, survivor.rank)
        except Error:
            # Some ranks may have succeeded. All now get a failed group, and recover from that one.
            survivor.abort()
            comm = None
        host = Rank(comm or survivor.comm, survivor.global_ranks, survivor.timeout, CPU)
        host.trusts_store = False
        return BackendPair(Backend(survivor), Backend(host), self._is_bound)

    def set_timeout(self, timeout: timedelta) -> None:
        super().set_timeout(timeout)
        self._host.set_timeout(timeout)

    def abort(self) -> None:
        super().abort()
        self._host.abort()

    def shutdown(self) -> None:
        try:
            super().shutdown()
        finally:
            self._host.shutdown()


def _for_host(store: c10d.Store) -> c10d.Store:
    return c10d.PrefixStore("host/", store)


def _routed(method: Callable[..., Any]) -> Callable[..., Any]:
    def call(self: BackendPair, *arguments: Any, **keywords: Any) -> Any:
        return method(self._host if self._is_for_host(arguments) else self, *arguments, **keywords)

    return uncompiled(call)


for _name, _method in vars(Backend).items():
    if _name.startswith(_COLLECTIVES):
        setattr(BackendPair, _name, _routed(_method))
