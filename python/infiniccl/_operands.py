"""Turns the `input` and `output` of a call into the arrays that it reads and writes."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from . import _native
from ._arrays import borrow
from ._errors import invalid_argument
from ._results import NO_RESULT, Result, allocate, in_rows, shape_of, start_of


class Operands(NamedTuple):
    source: _native.Array | None = None
    target: _native.Array | None = None
    result: Result = NO_RESULT

    fortran_shape: list[int] | None = None
    """The long axes of a block, if these are row-major copies of arrays in Fortran order."""

    is_copied_back: bool = False
    """Whether the caller's output is filled only when the result is asked for."""


def whole(input: Any, output: Any, stream: int | None) -> Operands:
    """For a call whose result has the shape of its input.

    Without an output the call is in place, unless the input cannot be written.
    """
    source = borrow(input, "input", stream)
    if output is not None:
        return Operands(source, borrow(output, "output", stream), Result(output))
    if source.is_writable:
        return Operands(source, source, Result(input))
    return Operands(source, *allocate(input, shape_of(input), stream, source.is_fortran))


def only_input(input: Any, stream: int | None) -> Operands:
    return Operands(borrow(input, "input", stream))


def only_output(output: Any, stream: int | None) -> Operands:
    return Operands(None, borrow(output, "output", stream), Result(output))


def resized(input: Any, output: Any, stream: int | None, count: Callable[[int], int]) -> Operands:
    """For a call whose result is blocks of the ranks' inputs, one after another.

    A new output has `count(n)` elements, where n is the input's number.
    """
    source = borrow(input, "input", stream)
    if output is not None:
        return Operands(source, borrow(output, "output", stream), Result(output))
    return Operands(source, *allocate(input, in_rows(shape_of(input), count(source.count)), stream))


def exchanged(input: Any, stream: int | None, sent: list[int], received: list[int]) -> Operands:
    """For an all-to-all with counts and no output. Its result has exactly the received elements.

    It is in place if they fit, and each block that is both read and written keeps its place.
    """
    source, count = borrow(input, "input", stream), sum(received)
    first = next((rank for rank, it in enumerate(sent) if it != received[rank]), len(sent))
    has_moved_block = any(sent[first:]) and any(received[first:])
    fits = (sent, count) == (received, source.count) if source.is_fortran else count <= source.count
    if source.is_writable and fits and not has_moved_block:
        result = input if count == source.count else start_of(input, count)
        if result is not None:
            return Operands(source, source, Result(result))
        if hasattr(input, "__dlpack__"):
            # Such an array can be neither sliced nor, as a rule, allocated.
            return Operands(source, source, Result(input))
    return Operands(source, *allocate(input, in_rows(shape_of(input), count), stream))


def checked_counts(counts: Iterable[int], name: str, size: int) -> list[int]:
    """Returns `counts` as a list, for a call that needs them to allocate its output."""
    try:
        listed = [operator.index(count) for count in counts]
    except TypeError:
        listed = [-1]
    if any(count < 0 for count in listed):
        raise invalid_argument(name, f"is {counts!r}, but must hold integers from 0 up")
    if len(listed) != size:
        raise invalid_argument(name, f"has {len(listed)} blocks, but there are {size} ranks")
    return listed


def even_share(count: int, size: int) -> int:
    if count % size:
        problem = f"has {count} elements, which {size} ranks cannot share evenly"
        raise invalid_argument("input", problem)
    return count // size


def in_row_major(
    operands: Operands, input: Any, output: Any, block: str | None, stream: int | None
) -> Operands:
    """Replaces NumPy arrays in Fortran order with row-major copies, since blocks are rows.

    `block` names the argument that every rank has with the same shape, if there is one. The ranks
    compare its order.
    """
    source, target, result = operands[:3]
    numpy = sys.modules.get("numpy")
    copies_input, copies_output = (
        it is not None and it.is_fortran and numpy is not None and isinstance(given, numpy.ndarray)
        for it, given in ((source, input), (target, result.array))
    )
    if numpy is None or not (copies_input or copies_output):
        return operands
    if source is not None and target is not None and output is not None:
        _check_rows(shape_of(input), shape_of(output), copies_input, copies_output)
    axes = _long_axes(shape_of(input if block == "input" else result.array)) if block else None
    if copies_input:
        source = borrow(numpy.ascontiguousarray(input), "input", stream)
    if copies_output and target is not None:
        if not target.is_writable:
            raise invalid_argument("output", "is read-only")
        # The call may leave the end of a longer output as it is.
        array, copy = result.array, numpy.ascontiguousarray(result.array)

        def copy_back(_: Iterator[_native.Envelope]) -> Any:
            array[...] = copy
            return array

        target, result = borrow(copy, "output", stream), Result(array, copy_back)
    return Operands(source, target, result, axes, copies_output)


def _long_axes(shape: tuple[int, ...]) -> list[int] | None:
    """Returns the lengths above 1, unless `shape` is the same in row-major and in Fortran order."""
    axes = [size for size in shape if size > 1]
    return axes if len(axes) > 1 else None


def _check_rows(
    input: tuple[int, ...], output: tuple[int, ...], is_input_fortran: bool, is_output_fortran: bool
) -> None:
    """Rejects arrays of these shapes if their caller may not mean blocks to be rows."""
    if is_input_fortran != is_output_fortran and _long_axes(input) and _long_axes(output):
        orders = ["row-major order", "Fortran order"]
        ours, theirs = orders[is_output_fortran], orders[is_input_fortran]
        raise invalid_argument("output", f"is in {ours}, but `input` is in {theirs}")
    if input[1:] not in (output, output[1:]) and output[1:] != input:
        raise invalid_argument(
            "output",
            f"has the shape {output} and `input` has {input}, but in Fortran order too, the "
            "ranks' blocks must follow each other along the first axis",
        )
