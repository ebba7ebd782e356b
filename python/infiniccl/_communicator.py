"""The communicator, with its blocking, non-blocking and grouped calls."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from datetime import timedelta
from types import TracebackType
from typing import TYPE_CHECKING, Any, NoReturn

from . import _native
from ._arrays import Stream
from ._errors import invalid_argument
from ._exit import synchronized_at_exit
from ._fast_path import install_fast_paths
from ._native import Call, Envelope
from ._objects import NonblockingObjectCalls, ObjectCalls
from ._operations import Operations
from ._recovery import Recovery
from ._request import Request
from ._results import Result, results_and_senders
from ._time import call_timeout, seconds
from ._window import Window

if TYPE_CHECKING:
    from typing_extensions import Self

    from ._member import Member


def unique_id() -> bytes:
    """Returns the id of a new communicator, including the secret that authenticates its ranks.

    Send it to the ranks by any means. This process must stay alive until all have called `join`.
    """
    return _native.unique_id()


class Communicator(Operations[Any, Envelope], ObjectCalls):
    """One rank's handle on a set of ranks. Create one with `world` or `join`.

    Its calls block, with the GIL released, and return their results. An exception from a signal
    handler, such as KeyboardInterrupt, ends the wait and aborts the communicator on every rank.
    """

    _blocks = True

    def __init__(
        self, comm: _native.Communicator, stream: Stream | None = None, timeout: float | None = None
    ):
        if not isinstance(comm, _native.Communicator):
            raise TypeError("call Communicator.world or Communicator.join to make a communicator")
        super().__init__(synchronized_at_exit(comm), stream, timeout)
        self._fast_comm = comm if timeout is None else None

    @staticmethod
    def world(
        *,
        timeout: float | timedelta | None = None,
        device: str | None = None,
        reproducible: bool | None = None,
    ) -> Communicator:
        """Joins the ranks that the launcher started. Without a launcher, there is only one rank.

        Args:
            timeout: How many seconds init or a call may wait without progress, or `math.inf`.
            device: This rank's device, such as "cpu" or "nvidia:0".
            reproducible: Whether reductions on devices are deterministic, and match the CPU's bits.

        The defaults come from INFINICCL_TIMEOUT, INFINICCL_DEVICE and INFINICCL_REPRODUCIBLE.
        """
        return Communicator(_native.Communicator.world(_options(timeout, device, reproducible)))

    @staticmethod
    def join(
        id: bytes,
        rank: int,
        size: int,
        *,
        timeout: float | timedelta | None = None,
        device: str | None = None,
        reproducible: bool | None = None,
    ) -> Communicator:
        """Joins the processes or threads that pass the same `id`, which comes from `unique_id`.

        The keyword arguments are the same as those of `world`.
        """
        if not isinstance(id, bytes):
            raise invalid_argument("id", f"is of type {type(id).__name__}, but must be bytes")
        options = _options(timeout, device, reproducible)
        return Communicator(_native.Communicator.join(id, rank, size, options))

    @property
    def rank(self) -> int:
        """This rank's number, from 0."""
        return self._comm.rank

    @property
    def size(self) -> int:
        """The number of ranks."""
        return self._comm.size

    @property
    def device(self) -> str:
        """This rank's device, such as "cpu" or "nvidia:0"."""
        return self._comm.device

    @property
    def device_path(self) -> str | None:
        """Which path calls on device memory take, and why. It is None if no rank has a device."""
        return self._comm.device_path

    @property
    def nonblocking(self) -> _Nonblocking:
        """The same operations in non-blocking form: each returns a `Request` immediately."""
        return _Nonblocking(self._comm, self._stream, self._timeout)

    def group(self) -> Group:
        """Returns an empty `Group`, which records calls to run them together."""
        return Group(self._comm, self._stream, self._timeout)

    def on(self, stream: Stream) -> Communicator:
        """Returns a handle whose calls on device memory return once they are enqueued on `stream`."""
        return Communicator(self._comm, stream, self._timeout)

    @property
    def timeout(self) -> float:
        """How many seconds calls through this handle may wait without progress, or `math.inf`."""
        return self._comm.timeout() if self._timeout is None else self._timeout

    def set_timeout(self, timeout: float | timedelta | None) -> None:
        """Raises or lowers the communicator's timeout, or turns it off with None or `math.inf`.

        It applies only to this rank, including its calls in flight and the communicators that are
        later split or shrunk from this one. A call that needs a dead rank still fails.
        """
        self._comm.set_timeout(call_timeout(timeout))

    def with_timeout(self, timeout: float | timedelta | None) -> Communicator:
        """Returns a handle whose collectives, sends and receives use `timeout`.

        It may be longer or shorter than the communicator's, and None turns it off. When it expires,
        the communicator fails. Set a longer timeout on every rank that may have to wait.
        """
        return Communicator(self._comm, self._stream, call_timeout(timeout))

    def try_probe(self, peer: int | None = None, *, tag: int | None = None) -> Envelope | None:
        """Like `probe`, but returns None at once if no such message has arrived.

        A loop around this has no timeout, but it raises `PeerLost` when a rank has died.
        """
        return self._comm.try_probe(peer, tag)

    def window(self, size: int) -> Window:
        """Creates a `Window`, in which this rank's part is `size` bytes of zeros.

        This is a collective. The ranks' sizes may differ, and may be 0.
        """
        return Window(_native.Window(self._comm, size))

    def synchronize(self) -> None:
        """Blocks until all calls enqueued on streams have completed, and raises if one failed."""
        self._comm.synchronize()

    def split(self, color: int | None, key: int = 0) -> Communicator | None:
        """Creates a communicator of the ranks that pass the same `color`.

        This is a collective. The new ranks are ordered by `key`, then by their rank in this
        communicator. A rank that passes None gets None.
        """
        part = self._comm.split(color, key)
        return None if part is None else Communicator(part, self._stream)

    def split_by_host(self, key: int = 0) -> Communicator:
        """Does a `split` into the ranks of each host, which are those that can share memory.

        A rank that wants no communicator calls `split(None)` instead.
        """
        return Communicator(self._comm.split_by_host(key), self._stream)

    def shrink(self, excluded: Iterable[int]) -> Communicator:
        """Creates a communicator of all ranks except `excluded`, which need not be alive.

        Every remaining rank must call this with the same `excluded`. It also works after a failure.
        """
        return Communicator(self._comm.shrink(excluded), self._stream)

    def grow(self, member: Member | None) -> Communicator:
        """Waits for another job to call `merge`, and creates a communicator of both.

        This is a collective. One rank passes a member whose handle the other job has, and the
        others pass None. This job's ranks keep their numbers, and the other's follow. This
        communicator stays usable, even if no job comes before the timeout.
        """
        native = getattr(member, "_member", None)
        if member is not None and not isinstance(native, _native.Member):
            kind = type(member).__name__
            raise invalid_argument("member", f"is of type {kind}, but must be a Member or None")
        return Communicator(_native.grow(self._comm, native), self._stream)

    def merge(self, handle: str | None) -> Communicator:
        """Joins the job that calls `grow` with the member of `handle`, in a new communicator.

        This is a collective, in which all ranks but one may pass None.
        """
        return Communicator(_native.merge(self._comm, handle), self._stream)

    def recover(self) -> Recovery:
        """Agrees with the other survivors on who is gone, and creates a communicator of the rest.

        Every rank that is still running must call this. It aborts this communicator, which can
        then be closed. A rank that has been cut off from the others raises `Evicted`.
        """
        survivors, lost, completed = self._comm.recover()
        return Recovery(Communicator(survivors, self._stream), lost, completed)

    @property
    def completed(self) -> int:
        """How many collectives this rank has completed with valid outputs, even after a failure."""
        return self._comm.completed()

    def rejoin(self) -> Communicator:
        """Aborts this communicator, and joins all ranks of a job of `icclrun --max-restarts` again.

        Every survivor calls this, which matches the call of `world` in each replacement. The ranks
        keep their numbers, and the new communicator has this one's options and timeout.
        """
        return Communicator(_native.rejoin(self._comm), self._stream)

    def check(self) -> None:
        """Raises the communicator's first failure, if any. It does not wait for other ranks."""
        self._comm.check()

    def abort(self) -> None:
        """Fails the communicator on every rank, which also ends calls blocked in other threads."""
        self._comm.abort()

    def close(self) -> None:
        """Closes the communicator once its device calls complete.

        This rank stays in it for as long as a `Request` is alive or a `Window` is open.
        """
        self._comm.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        # Closing would wait for device calls that the peers may never make.
        if kind is not None and issubclass(kind, (Exception, KeyboardInterrupt)):
            self.abort()
        self.close()

    def __repr__(self) -> str:
        return f"<infiniccl.Communicator: rank {self.rank} of {self.size} on {self.device}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a communicator cannot be copied or sent; send a unique_id, and join by it")

    def _submit(self, call: Call, result: Result) -> Any:
        return result.get(iter(_run(self, [call])))


