"""Allocates host memory that the other ranks of a node read without a copy."""

from __future__ import annotations

import contextlib
import ctypes
import os
import select
import threading
import weakref

from . import _native
from ._memory import view_of
from ._native import Memory


def host_buffer(nbytes: int) -> memoryview:
    """Returns `nbytes` of zeros in shared memory, which local peers read without a copy.

    Make an array of it with `numpy.frombuffer(buffer, dtype)`. The memory is freed with the last
    object that refers to it. A forked child shares it with its parent instead of getting a copy.
    """
    _release_exited()
    return shared_view(_native.host_buffer(nbytes))


def shared_view(memory: Memory) -> memoryview:
    """Returns the bytes of `memory`, which is shared. Forked children keep their contents too."""
    _allocated.add(memory)
    view = view_of(memory)
    weakref.finalize(view.obj, _release_exited)
    return view


# Freeing a buffer discards its pages, so a forked child would then read zeros. We therefore keep
# what a child has inherited until it has exited, which closes its end of a pipe.

_allocated: weakref.WeakSet[Memory] = weakref.WeakSet()
_inherited: dict[int | None, list[Memory]] = {}
"""The buffers by our end of each child's pipe. Those under None are never freed."""
_child_ends: dict[int, int] = {}
"""The other end of the pipe, for each thread that is forking."""
_releasing = threading.Lock()

# A child may outlive this interpreter, whose exit would free the buffers too.
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_inherited))


def _release_exited() -> None:
    # A finalizer may run in the middle of this function.
    if not _inherited or not _releasing.acquire(blocking=False):
        return
    try:
        pipes = select.poll()
        for end in list(_inherited):
            if end is not None:
                pipes.register(end, select.POLLHUP)
        for end, events in pipes.poll(0):
            if events & select.POLLHUP:
                del _inherited[end]
                os.close(end)
    finally:
        _releasing.release()


def _before_fork() -> None:
    _release_exited()
    buffers, end = list(_allocated), None
    if buffers:
        with contextlib.suppress(OSError):
            end, _child_ends[threading.get_ident()] = os.pipe()
        _inherited.setdefault(end, []).extend(buffers)


def _after_fork_in_parent() -> None:
    end = _child_ends.pop(threading.get_ident(), None)
    if end is not None:
        os.close(end)


def _after_fork_in_child() -> None:
    """The child keeps its end of the pipe open, and has no children of its own yet."""
    global _releasing
    _releasing = threading.Lock()
    ends = [end for end in _inherited if end is not None]
    for table in _allocated, _inherited, _child_ends:
        table.clear()
    for end in ends:
        with contextlib.suppress(OSError):
            os.close(end)


os.register_at_fork(
    before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child
)
