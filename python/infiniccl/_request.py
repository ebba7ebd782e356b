"""The handle of non-blocking calls, and the waits for several."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable
from datetime import timedelta
from typing import Any

from . import _native
from ._errors import invalid_argument
from ._time import seconds, still_in_flight, wait_for_request


class Request:
    """A handle on non-blocking calls, which progress while the caller does other work.

    Their arrays stay alive until they complete, even if the request is dropped. Until then, do not
    modify an input or use an output. Dropping the request cancels a receive that has no `output`,
    unless a message has matched it.

    Under asyncio, `await request` returns what `wait` would. Cancelling the task cancels a receive
    too, unless a message has matched it: the task then gets that, and is cancelled at its next
    `await`. Other calls stay in flight.
    """

    def __init__(self, request: _native.Request, result: Callable[[list[_native.Envelope]], Any]):
        self._request = request
        # This makes the result from what the extension's request returns.
        self._result = result

    def is_done(self) -> bool:
        """Returns whether `wait` would return or raise immediately."""
        return self._request.is_done()

    def wait(self, timeout: float | timedelta | None = None) -> Any:
        """Blocks until the calls have completed, including their work on a device.

        Any thread may wait, and more than once. Returns what the blocking call would. But for a
        group, or a `recv` whose result is a rank, it returns the senders of the receives from any
        rank, in order. After `timeout` seconds it raises `Timeout`, and the calls stay in flight.
        `timeout` may be longer than the communicator's timeout.
        """
        if timeout is not None:
            wait_for_request(self._request, seconds(timeout))
        return self._result(self._request.wait())

    def cancel(self) -> bool:
        """Cancels a receive that no message has matched, and returns whether it is cancelled.

        If so, its message goes to a later receive, and waiting raises `InvalidUsage`. Otherwise the
        call goes on as before. A group is cancelled only if all its calls can be.
        """
        return self._request.cancel()

    def __await__(self) -> Generator[Any, None, Any]:
        # Importing asyncio would slow the start of every program.
        from ._awaiting import wait_or_cancel

        yield from wait_or_cancel(self._request).__await__()
        return self.wait()


def wait_any(requests: Iterable[Request], timeout: float | timedelta | None = None) -> int:
    """Blocks until one of `requests` is done, and returns its index. Its `wait` has the result.

    The requests may be on different communicators. After `timeout` seconds this raises `Timeout`.
    Neither that nor an exception from a signal handler ends the calls.
    """
    listed = _listed(requests)
    if not listed:
        raise invalid_argument("requests", "is empty")
    limit = _allow_wait(listed, timeout)
    index = _native.wait_any([request._request for request in listed], limit)
    if index is None:
        raise still_in_flight(limit or 0)
    return index


def wait_all(requests: Iterable[Request], timeout: float | timedelta | None = None) -> list[Any]:
    """Like `wait_any`, but blocks until all are done. Returns their results, or raises an error."""
    listed = _listed(requests)
    limit = _allow_wait(listed, timeout)
    if not _native.wait_all([request._request for request in listed], limit):
        raise still_in_flight(limit or 0)
    return [request.wait() for request in listed]


def _listed(requests: Iterable[Request]) -> list[Request]:
    if not isinstance(requests, Iterable):
        raise invalid_argument("requests", f"is of type {type(requests).__name__}, not a list")
    listed = list(requests)
    for request in listed:
        if not isinstance(request, Request):
            raise invalid_argument("requests", f"holds {request!r}, which is not a Request")
    return listed


def _allow_wait(requests: list[Request], timeout: float | timedelta | None) -> float | None:
    """Keeps the calls from timing out during a wait of `timeout`, and returns that in seconds."""
    if timeout is None:
        return None
    limit = seconds(timeout)
    for request in requests:
        request._request.allow_wait(limit)
    return limit
