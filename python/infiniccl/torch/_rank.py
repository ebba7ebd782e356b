"""One rank of a process group: how it joins, and how it runs a batch."""

from __future__ import annotations

import contextlib
import itertools
import math
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch

from .. import _native
from .._errors import Error
from .._exit import GRACE, synchronized_at_exit
from .._native import CallTimeout, SideStream
from .._time import wait_until
from ._batch import Batch
from ._completer import Completer
from ._devices import current_stream_getter, handle_of, is_capturing, module_of
from ._work import DeviceWork, HostWork, Work

_open_on_devices: weakref.WeakSet[Rank] = weakref.WeakSet()
# torch allows a timeout of zero, but the library does not.
_MIN_TIMEOUT = 1e-6


class Rank:
    """A communicator, and what torch's calls on it need."""

    is_world = False
    """Whether this is the default group, whose ranks are the global ranks."""

    trusts_store = True
    """False once the ranks have changed: torch's store may be dead, or unknown to new ranks."""

    @staticmethod
    def join(
        store: object,
        rank: int,
        global_ranks: Sequence[int],
        timeout: timedelta,
        device: torch.device,
        device_name: str,
        holds_integers: bool = True,
    ) -> Rank:
        """A collective of the ranks that share `store`."""
        seconds, size = timeout.total_seconds(), len(global_ranks)
        options = _native.Options(seconds, device_name, None, holds_integers)
        try:
            comm = _native.Communicator.join_through(store, rank, size, timeout, options)
        except Error as error:
            raise _with_global_culprit(error, global_ranks) from None
        return Rank(comm, global_ranks, seconds, device)

    def __init__(
        self,
        comm: _native.Communicator,
        global_ranks: Sequence[int],
        timeout: float,
        device: torch.device,
    ):
        self.comm, self.rank, self.size = synchronized_at_exit(comm), comm.rank, comm.size
        self.global_ranks, self.timeout, self.device = list(global_ranks), timeout, device
        self.current_stream_handle = current_stream_getter(device)
        self.has_device = device.type != "cpu"
        self._side: tuple[Any, SideStream] | None = None
        """The stream of asynchronous calls, as torch and as the extension know it."""
        self._completer: Completer | None = None
        self._numbers = itertools.count()
        # A `WeakSet` would run Python code for each work, when it is added and when it is freed.
        self._started: set[weakref.ref[HostWork]] = set()
        self.unfinished: deque[HostWork] = deque()
        """The collectives whose pending copies may not have been made yet, oldest first."""
        self._unfinished_lock = threading.Lock()
        self._failure_reported = False
        self._closed_cleanly = False
        if self.has_device:
            _open_on_devices.add(self)

    def shrink(self, excluded: Sequence[int]) -> Rank:
        if self in _open_on_devices:
            # This is the last point at which an error leaves the program with a group.
            self._check_before_close()
        try:
            return self._without(excluded, self.comm.shrink(excluded))
        except Error as error:
            raise self.with_global_culprit(error) from None

    def recover(self) -> tuple[Rank, list[int], int]:
        """Returns the survivor, the global ranks that are lost, and the completed collectives."""
        try:
            comm, lost, completed = self.comm.recover()
        except Error as error:
            raise self.with_global_culprit(error) from None
        return self._without(lost, comm), [self.global_ranks[rank] for rank in lost], completed

    def _without(self, excluded: Sequence[int], comm: _native.Communicator) -> Rank:
        remaining = [it for rank, it in enumerate(self.global_ranks) if rank not in excluded]
        survivor = Rank(
            comm, range(comm.size) if self.is_world else remaining, self.timeout, self.device
        )
        survivor.is_world, survivor.trusts_store = self.is_world, False
        return survivor

    def set_timeout(self, seconds: float) -> None:
        self.timeout = max(seconds, _MIN_TIMEOUT)
        self.comm.set_timeout(self.timeout)

    def _split_timeout(self, seconds: float) -> tuple[float | None, float | None]:
        """Returns a per-call timeout as `(limit, longer)`, of which at most one is set.

        A timeout that is shorter than the group's limits the wait. A longer one replaces the
        group's timeout.
        """
        return (None, seconds) if seconds > self.timeout else (seconds, None)

    def run(self, batch: Batch, limit: float | None) -> None:
        """Blocks for host memory, and enqueues on the caller's stream for device memory.

        Integers have no NaN to show a failure, so this also blocks for integers on a device.
        """
        longer = None
        if limit is not None:
            limit, longer = self._split_timeout(limit)
        stream = self.current_stream_handle() if batch.on_device else 0
        number = next(self._numbers)
        blocks = batch.on_device and batch.has_integers_on_device()
        try:
            if blocks and self.has_device and not is_capturing(self.device):
                self.comm.start(batch.calls, stream, longer).wait(limit)
            else:
                self.comm.run(batch.calls, stream, limit, CallTimeout(longer) if longer else None)
        except Error as error:
            raise self.report(self.with_global_culprit(error)) from None
        if self.unfinished and not batch.on_device:
            self.finish_up_to(number)
        if batch.pending_copies:
            batch.finish()

    def start(self, batch: Batch, limit: float | None, in_order: bool) -> Work:
        longer = None
        if limit is not None:
            limit, longer = self._split_timeout(limit)
        if batch.on_device and self.has_device:
            # A single message must not hold up the group's later calls, or ranks that each send
            # before they receive would deadlock. A coalesced batch keeps its order with them.
            if not (in_order or batch.is_coalesced or is_capturing(self.device)):
                return self._start_unordered(batch, limit, longer)
            return self.start_on_device(batch, limit, longer)
        try:
            request = self.comm.start(batch.calls, 0, longer)
        except Error as error:
            raise self.report(self.with_global_culprit(error)) from None
        work = HostWork(batch, self, request, limit, next(self._numbers) if in_order else None)
        self._started.add(weakref.ref(work, self._started.discard))
        if in_order and batch.pending_copies:
            self.unfinished.append(work)
        return work

    def _start_unordered(self, batch: Batch, limit: float | None, longer: float | None) -> Work:
        """Starts messages of device tensors, for which the host waits instead of a stream."""
        if batch.pending_copies:
            batch.copy_on_current_stream(self.device)
        try:
            request = self.comm.start(batch.calls, self.current_stream_handle(), longer, True)
        except Error as error:
            raise self.report(self.with_global_culprit(error)) from None
        work = HostWork(batch, self, request, limit, None)
        self._started.add(weakref.ref(work, self._started.discard))
        return work

    def finish_up_to(self, number: int) -> None:
        """Makes the pending copies of the collectives up to `number`, which has completed.

        As with Gloo, a program may drop their `Work` objects and wait only for a later call.
        """
        with self._unfinished_lock:
            while self.unfinished and (self.unfinished[0].number or 0) <= number:
                # It stays listed until then, so a thread that finds none need not take the lock.
                try:
                    self.unfinished[0].wait_and_copy()
                finally:
                    self.unfinished.popleft()

    def start_on_device(self, batch: Batch, limit: float | None, longer: float | None) -> Work:
        """Enqueues `batch` on the side stream, behind the work that is on the caller's."""
        if self._side is None:
            stream = module_of(self.device).Stream(self.device, priority=-1)
            self._side = stream, SideStream(self.comm, handle_of(stream))
        stream, side_stream = self._side
        try:
            enqueued = side_stream.run(batch.calls, self.current_stream_handle(), limit, longer)
        except Error as error:
            raise self.report(self.with_global_culprit(error)) from None
        if batch.pending_copies:
            with module_of(self.device).stream(stream):
                batch.finish()
                enqueued.record(self.current_stream_handle())
        for tensor in batch.on_device:
            tensor.record_stream(stream)
        return DeviceWork(batch, self, stream, enqueued)

    def complete(self, job: Callable[[], object], in_order: bool) -> None:
        """Runs `job`, which waits for a batch and then runs its future's callbacks."""
        if not in_order:
            # A send or receive may take arbitrarily long, and must not delay other futures.
            own = Completer(self.comm)
            own.post(job)
            own.stop()
        elif threading.current_thread() is self._completer:
            # A callback made this call, and may wait for its future next.
            job()
        else:
            if self._completer is None:
                self._completer = Completer(self.comm)
                # Older versions of torch drop a group without shutting it down.
                weakref.finalize(self, self._completer.stop)
            self._completer.post(job)

    def cancel_unfinished(self) -> None:
        """Aborts the group only if calls are in flight, since a peer may be ending its last one.

        To the program, a call that is enqueued on a stream has returned, so it gets time to end.
        """
        try:
            self.comm.synchronize(GRACE)
            self.comm.check()
            works = [reference() for reference in list(self._started)]
            if all(work is None or work.is_completed() for work in works):
                return
        except Error:
            pass
        self.abort()

    def close(self) -> None:
        """Closes the communicator, once the futures of its collectives are complete."""
        completer, self._completer = self._completer, None
        if completer is not None:
            completer.stop()
            if completer is not threading.current_thread():
                completer.join()
        try:
            if self in _open_on_devices:
                self._check_before_close()
        finally:
            _open_on_devices.discard(self)
            with contextlib.suppress(Error):
                self.comm.check()
                self._closed_cleanly = True
            self.comm.close()

    def _check_before_close(self) -> None:
        """Raises any unreported failure, since closing releases the streams that it blocks."""
        groups = list(_open_on_devices)
        if any(rank._failure_reported for rank in groups):
            # The program already knows of a failure. Release the streams that other groups block,
            # since closing would wait for them.
            for rank in groups:
                rank.failure()
        else:
            self.wait_for_streams(self._side and self._side[0])

    def wait_for_streams(self, other: Any = None) -> None:
        """Waits for the current stream and `other`, or raises the failure that blocks them."""
        streams = module_of(self.device).current_stream(self.device), other

        def are_complete() -> bool:
            if all(stream is None or stream.query() for stream in streams):
                return True
            self.check()
            return False

        wait_until(are_complete, math.inf)

    def check(self) -> None:
        """Raises the group's failure, if any, and marks it as reported to the program.

        A raised error must stay in no variable. Its traceback would form a cycle that keeps the
        program's DDP wrapper alive, whose hooks then break the wrapper that replaces it.
        """
        try:
            if not self._closed_cleanly:
                self.comm.check()
        except Error as error:
            raise self.report(self.with_global_culprit(error)) from None

    def failure(self) -> Error | None:
        """Like `check`, but returns the failure."""
        try:
            self.check()
        except Error as error:
            return error
        return None

    def report(self, error: Error) -> Error:
        """Returns `error`, which is about to be raised to the program.

        If it is the group's failure, this releases the streams that are blocked to keep the program
        from reading poisoned integers.
        """
        try:
            self.comm.check()
        except type(error):
            self.abort()
        except Error:
            pass
        return error

    def abort(self) -> None:
        """Fails the group if it has not failed yet, and marks the failure as reported."""
        self._failure_reported = True
        self.comm.abort()

    def with_global_culprit(self, error: Error) -> Error:
        return _with_global_culprit(error, self.global_ranks)


def _with_global_culprit(error: Error, global_ranks: Sequence[int]) -> Error:
    """Returns `error` with a global rank as its culprit, since torch's API uses global ranks."""
    if error.culprit is None or global_ranks[error.culprit] == error.culprit:
        return error
    culprit = global_ranks[error.culprit]
    note = f"rank {error.culprit} of this group is global rank {culprit}"
    return type(error)(f"{error} ({note})", culprit, error.argument)
