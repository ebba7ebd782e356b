"""The `Work` objects that calls return to torch."""

from __future__ import annotations

import contextlib
import threading
from collections import OrderedDict
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from .._errors import Error, InvalidUsage
from .._native import Enqueued, Request
from .._time import wait_for_request, wait_until
from ._batch import Batch
from ._devices import module_of
from ._tracing import profiled, uncompiled
from ._versions import FORGETS_WORKS

if TYPE_CHECKING:
    from ._rank import Rank

# The number is bounded because programs may drop a `Work` unused. C++ has far fewer in flight.
_MAX_KEPT = 1024
_kept: OrderedDict[int, Work] = OrderedDict()


class Work(dist.Work):
    """A batch that has completed, or is enqueued on the caller's own stream."""

    __slots__ = ("_batch",)

    def __init__(self, batch: Batch):
        super().__init__()
        self._batch = batch

    def kept_until_used(self) -> Work:
        """Keeps this `Work` alive until C++ waits for it or takes its future, and returns it."""
        if FORGETS_WORKS:
            _kept[id(self)] = self
            if len(_kept) > _MAX_KEPT:
                _kept.popitem(last=False)
        return self

    @uncompiled
    def wait(self, timeout: timedelta | None = None) -> bool:
        if FORGETS_WORKS:
            _kept.pop(id(self), None)
        return True

    def is_completed(self) -> bool:
        return True

    def exception(self) -> Any:
        return None

    def is_success(self) -> bool:
        return self.exception() is None

    def synchronize(self) -> None:
        self.wait()

    def block_current_stream(self) -> None:
        self.wait()

    def result(self) -> list[Tensor]:
        return self._batch.results

    @uncompiled
    def get_future(self) -> Future[list[Tensor]]:
        _kept.pop(id(self), None)
        devices: list[Any] = [tensor.device for tensor in self._batch.on_device[:1]]
        future: Future[list[Tensor]] = Future(devices=devices)
        future.set_result(self.result())
        return future


class HostWork(Work):
    """A batch in flight that the host waits for. The first thread to see it complete makes its copies."""

    __slots__ = ("_finishing", "_future", "_limit", "_rank", "_request", "number")

    def __init__(
        self, batch: Batch, rank: Rank, request: Request, limit: float | None, number: int | None
    ):
        """`number` is a collective's sequence number, and None for point-to-point calls.

        Collectives complete in the order of their numbers.
        """
        super().__init__(batch)
        self._rank, self._request, self._limit, self.number = rank, request, limit, number
        self._finishing = threading.Lock() if batch.pending_copies else None
        self._future: Future[list[Tensor]] | None = None

    def _complete(self) -> list[int]:
        senders = self.wait_and_copy()
        if self.number is not None and self._rank.unfinished:
            self._rank.finish_up_to(self.number)
        return senders

    def _complete_or_report(self) -> list[int]:
        try:
            return self._complete()
        except Error as error:
            raise self._rank.report(error) from None

    def wait_and_copy(self) -> list[int]:
        """Waits, makes its copies, and returns the senders of its receives from any rank."""
        try:
            envelopes = self._request.wait(self._limit)
        except Error as error:
            raise self._rank.with_global_culprit(error) from None
        if self._finishing is not None:
            with self._finishing:
                self._batch.finish()
        return [envelope.sender for envelope in envelopes]

    @profiled("wait")
    def wait(self, timeout: timedelta | None = None) -> bool:
        if timeout:
            wait_for_request(self._request, timeout.total_seconds())
        self._complete_or_report()
        return super().wait() if FORGETS_WORKS else True

    @uncompiled
    def is_completed(self) -> bool:
        is_done = self._request.is_done()
        if is_done:
            with contextlib.suppress(Error):
                self._complete()
        return is_done

    @uncompiled
    def exception(self) -> Any:
        try:
            if self._request.is_done():
                self._complete_or_report()
        except Error as error:
            return error
        return None

    @uncompiled
    def source_rank(self) -> int:
        senders = self._complete_or_report()
        if not senders:
            raise InvalidUsage("only a receive from any rank has a source rank to tell")
        return senders[0]

    _source_rank = source_rank

    @uncompiled
    def get_future(self) -> Future[list[Tensor]]:
        _kept.pop(id(self), None)
        if self._future is None:
            # DDP would mistake the value of `set_exception` for a result, whereas an exception from
            # a callback is an error in C++ too.
            trigger: Future[None] = Future()
            self._future = trigger.then(self._wait_for_results)
            if self._request.is_done():
                trigger.set_result(None)
            else:
                self._rank.complete(lambda: trigger.set_result(None), self.number is not None)
        return self._future

    def _wait_for_results(self, _trigger: object) -> list[Tensor]:
        self._complete()
        return self.result()


class DeviceWork(Work):
    """A batch that is enqueued on the backend's stream. `wait` makes the caller's stream wait."""

    __slots__ = ("_enqueued", "_rank", "_stream")

    def __init__(self, batch: Batch, rank: Rank, stream: Any, enqueued: Enqueued):
        super().__init__(batch)
        self._rank, self._stream, self._enqueued = rank, stream, enqueued

    @uncompiled
    def wait(self, timeout: timedelta | None = None) -> bool:
        if timeout:
            if not self.is_completed():
                self._rank.comm.allow_wait(self._enqueued.timeout, timeout.total_seconds())
            # A stream that is blocked by a failure resumes only once the program has seen the
            # error.
            wait_until(
                lambda: self.is_completed() or not self.is_success(), timeout.total_seconds()
            )
        self._enqueued.make_stream_wait(self._rank.current_stream_handle())
        self._rank.check()
        return super().wait() if FORGETS_WORKS else True

    @uncompiled
    def is_completed(self) -> bool:
        return self._enqueued.is_done()

    @uncompiled
    def exception(self) -> Any:
        return self._rank.failure()

    @uncompiled
    def get_future(self) -> Future[list[Tensor]]:
        with module_of(self._rank.device).stream(self._stream):
            return super().get_future()
