"""Exports tensors to the extension, and copies those that it cannot use directly."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from .._errors import invalid_argument
from .._native import Array

# A subclass may only wrap other tensors, and have no memory of its own.
PLAIN_CLASSES = (Tensor, torch.nn.Parameter)
_STRIDED = torch.strided
# The library moves the other 8-bit floats as bytes.
_KNOWN_FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)


def is_known_float(dtype: torch.dtype) -> bool:
    """Returns whether the library reduces `dtype` as real floats, in which poison is NaN."""
    return dtype.is_floating_point and (dtype.itemsize > 1 or dtype in _KNOWN_FLOAT8)


def is_plain(tensor: Tensor, name: str) -> bool:
    """Returns whether `tensor` is plain, that is, whether its memory holds its elements in order."""
    if tensor.layout is not _STRIDED or tensor.is_nested:
        raise invalid_argument(name, "is sparse or nested, but must be dense")
    return (
        type(tensor) in PLAIN_CLASSES
        and tensor.is_contiguous()
        and not (tensor.is_neg() or tensor.is_conj())
    )


def check_writable(tensor: Tensor, name: str) -> None:
    if is_plain(tensor, name) or tensor.numel() == 0:
        return
    if any(step == 0 and size > 1 for step, size in zip(tensor.stride(), tensor.shape)):
        raise invalid_argument(
            name, "is expanded, so its elements share memory and cannot be written"
        )


def export(tensor: Tensor, name: str) -> Array:
    """Exports the memory of a plain tensor through DLPack."""
    try:
        capsule = to_dlpack(tensor)
    except (BufferError, RuntimeError) as error:
        if tensor.is_floating_point() and tensor.element_size() == 1 and not tensor.is_meta:
            # Older versions of torch export no float8.
            float8 = str(tensor.dtype).removeprefix("torch.")
            return Array(to_dlpack(tensor.view(torch.uint8)), name, float8)
        problem = f"of {tensor.dtype} on {tensor.device} cannot be used: {error}"
        raise invalid_argument(name, problem) from error
    return Array(capsule, name)


def keeping_storage(tensor: Tensor) -> Tensor:
    """Returns an alias that keeps the memory of `tensor`, even if the program assigns its `data`."""
    return tensor.detach() if type(tensor) in PLAIN_CLASSES else tensor


def allocate(like: Tensor, *shape: int) -> Tensor:
    """Returns an uninitialized plain tensor with the dtype and the device of `like`."""
    return torch.empty(shape, dtype=like.dtype, device=like.device)


def copy(target: Tensor, source: Tensor) -> Tensor:
    """Copies on any thread and without autograd, as a collective does. Returns `target`."""
    with torch.inference_mode():
        target.data.copy_(source)
    return target


def plain(tensor: Tensor, name: str) -> Tensor:
    """Returns `tensor` if it is plain, and otherwise a plain copy."""
    return tensor if is_plain(tensor, name) else copy(allocate(tensor, *tensor.shape), tensor)
