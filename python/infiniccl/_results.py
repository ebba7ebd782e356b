"""What a call returns, and the new array for it if the caller has given none."""

from __future__ import annotations

import array
import contextlib
import math
import struct
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from . import _native
from ._arrays import NUMBERS, borrow, number_kind
from ._errors import invalid_argument


class Result(NamedTuple):
    """How to get the result of a call that has yet to run."""

    array: Any = None
    """The array that the call fills."""

    finish: Callable[[Iterator[_native.Envelope]], Any] | None = None
    """Returns the result, if that is not `array`. It takes the next envelope, if it has one."""

    is_from_any_rank: bool = False
    """Whether the call is a receive from any rank."""

    is_sender: bool = False
    """Whether the result is the rank of a sender."""

    def get(self, envelopes: Iterator[_native.Envelope]) -> Any:
        return self.array if self.finish is None else self.finish(envelopes)


NO_RESULT = Result()


def results_and_senders(
    results: Iterable[Result], envelopes: Iterable[_native.Envelope]
) -> tuple[list[Any], list[int]]:
    """Returns the results of completed calls, and the senders of their receives from any rank."""
    remaining, values, senders = iter(envelopes), [], []
    for result in results:
        own = remaining
        if result.is_from_any_rank:
            envelope = next(remaining)
            senders.append(envelope.sender)
            own = iter([envelope])
        values.append(result.get(own))
    return values, senders


def shape_of(input: Any) -> tuple[int, ...]:
    if hasattr(input, "shape"):
        return tuple(input.shape)
    try:
        return memoryview(input).shape or ()
    except TypeError:
        return ()


def in_rows(shape: Sequence[int], count: int) -> tuple[int, ...]:
    """Returns `shape` with a first axis that makes it `count` elements, or else a flat shape."""
    row = math.prod(shape[1:])
    return (count // row, *shape[1:]) if row and count % row == 0 else (count,)


def start_of(input: Any, count: int) -> Any:
    """Returns a view of the first `count` elements, shaped by `in_rows`, or None if there is none."""
    shape = shape_of(input)
    rows = in_rows(shape, count)
    is_array = hasattr(input, "__dlpack__")
    if len(rows) == len(shape) and (not is_array or hasattr(input, "__getitem__")):
        return (input if is_array else memoryview(input))[: rows[0]]
    return input.reshape(-1)[:count] if hasattr(input, "reshape") else None


def allocate(
    like: Any, shape: tuple[int, ...], stream: int | None, is_fortran: bool = False
) -> tuple[_native.Array, Result]:
    """Returns an output with the type of the input `like`, and of its kind and device if possible.

    A scalar's result is a scalar if `shape` is empty.
    """
    numpy = sys.modules.get("numpy")
    finish: Callable[[Iterator[_native.Envelope]], Any] | None = None
    if numpy is not None and isinstance(like, (numpy.ndarray, numpy.generic)):
        output = numpy.empty(shape, like.dtype, "F" if is_fortran else "C")
        if isinstance(like, numpy.generic):
            finish = lambda _: output[()]
    elif is_fortran:
        raise invalid_argument("output", "is needed, since `input` is read-only in Fortran order")
    elif hasattr(like, "__dlpack__"):
        output = _new_tensor(like, shape)
    elif kind := number_kind(like):
        return _new_numbers(kind, shape)
    else:
        output = _new_buffer(like, shape)
        if isinstance(like, bytes):
            finish = lambda _: bytes(output)
    return borrow(output, "output", stream, is_new=True), Result(output, finish)


def _new_tensor(like: Any, shape: tuple[int, ...]) -> Any:
    if hasattr(like, "new_empty"):
        return like.new_empty(shape)
    cupy = sys.modules.get("cupy")
    if cupy is not None and isinstance(like, cupy.ndarray):
        with like.device:
            return cupy.empty(shape, like.dtype)
    if hasattr(like, "__array_namespace__"):
        return like.__array_namespace__().empty(shape, dtype=like.dtype, device=like.device)
    raise invalid_argument("output", f"is needed, since no {type(like).__name__} can be created")


def _new_numbers(kind: type, shape: tuple[int, ...]) -> tuple[_native.Array, Result]:
    dtype, format = NUMBERS[kind]
    memory = bytearray(math.prod(shape) * struct.calcsize(format))

    def finish(_: Iterator[_native.Envelope]) -> Any:
        numbers = [kind(*parts) for parts in struct.iter_unpack(format, memory)]
        return numbers if shape else numbers[0]

    untyped: Any = memoryview(memory)
    return _native.Array.of_buffer(memory, "output", dtype), Result(untyped.cast(format[0]), finish)


def _new_buffer(like: Any, shape: tuple[int, ...]) -> Any:
    view = memoryview(like)
    size = math.prod(shape) * view.itemsize
    if isinstance(like, (bytes, bytearray)):
        return bytearray(size)
    if isinstance(like, array.array):
        return array.array(like.typecode, bytes(size))
    untyped: Any = memoryview(bytearray(size))
    format = view.format.lstrip("=<" if sys.byteorder == "little" else "=>")
    with contextlib.suppress(ValueError, struct.error):
        if struct.calcsize(format) == view.itemsize:
            return untyped.cast(format, shape) if size else untyped.cast(format)
    raise invalid_argument(
        "output", f"is needed, since no buffer of the format {view.format!r} can be created"
    )
