"""A short path for the common calls on plain tensors, on the CPU or on a device.

The general path spends many times longer in its Python frames than a small call takes. This one
asks only what torch alone can tell, and leaves the tensors to the extension. Every other case takes
the general path, and both make the same operation, so the ranks of a call need not choose alike.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from .._errors import Error
from .._native import Call, TensorOp
from ._batch import Batch
from ._devices import CPU
from ._reductions import NATIVE_REDUCTIONS
from ._tensors import PLAIN_CLASSES
from ._tracing import is_profiling, uncompiled
from ._versions import FORGETS_WORKS, NEEDS_OWN_GROUP
from ._work import Work

_NO_TIMEOUT = timedelta(0)
# What a blocking call on the host returns. Older versions of torch need a `Work` to wait on.
_COMPLETED = Work(Batch()) if NEEDS_OWN_GROUP else None
# As in torch's own operator, a barrier has a tensor that only indicates the device.
_ON_HOST = torch.empty(0, device=CPU)

# These find a call's input and output among its method's arguments. None stands for a side that
# the operation lacks, or that needs the general path.
_Sides = tuple[Any, Any]


def _sole(values: Any) -> Any:
    return values[0] if type(values) is list and len(values) == 1 else None


def _in_place(_backend: Any, arguments: Sequence[Any]) -> _Sides:
    tensor = _sole(arguments[0])
    return tensor, tensor


def _tensors(_backend: Any, arguments: Sequence[Any]) -> _Sides:
    return arguments[1], arguments[0]


def _lists(_backend: Any, arguments: Sequence[Any]) -> _Sides:
    return _sole(arguments[1]), _sole(arguments[0])


def _even_splits(backend: Any, arguments: Sequence[Any]) -> _Sides:
    output, input, output_splits, input_splits, _ = arguments
    if output_splits or input_splits:
        return None, None
    for tensor in input, output:
        shape = tensor.shape if type(tensor) in PLAIN_CLASSES and not tensor.is_nested else ()
        if not shape or shape[0] % backend._group_size:
            return None, None
    return input, output


def _barrier(backend: Any, arguments: Sequence[Any]) -> _Sides:
    """With a device, a barrier first waits for the streams."""
    may_wait = backend.this_rank.has_device or backend._host is not None
    device = getattr(arguments[0], "device", None) or CPU
    return None if may_wait or device != CPU else _ON_HOST, None


def _sent(_backend: Any, arguments: Sequence[Any]) -> _Sides:
    return _sole(arguments[0]), None


def _received(_backend: Any, arguments: Sequence[Any]) -> _Sides:
    return None, _sole(arguments[0])


class _Method(NamedTuple):
    kind: str
    arity: int
    options: Any
    """The class of the last argument. A send or a receive has none."""
    sides: Callable[[Any, Sequence[Any]], _Sides]
    input_name: str = "tensor"
    output_name: str = "tensor"


METHODS = {
    "allreduce": _Method("all_reduce", 2, c10d.AllreduceOptions, _in_place),
    "reduce": _Method("reduce", 2, c10d.ReduceOptions, _in_place),
    "broadcast": _Method("broadcast", 2, c10d.BroadcastOptions, _in_place),
    "allgather": _Method("all_gather", 3, c10d.AllgatherOptions, _lists),
    "all_gather_single": _Method(
        "all_gather", 3, c10d.AllgatherOptions, _tensors, "input_tensor", "output_tensor"
    ),
    "gather": _Method("gather", 3, c10d.GatherOptions, _lists),
    "scatter": _Method("scatter", 3, c10d.ScatterOptions, _lists),
    "reduce_scatter": _Method("reduce_scatter", 3, c10d.ReduceScatterOptions, _lists),
    "reduce_scatter_single": _Method(
        "reduce_scatter", 3, c10d.ReduceScatterOptions, _tensors, "input", "output"
    ),
    "all_to_all_single": _Method(
        "all_to_all", 5, c10d.AllToAllOptions, _even_splits, "input", "output"
    ),
    "barrier": _Method("barrier", 1, c10d.BarrierOptions, _barrier),
    "send": _Method("send", 3, None, _sent),
    "recv": _Method("recv", 3, None, _received),
}


def with_fast_path(
    method: str, general: Callable[..., Any], is_allowed: Callable[[Any, bool], bool] | None = None
) -> Callable[..., Any]:
    """Wraps `general`, which is `method` of the class that torch calls: `Group`, or else `Backend`.

    `is_allowed` is given that object and whether the call is on the CPU, and has the last word.
    """
    # Only the general path keeps a `Work` alive for C++.
    if method not in METHODS or FORGETS_WORKS:
        return general
    kind, arity, options, sides, *names = METHODS[method]
    operation, is_collective = TensorOp(kind, *names), options is not None
    reduces, is_rooted = "reduce" in kind, kind in ("reduce", "broadcast", "gather", "scatter")
    # Every rank has a tensor on one side. The other may be a list, or unused except on the root.
    is_own_output = kind in ("scatter", "reduce_scatter", "recv")

    def attempt(self: Any, arguments: Sequence[Any]) -> Any:
        """Returns the call's result, or `NotImplemented` with nothing sent."""
        backend = self.backend if NEEDS_OWN_GROUP else self
        input, output = sides(backend, arguments)
        own = output if is_own_output else input
        if type(own) not in PLAIN_CLASSES or backend._open_batch is not None or is_profiling():
            return NotImplemented
        is_cpu = own.is_cpu
        if is_allowed is not None and not is_allowed(self, is_cpu):
            return NotImplemented
        if not is_collective:
            return _start_message(backend.this_rank, operation, own, is_own_output, *arguments[1:])

        opts, op, root = arguments[-1], None, None
        if type(opts) is not options or opts.timeout > _NO_TIMEOUT:
            return NotImplemented
        if reduces and (op := NATIVE_REDUCTIONS.get(hash(opts.reduceOp))) is None:
            return NotImplemented
        if is_cpu and backend._host is not None:
            backend = backend._host
        rank, is_async = backend.this_rank, getattr(opts, "asyncOp", True)
        if is_rooted:
            root = opts.rootRank
        if is_cpu and not is_async:
            try:
                if rank.unfinished or not operation.run(rank.comm, input, output, op, root):
                    return NotImplemented
            except Error as error:
                raise rank.report(rank.with_global_culprit(error)) from None
            backend._issued += 1
            return _COMPLETED

        if is_rooted and root != rank.rank and kind != "broadcast":
            input, output = (None, own) if is_own_output else (own, None)
        elif kind != "barrier" and (input is None or output is None):
            return NotImplemented
        call = operation.call(input, output, op, root, None)
        if call is None:
            return NotImplemented
        batch = _batch_of(call, output, None if input is output else input, output)
        backend._issued += 1
        if is_async:
            return rank.start(batch, None, True)
        rank.run(batch, None)
        return Work(batch) if NEEDS_OWN_GROUP else None

    @functools.wraps(general)
    def call(self: Any, *arguments: Any, **keywords: Any) -> Any:
        if keywords and is_collective and keywords.keys() == {"opts"}:
            arguments = *arguments, keywords.pop("opts")
        if not keywords and len(arguments) == arity:
            result = attempt(self, arguments)
            if result is not NotImplemented:
                return result
        return general(self, *arguments, **keywords)

    return uncompiled(call)


def _start_message(
    rank: Any, operation: TensorOp, tensor: Tensor, is_received: bool, peer: int, tag: int
) -> Any:
    # The alias keeps the memory, even if the program assigns the tensor's `data`.
    alias = tensor.detach()
    input, output = (None, alias) if is_received else (alias, None)
    call = operation.call(input, output, None, peer, tag)
    if call is None:
        return NotImplemented
    return rank.start(_batch_of(call, tensor, input, output), None, False)


def _batch_of(call: Call, result: Tensor | None, *tensors: Tensor | None) -> Batch:
    batch = Batch()
    batch.calls.append(call)
    if result is not None:
        batch.results.append(result)
    for tensor in tensors:
        if tensor is not None and not tensor.is_cpu:
            batch.on_device.append(tensor)
    return batch
