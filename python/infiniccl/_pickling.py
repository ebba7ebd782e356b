"""Turns an object into a message of bytes and back, without copying its large arrays.

The first byte says what a message is:

- Most are just a pickle, which starts with its own marker.
- `_PARTS` is followed by the number of parts and their lengths, and then by the parts. These are a
  pickle, and the buffers that it refers to. A buffer stays in the message when that is unpickled.
- `_FAILURE` is followed by the reason why its sender has no object to send.
"""

from __future__ import annotations

import pickle
import struct
import traceback
from typing import Any

from . import _native
from ._errors import PickleFailure
from ._memory import view_of

Segments = list[_native.Array]
"""A message that is to be sent, which is the concatenation of these."""

_PARTS, _FAILURE = b"P", b"F"
_NUMBER = struct.Struct("<Q")
# Parts start at multiples of this, which suits every element type.
_ALIGNMENT = 16
# A smaller buffer is copied into the pickle. The extension returns shorter messages as `bytes`.
_MIN_PART = 64 << 10


def pack(value: object, rank: int) -> Segments:
    """Returns the message for `value`, or raises `PickleFailure`."""
    buffers: list[memoryview] = []

    def is_copied(buffer: pickle.PickleBuffer) -> bool:
        view = buffer.raw()
        if len(view) >= _MIN_PART:
            buffers.append(view)
        return len(view) < _MIN_PART

    try:
        pickled = pickle.dumps(value, protocol=5, buffer_callback=is_copied)
    except Exception as error:
        what = f"an object of type {type(value).__qualname__}"
        raise PickleFailure(f"rank {rank} cannot pickle {what}: {_cause(error)}", rank) from error
    if not buffers:
        return _segments(pickled)
    parts = [memoryview(pickled), *buffers]
    table = _PARTS + b"".join(map(_NUMBER.pack, [len(parts), *map(len, parts)]))
    pieces: list[bytes | memoryview] = [table]
    end = len(table)
    for part in parts:
        padding = bytes(-end % _ALIGNMENT)
        pieces += padding, part
        end += len(padding) + len(part)
    return _segments(*pieces)


def pack_failure(failure: PickleFailure) -> Segments:
    """Returns a message whose receivers raise `failure` too."""
    return _segments(_FAILURE + str(failure).encode(errors="backslashreplace"))


def unpack(received: bytes | _native.Memory, sender: int, rank: int) -> Any:
    """Returns the object that `rank` has received from `sender`, or raises `PickleFailure`."""
    message = memoryview(received) if isinstance(received, bytes) else view_of(received)
    if message[:1] == _FAILURE:
        raise PickleFailure(str(message[1:], "utf-8", "replace"), sender)
    try:
        pickled, *buffers = _parts_of(message) if message[:1] == _PARTS else [message]
        return pickle.loads(pickled, buffers=buffers)
    except Exception as error:
        problem = f"rank {rank} cannot unpickle the object from rank {sender}: {_cause(error)}"
        raise PickleFailure(problem, rank) from error


def _parts_of(message: memoryview) -> list[memoryview]:
    (count,) = _NUMBER.unpack_from(message, len(_PARTS))
    start = len(_PARTS) + _NUMBER.size
    end, parts = start + count * _NUMBER.size, []
    for (length,) in _NUMBER.iter_unpack(message[start:end]):
        start = end + -end % _ALIGNMENT
        end = start + length
        parts.append(message[start:end])
    return parts


def _segments(*pieces: bytes | memoryview) -> Segments:
    return [_native.Array.of_buffer(piece, "object") for piece in pieces]


def _cause(error: Exception) -> str:
    """Unlike `str`, this has the error's type, and cannot raise."""
    return "".join(traceback.format_exception_only(type(error), error)).strip()
