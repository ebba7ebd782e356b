"""The operands of `maxloc` and `minloc`, which are pairs of a value and its index."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any

from ._errors import invalid_argument
from ._operands import Operands
from ._results import Result, shape_of

PLAIN_OPERATORS = {"maxloc": "max", "minloc": "min"}
"""The operators that the library applies to the pairs."""


def indexed(input: Any, arrange: Callable[[Any], Operands]) -> Operands:
    """Returns the operands that `arrange` makes of `input`, with each pair as one element."""
    operands = _of_tuple(input, arrange) if isinstance(input, tuple) else arrange(input)
    fields = _fields(input)
    if not fields and not isinstance(input, tuple) and shape_of(input)[-1:] != (2,):
        problem = f"has the shape {shape_of(input)}, but its last axis must be a value and an index"
        raise invalid_argument("input", problem)
    # The index in a tuple is an integer, so its ranks must not match those with an array of floats.
    value = "float64" if isinstance(input, tuple) and _format(input) == "dq" else _value(fields)
    source, target = (None if it is None else it.indexed(value) for it in operands[:2])
    return operands._replace(source=source, target=target)


def in_pairs(counts: Sequence[int], input: Any) -> Sequence[int]:
    """Returns `counts` of elements of `input` as counts of pairs."""
    if _fields(input):
        return counts
    if any(count % 2 for count in counts):
        raise invalid_argument("counts", f"is {counts!r}, which parts a value from its index")
    return [count // 2 for count in counts]


def _fields(array: Any) -> list[Any]:
    """Returns the type and the offset of each field of a structured NumPy array."""
    dtype = getattr(array, "dtype", None)
    return [array.dtype.fields[name][:2] for name in getattr(dtype, "names", None) or ()]


def _value(fields: list[Any]) -> str | None:
    """Returns the type of the first field, if the only other is a signed integer of its size."""
    if len(fields) != 2:
        return None
    (value, start), (index, middle) = fields
    is_pair = index == f"=i{value.itemsize}" and (start, middle) == (0, value.itemsize)
    return str(value) if is_pair else None


def _format(pair: tuple[Any, ...]) -> str:
    return "qq" if pair and isinstance(pair[0], Integral) else "dq"


def _of_tuple(pair: tuple[Any, ...], arrange: Callable[[Any], Operands]) -> Operands:
    format: Any = _format(pair)
    try:
        memory = memoryview(bytearray(struct.pack(format, *pair))).cast(format[0])
    except struct.error:
        problem = f"is {pair!r}, but must be a number and an index, each of at most 64 bits"
        raise invalid_argument("input", problem) from None
    operands = arrange(memory)
    if operands.target is None:
        return operands
    if operands.result.array is not memory:
        raise invalid_argument("input", "is a tuple, which suits only a call in place")
    return operands._replace(result=Result(memory, lambda _: struct.unpack(format, memory)))
