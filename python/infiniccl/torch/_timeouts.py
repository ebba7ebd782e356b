"""A group's timeout, which calls may ask to exceed."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator

from .._native import Communicator
from .._time import await_end


class Timeouts:
    """A communicator has one timeout: the longest of the group's and those of calls in flight."""

    def __init__(self, comm: Communicator, seconds: float):
        self._comm, self.of_group = comm, seconds
        self._lock = threading.Lock()
        # The timeouts that exceed the group's, by what tells that their calls have ended.
        self._longer: dict[Callable[[], bool], float] = {}

    def set_for_group(self, seconds: float) -> None:
        self.of_group = max(seconds, 0)
        self._update()

    def admit(self, seconds: float | None) -> bool:
        """Precedes each call, and returns whether its own timeout is longer than the group's."""
        if self._longer:
            self._update()
        return seconds is not None and seconds > self.of_group

    def extend_until(self, has_ended: Callable[[], bool], seconds: float | None) -> None:
        with self._lock:
            self._longer[has_ended] = seconds or 0
        self._update()

    @contextlib.contextmanager
    def extended(self, seconds: float | None) -> Iterator[None]:
        has_ended = threading.Event()
        self.extend_until(has_ended.is_set, seconds)
        try:
            yield
        finally:
            has_ended.set()
            self._update()

    def await_end(self, is_done: Callable[[], bool], seconds: float) -> None:
        """Waits for a call in flight, which may have used up the group's timeout already."""
        if self.admit(seconds):
            # It lasts as long as the call, which goes on if this wait raises.
            self.extend_until(is_done, self.of_group + seconds)
        await_end(is_done, seconds)
        self.admit(None)

    def _update(self) -> None:
        with self._lock:
            self._longer = {ended: it for ended, it in self._longer.items() if not ended()}
            self._comm.set_timeout(max([self.of_group, *self._longer.values()]))
