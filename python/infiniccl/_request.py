"""The handle of non-blocking calls."""

from __future__ import annotations

from collections.abc import Callable
from datetime import timedelta
from typing import Any

from . import _native
from ._time import seconds, wait_for_request


class Request:
    """A handle on non-blocking calls, which progress while the caller does other work.

    Their arrays stay alive until they complete, even if the request is dropped. Until then, do not
    modify an input or use an output.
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

        Any thread may wait, and more than once. Returns what the blocking call would, or for a
        group a list of that. After `timeout` seconds it raises `Timeout`, and the calls stay in
        flight. `timeout` may be longer than the communicator's timeout.
        """
        if timeout is not None:
            wait_for_request(self._request, seconds(timeout))
        return self._result(self._request.wait())
