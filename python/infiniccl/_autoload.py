"""Tells torch the backend's name. Every `import torch` runs this, so it loads no more than that."""

from __future__ import annotations

import functools
from datetime import timedelta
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
        if not hasattr(dist, "set_timeout") and hasattr(dist.distributed_c10d, "_set_pg_timeout"):
            _extend_set_timeout(dist.distributed_c10d)


def _extend_set_timeout(c10d: Any) -> None:
    """Before torch has `set_timeout`, its forerunner passes over all backends but Gloo and NCCL."""
    original = c10d._set_pg_timeout

    @functools.wraps(original)
    def set_timeout(timeout: timedelta, group: Any = None) -> None:
        target = c10d._get_default_group() if group is None else group
        if type(target).__module__.startswith(f"{__package__}."):
            target.set_timeout(timeout)
        else:
            original(timeout, group)

    c10d._set_pg_timeout = set_timeout


def _create(options: Any, _backend_options: object) -> Any:
    from .torch._backend import Backend

    return Backend.create(options)
