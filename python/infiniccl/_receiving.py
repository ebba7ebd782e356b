"""The results of receives and probes, which are known only once a message has been matched."""

from __future__ import annotations

import contextlib
import importlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from . import _native
from ._errors import InvalidUsage
from ._memory import view_of
from ._native import Envelope

# The types that a `memoryview` can have, with their formats.
_FORMATS = {
    "bool": "?",
    "float32": "f",
    "float64": "d",
    **{f"int{bits}": format for bits, format in zip((8, 16, 32, 64), "bhiq")},
    **{f"uint{bits}": format for bits, format in zip((8, 16, 32, 64), "BHIQ")},
}


def envelope_in(
    target: _native.Array, peer: int | None, tag: int | None, is_exact: bool
) -> Callable[[Iterator[Envelope]], Envelope]:
    """Returns how to get the envelope of a receive into `target`, in the units of its type."""
    # The function must not refer to `target`, whose buffer cannot be resized while that lives.
    full = Envelope._of(target)
    if is_exact and peer is not None and tag is not None:
        # The extension returns no envelope for a receive that knows all of it.
        return lambda _: full._from(peer, tag)
    return lambda envelopes: next(envelopes)._in_units_of(full)


class NewArray:
    """The result of a receive without an output. It is made once, however many threads wait."""

    def __init__(self, with_envelope: bool):
        self.inbox = _native.Inbox()
        self._with_envelope = with_envelope
        self._lock = threading.RLock()
        self._bytes: memoryview | None = None
        self._array: Any = None

    def finish(self, envelopes: Iterator[Envelope]) -> Any:
        envelope = next(envelopes)
        with self._lock:
            if self._bytes is None:
                taken = self.inbox.take()
                self._bytes = (
                    memoryview(bytearray(taken)) if isinstance(taken, bytes) else view_of(taken)
                )
            if self._array is None:
                self._array = _as_array(self._bytes, envelope)
        return (self._array, envelope) if self._with_envelope else self._array


def _as_array(memory: Any, envelope: Envelope) -> Any:
    """Views `memory` as a flat array, of the first library that has the message's type."""
    dtype = envelope.dtype or "uint8"
    with contextlib.suppress(ImportError, TypeError):
        return importlib.import_module("numpy").frombuffer(memory, dtype)
    if dtype in _FORMATS:
        return memory.cast(_FORMATS[dtype])
    torch = sys.modules.get("torch")
    if torch is not None and hasattr(torch, dtype):
        kind = getattr(torch, dtype)
        return torch.frombuffer(memory, dtype=kind) if len(memory) else torch.empty(0, dtype=kind)
    raise InvalidUsage(
        f"rank {envelope.sender} has sent {envelope.count} x {dtype}, for which there is no array "
        "type here; pass an `output`, or import torch or ml_dtypes first"
    )
