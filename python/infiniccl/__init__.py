"""Collective communication on NumPy arrays and DLPack tensors, and a backend for PyTorch.

    import infiniccl, numpy

    with infiniccl.Communicator.world() as world:
        gradient = numpy.ones(1024, dtype="float32")
        world.all_reduce(gradient, op="avg")

For PyTorch, call `torch.distributed.init_process_group("infiniccl")`.
"""

from . import _native
from ._arrays import Array, Stream
from ._communicator import Communicator, Group, unique_id
from ._errors import (
    Aborted,
    Error,
    Evicted,
    InvalidArgument,
    InvalidSetting,
    InvalidUsage,
    Mismatch,
    NetworkFailure,
    PeerLost,
    PickleFailure,
    SystemFailure,
    Timeout,
    Unsupported,
)
from ._host_buffer import host_buffer
from ._member import Member
from ._native import Envelope
from ._operations import Operations, ReduceOp
from ._recovery import Recovery
from ._request import Request, wait_all, wait_any
from ._window import Window

__version__ = _native.VERSION

__all__ = [
    "Aborted",
    "Array",
    "Communicator",
    "Envelope",
    "Error",
    "Evicted",
    "Group",
    "InvalidArgument",
    "InvalidSetting",
    "InvalidUsage",
    "Member",
    "Mismatch",
    "NetworkFailure",
    "Operations",
    "PeerLost",
    "PickleFailure",
    "Recovery",
    "ReduceOp",
    "Request",
    "Stream",
    "SystemFailure",
    "Timeout",
    "Unsupported",
    "Window",
    "host_buffer",
    "unique_id",
    "wait_all",
    "wait_any",
]
