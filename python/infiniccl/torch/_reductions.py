"""Implements torch's reduction operators with the library's collectives."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from .._errors import invalid_argument
from .._native import Array, Call
from ._batch import Batch

# A `ReduceOp` equals its kind, so both have one hash. That is several times faster to get than
# the kind, or than the comparison that a dictionary would make.
NATIVE_REDUCTIONS = {
    hash(ReduceOp.SUM): "sum",
    hash(ReduceOp.PRODUCT): "prod",
    hash(ReduceOp.MAX): "max",
    hash(ReduceOp.MIN): "min",
    hash(ReduceOp.AVG): "avg",
    hash(ReduceOp.BAND): "and",
    hash(ReduceOp.BOR): "or",
    hash(ReduceOp.BXOR): "xor",
}
_PREMUL_SUM = hash(ReduceOp.PREMUL_SUM)

Named = tuple[Tensor, str]


def add_reduction(
    batch: Batch,
    kind: str,
    op: Any,
    source: Named,
    target: Named | None,
    root: int | None = None,
    counts: list[int] | None = None,
) -> None:
    """Adds a call of type `kind` to `batch`. It is in place if `target` is `source`."""
    number, scale = hash(op), None
    if number in NATIVE_REDUCTIONS:
        name = NATIVE_REDUCTIONS[number]
    elif number == _PREMUL_SUM:
        name, scale = "sum", _scale(batch, source[0], op)
    else:
        raise invalid_argument("op", f"is {op}, which is not supported")
    output = None if target is None else batch.target(target[0], target[1], target is source)
    input = output if target is source else batch.source(*source)
    batch.calls.append(Call(kind, input, output, name, root, None, counts, None, scale))


def _scale(batch: Batch, tensor: Tensor, op: Any) -> float | Array:
    """Returns the factor of a PREMUL_SUM of `tensor`."""
    factor = op.__getstate__()[1] if hasattr(op, "op") else None
    if factor is None:
        raise invalid_argument("op", "is PREMUL_SUM without a factor")
    holds_floats = tensor.is_floating_point() or tensor.is_complex()
    if isinstance(factor, Tensor):
        if factor.device == tensor.device and not factor.is_cpu:
            # The stream reads it, so the host does not wait, and each replay of a graph sees its
            # current value.
            if holds_floats and factor.dtype != tensor.dtype and not factor.is_complex():
                is_double = tensor.dtype in (torch.float64, torch.complex128)
                factor = factor.detach().to(torch.float64 if is_double else torch.float32)
            return batch.source(factor.detach(), "factor")
        factor = factor.item()
    number: float = factor
    # torch stores every number as a float.
    is_whole = isinstance(number, float) and number.is_integer()
    return int(number) if is_whole and not holds_floats else number
