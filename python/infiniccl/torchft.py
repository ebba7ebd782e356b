"""A process group for torchft. Importing this module imports torchft.

manager = torchft.Manager(pg=infiniccl.torchft.ProcessGroup(), ...)
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch.futures import Future
from torchft.process_group import ProcessGroupWrapper

from ._autoload import NAME
from ._errors import Error, InvalidUsage
from .torch import _devices
from .torch._backend import Backend
from .torch._batch import Batch
from .torch._rank import Rank
from .torch._tensors import is_known_float
from .torch._work import Work

__all__ = ["ProcessGroup"]


class ProcessGroup(ProcessGroupWrapper):  # type: ignore[misc]
    """Takes the place of torchft's `ProcessGroupGloo` or `ProcessGroupNCCL`.

    It accepts tensors on the CPU and on one device. After a failure, `errored` returns the cause
    until the next quorum has configured the group again.

    Args:
        timeout: How long configuring the group, or a call, may wait without progress.
        device: This rank's device. By default, it is chosen as for any of our process groups.
    """

    def __init__(
        self, timeout: timedelta = timedelta(seconds=60), device: torch.device | None = None
    ):
        super().__init__(timeout)
        self._device = device
        self._pg: Backend | None = None

    def _create_pg(self, store: object, rank: int, world_size: int) -> Backend:
        device = _devices.choose(self._device, self._group_rank or 0)
        # The manager waits for the device before it asks `errored`, so no stream may stay blocked.
        ranks = range(world_size)
        return Backend(Rank.join(store, rank, ranks, self._timeout, *device, holds_integers=False))

    @property
    def parent(self) -> Backend:
        if self._pg is None:
            raise InvalidUsage("the process group has not been configured, or has been shut down")
        return self._pg

    def allreduce(self, tensors: list[Tensor], opts: object) -> Any:
        """A failure fills floating-point tensors with NaN, and only `errored` reports it.

        torchft's DDP ends the replica if the wait for a gradient raises, whereas an error from
        `errored` makes the manager drop the step.
        """
        this_rank = self.parent.this_rank
        if not all(is_known_float(it.dtype) for it in tensors):
            return super().allreduce(tensors, opts)
        try:
            work = super().allreduce(tensors, opts)
        except Error as error:
            _poison_or_raise(error, this_rank, tensors)
            work = None
        return _PoisoningWork(work, this_rank, tensors)

    def errored(self) -> Exception | None:
        """Returns the group's failure, once the calls on the current stream have ended."""
        backend = self._pg
        if backend is None:
            return None
        device = backend.this_rank.device
        if device.type != "cpu":
            _devices.module_of(device).current_stream(device).synchronize()
        return backend.this_rank.failure()

    def abort(self, errored: bool = True) -> None:
        """Fails the group on every rank. torchft passes False before it configures the group."""
        backend = self._pg
        if not errored:
            self.shutdown()
        elif backend is not None:
            backend.abort()

    def shutdown(self) -> None:
        backend, self._pg = self._pg, None
        if backend is not None:
            backend.this_rank.cancel_unfinished()
            backend.shutdown()

    def set_timeout(self, timeout: timedelta) -> None:
        super().set_timeout(timeout)
        if self._pg is not None:
            self._pg.set_timeout(timeout)

    def rank(self) -> int:
        return self.parent.this_rank.rank

    def getBackendName(self) -> str:
        return f"torchft-{NAME}"


class _PoisoningWork(Work):
    """An all-reduce that turns its group's failure into NaN. `work` is None if it has ended."""

    def __init__(self, work: Work | None, this_rank: Rank, tensors: Sequence[Tensor]):
        batch = Batch()
        batch.results += tensors
        batch.on_device += (it for it in tensors if not it.is_cpu)
        super().__init__(batch)
        self._work, self._this_rank = work or Work(batch), this_rank

    def wait(self, timeout: timedelta | None = None) -> bool:
        try:
            self._work.wait(timeout)
        except Error as error:
            _poison_or_raise(error, self._this_rank, self.result())
        return True

    def is_completed(self) -> bool:
        return self._work.is_completed()

    def exception(self) -> Any:
        return self._work.exception()

    def get_future(self) -> Future[list[Tensor]]:
        return self._work.get_future().then(self._results)

    def _results(self, _ended: object) -> list[Tensor]:
        self.wait()
        return self.result()


def _poison_or_raise(error: Error, this_rank: Rank, tensors: Sequence[Tensor]) -> None:
    """Raises `error` unless the group has failed, so that `errored` reports it."""
    if this_rank.failure() is None:
        raise error
    for tensor in tensors:
        tensor.detach().fill_(math.nan)
