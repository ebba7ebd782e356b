"""Calls that run together, and the copies to make after they complete."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from .._errors import invalid_argument
from .._native import Array, Call
from ._devices import module_of
from ._tensors import allocate, check_writable, copy, export, is_known_float, is_plain, plain
from ._tracing import has_dispatch_mode


class Batch:
    """Building a batch writes none of the caller's tensors, so any step of it may raise."""

    __slots__ = (
        "calls",
        "is_coalesced",
        "is_open",
        "limit",
        "on_device",
        "pending_copies",
        "results",
    )

    def __init__(self, is_open: bool = False):
        self.is_open = is_open
        """Whether the batch is collecting calls between the start and the end of coalescing."""
        self.is_coalesced = is_open
        self.limit: float | None = None
        """The longest per-call timeout among the coalesced calls."""
        self.calls: list[Call] = []
        self.pending_copies: list[Callable[[], object]] = []
        self.on_device: list[Tensor] = []
        """The tensors that a stream will use."""
        self.results: list[Tensor] = []

    def finish(self) -> None:
        """Makes the copies that follow the calls, once."""
        if self.pending_copies and has_dispatch_mode():
            # A tracer would record them as copies of constants.
            with _disable_current_modes():
                self._copy()
        else:
            self._copy()

    def _copy(self) -> None:
        while self.pending_copies:
            self.pending_copies.pop(0)()

    def has_integers_on_device(self) -> bool:
        """Returns whether some output cannot show a failure as NaN, which is called poisoning it.

        That includes the float8 formats that the library moves as bytes.
        """
        for tensor in self.on_device:
            dtype = tensor.dtype
            if not (is_known_float(dtype) or dtype.is_complex):
                return True
        return False

    def export(self, tensor: Tensor, name: str) -> Array:
        """Exports a plain tensor to the extension, and records it if it is on a device."""
        if not tensor.is_cpu:
            self.on_device.append(tensor)
        return export(tensor, name)

    def source(self, tensor: Tensor, name: str) -> Array:
        return self.export(plain(tensor, name), name)

    def target(self, tensor: Tensor, name: str, is_read: bool = False) -> Array:
        if is_plain(tensor, name):
            self.results.append(tensor)
            return self.export(tensor, name)
        staging = plain(tensor, name) if is_read else allocate(tensor, *tensor.shape)
        self.copy_after(tensor, name, lambda: staging)
        return self.export(staging, name)

    def copy_after(self, tensor: Tensor, name: str, value: Callable[[], Tensor]) -> None:
        """Copies `value()` to `tensor` after the calls."""
        check_writable(tensor, name)
        if not tensor.is_cpu:
            self.on_device.append(tensor)
        self.results.append(tensor)
        self.pending_copies.append(lambda: copy(tensor, value().view(tensor.shape)))

    def copy_on_current_stream(self, device: torch.device) -> None:
        """Makes the pending copies use the stream that is current now, and wait for it.

        Any thread may be the one that makes them, and any stream may then read the results.
        """
        module, copies = module_of(device), self.pending_copies
        stream = module.current_stream(device)

        def copy_all() -> None:
            with module.stream(stream):
                for make_copy in copies:
                    make_copy()
            stream.synchronize()

        self.pending_copies = [copy_all]

    def pack(self, tensors: Sequence[Tensor], name: str) -> Tensor:
        """Returns the concatenated elements of `tensors`."""
        whole, parts = _allocate_packed(tensors, name)
        for part, tensor in zip(parts, tensors):
            copy(part.view(tensor.shape), plain(tensor, name))
        return whole

    def targets(self, tensors: Sequence[Tensor], name: str) -> Array:
        """Returns one contiguous output buffer, which is copied to `tensors` after the calls."""
        whole, parts = _allocate_packed(tensors, name)
        for part, tensor in zip(parts, tensors):
            self.copy_after(tensor, name, part.detach)
        return self.export(whole, name)


def _allocate_packed(tensors: Sequence[Tensor], name: str) -> tuple[Tensor, Sequence[Tensor]]:
    kinds = {f"{tensor.dtype} on {tensor.device}" for tensor in tensors}
    if len(kinds) > 1:
        raise invalid_argument(name, f"mixes {' and '.join(sorted(kinds))}")
    counts = [tensor.numel() for tensor in tensors]
    whole = allocate(tensors[0], sum(counts))
    return whole, whole.split(counts)
