"""Tells torch the backend's name. Every `import torch` runs this, so it loads no more than that."""

from __future__ import annotations

from typing import Any

NAME = "infiniccl"

DEVICE_TYPES = ("cuda", "musa", "mlu")
"""What torch and its vendors' plug-ins call the accelerators that the library drives."""


def register() -> None:
    import torch
    import torch.distributed as dist

    if dist.is_available() and not hasattr(dist.Backend, NAME.upper()):
        # torch refuses the type of a plug-in that is not installed.
        devices = ["cpu", *(kind for kind in DEVICE_TYPES if hasattr(torch, kind))]
        dist.Backend.register_backend(NAME, _create, extended_api=True, devices=devices)


def _create(options: Any, _backend_options: object) -> Any:
    from .torch._backend import Backend

    return Backend.create(options)
