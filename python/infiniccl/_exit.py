"""Keeps open communicators from holding up the interpreter's exit."""

from __future__ import annotations

import atexit
import contextlib
import time
import weakref

from . import _native
from ._errors import Error

GRACE = 2.0
"""The seconds that calls in flight get at exit, after which their communicator is aborted."""

_communicators: weakref.WeakSet[_native.Communicator] = weakref.WeakSet()


def settled_at_exit(comm: _native.Communicator) -> _native.Communicator:
    """Returns `comm`. Leaving it waits for its device's calls, which may never end unaided."""
    _communicators.add(comm)
    return comm


@atexit.register
def _settle() -> None:
    # An abort would drop what is still on its way.
    _native.deliver()
    deadline = time.monotonic() + GRACE
    for comm in list(_communicators):
        with contextlib.suppress(Error):
            comm.synchronize(max(deadline - time.monotonic(), 0))
