"""Validates timeouts, and waits with them."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from datetime import timedelta
from numbers import Real

from ._errors import Timeout, invalid_argument
from ._native import Request, wait_all

_MAX_SLEEP = 0.002
# A longer gap between two clock reads means that the process was suspended.
_MAX_GAP = 1.0


def seconds(timeout: float | timedelta) -> float:
    """Converts `timeout` to a non-negative number of seconds."""
    number = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if not (isinstance(number, (float, Real)) and number >= 0):
        raise invalid_argument(
            "timeout", f"is {timeout!r}, but must be seconds from 0 up, or a timedelta"
        )
    return float(number)


def call_timeout(timeout: float | timedelta | None) -> float:
    """Converts `timeout` to a positive number of seconds. None means no timeout."""
    number = math.inf if timeout is None else seconds(timeout)
    if number == 0:
        raise invalid_argument("timeout", "is 0, but must be above 0, or None for no timeout")
    return number


def wait_for_request(request: Request, timeout: float) -> None:
    """Waits for `request`. Its calls do not time out meanwhile, even if their timeout is shorter."""
    request.allow_wait(timeout)
    if not wait_all([request], timeout):
        raise still_in_flight(timeout)


def wait_until(is_done: Callable[[], bool], timeout: float) -> None:
    """Polls until `is_done`, or raises after `timeout`. Sleeping adds at most 1/16 to the wait."""
    waited, last = 0.0, time.monotonic()
    while not is_done():
        now = time.monotonic()
        waited, last = waited + min(now - last, _MAX_GAP), now
        if waited >= timeout:
            raise still_in_flight(timeout)
        time.sleep(min(waited / 16, _MAX_SLEEP))


def still_in_flight(timeout: float) -> Timeout:
    return Timeout(f"timed out: the call has not ended within {timeout:g}s, and is still in flight")