install_fast_paths(Communicator)


class _Nonblocking(Operations[Request, Request], NonblockingObjectCalls):
    def _submit(self, call: Call, result: Result) -> Request:
        request = self._comm.start([call], self._handle, self._timeout)
        if result.is_sender:
            return Request(request, lambda envelopes: results_and_senders([result], envelopes)[1])
        return Request(request, lambda envelopes: result.get(iter(envelopes)))


class Group(Operations[Any, None]):
    """Calls that are recorded and then run together, as between NCCL's group start and end.

    No call waits for an earlier one, so ranks that send to each other before they receive do not
    deadlock. Used as a context manager, the group runs at the end of the block. It is empty again
    after `run` or `start`.

    Each call returns the array that will hold its result, if it has one.
    """

    def __init__(
        self, comm: _native.Communicator, stream: Stream | None = None, timeout: float | None = None
    ):
        super().__init__(comm, stream, timeout)
        self._calls: list[Call] = []
        self._results: list[Result] = []
        self.results: list[Any] = []
        """The result of each call that was last run or started, once that has been waited for."""

    def run(self) -> list[int]:
        """Runs the calls, and returns the senders of the receives from any rank, in order."""
        calls, finish = self._take()
        return finish(_run(self, calls))

    def start(self) -> Request:
        """Starts the calls without blocking. The request returns what `run` would."""
        calls, finish = self._take()
        return Request(self._comm.start(calls, self._handle, self._timeout), finish)

    def _take(self) -> tuple[list[Call], Callable[[list[Envelope]], list[int]]]:
        """Empties the group. Returns its calls, and what fills `results` and gives the senders."""
        calls, results, self._calls, self._results = self._calls, self._results, [], []
        # Each run has its own list, so that waiting for an earlier one does not change `results`.
        values = self.results = []

        def finish(envelopes: list[Envelope]) -> list[int]:
            values[:], senders = results_and_senders(results, envelopes)
            return senders

        return calls, finish

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if kind is None:
            self.run()

    def _submit(self, call: Call, result: Result) -> Any:
        self._calls.append(call)
        self._results.append(result)
        return result.array


def _run(caller: Communicator | Group, calls: list[Call]) -> list[Envelope]:
    if caller._array_stream is None:
        if caller._timeout is None:
            return caller._comm.run(calls)
        return caller._comm.run(calls, timeout=_native.CallTimeout(caller._timeout))
    # Even a dropped request keeps its arrays alive until its calls complete on the stream.
    request = caller._comm.start(calls, caller._handle, caller._timeout)
    if caller._stream is not None and all(call.is_streamed for call in calls):
        return []
    return request.wait()


def _options(
    timeout: float | timedelta | None, device: str | None, reproducible: bool | None
) -> _native.Options:
    if not isinstance(device, (str, type(None))):
        raise invalid_argument(
            "device", f"is {device!r}, but must be a string such as 'cpu' or 'nvidia:0'"
        )
    return _native.Options(None if timeout is None else seconds(timeout), device, reproducible)
