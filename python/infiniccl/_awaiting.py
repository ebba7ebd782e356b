"""Awaits requests under asyncio, through one file descriptor for each event loop."""

from __future__ import annotations

import asyncio
import itertools
import weakref
from typing import Any

from ._native import Notifier, Request, Watch


async def wait_or_cancel(request: Request) -> None:
    """Waits until `request` is done. If the task is cancelled, so is a receive, or it completes."""
    try:
        await _until_done(request)
    except asyncio.CancelledError:
        task = asyncio.current_task()
        if request.cancel() or not request.is_one_receive or task is None:
            raise
        # A message has matched, and would be lost. So the task gets it, and is cancelled after that.
        requested = _cancellations(task)
        await _until_done(request)
        task.get_loop().call_soon(_cancel_again, task, requested)


def _cancellations(task: asyncio.Task[Any]) -> int:
    """How often `task` has been asked to cancel. Before Python 3.11, that is not counted."""
    return getattr(task, "cancelling", int)()


def _cancel_again(task: asyncio.Task[Any], requested: int) -> None:
    # A timeout withdraws its cancellation when its block ends.
    if _cancellations(task) >= requested and task.cancel():
        getattr(task, "uncancel", int)()


async def _until_done(request: Request) -> None:
    if request.is_done():
        return
    loop = asyncio.get_running_loop()
    listener = _listeners.get(id(loop)) or _listeners.setdefault(id(loop), _Listener(loop))
    await listener.until_done(request)


class _Listener:
    """Wakes the tasks of one event loop. It is the loop's reader for as long as any of them waits."""

    def __init__(self, loop: asyncio.AbstractEventLoop):
        self._loop, self._notifier, self._keys = loop, Notifier(), itertools.count()
        self._wake_ups: dict[int, asyncio.Future[None]] = {}

    async def until_done(self, request: Request) -> None:
        key = next(self._keys)
        watch = Watch(self._notifier, key)
        if not self._wake_ups:
            self._loop.add_reader(self._notifier.fileno(), self._wake)
        try:
            while not watch.poll(request):
                self._wake_ups[key] = self._loop.create_future()
                await self._wake_ups[key]
        finally:
            # A traceback would keep the watch, and so the wait would go on.
            del watch
            self._wake_ups.pop(key, None)
            if not self._wake_ups:
                self._loop.remove_reader(self._notifier.fileno())

    def _wake(self) -> None:
        for key in self._notifier.take():
            wake_up = self._wake_ups.get(key)
            if wake_up is not None and not wake_up.done():
                wake_up.set_result(None)


# By the id of its loop, which a listener keeps alive.
_listeners: weakref.WeakValueDictionary[int, _Listener] = weakref.WeakValueDictionary()
