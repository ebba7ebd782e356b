"""How the versions of torch differ in what a backend that is written in Python can be."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from .._autoload import NAME

FORGETS_WORKS = torch.__version__ < "2.7"
"""Whether C++ keeps only its own half of a work, which then waits for ever."""


def _has_python_backends() -> bool:
    """They exist from 2.14, but until 2.16 their works can tell neither their end nor a sender."""

    class Work(dist.Work):
        def is_completed(self) -> bool:
            return True

    backend: Any = c10d.Backend
    with contextlib.suppress(TypeError):
        probe = type("Probe", (backend,), {"barrier": lambda *_: Work()})(0, 1)
        return bool(backend.barrier(probe, c10d.BarrierOptions()).is_completed())
    return False


IS_WHOLE_GROUP = not _has_python_backends()
"""Whether the backend needs a process group of ours, instead of serving one of torch's."""


class _Base:
    """What programs ask of any backend, where torch's class cannot be derived from."""

    def __init__(self, rank: int, size: int):
        self._rank, self._size = rank, size

    def rank(self) -> int:
        return self._rank

    def size(self) -> int:
        return self._size

    def name(self) -> str:
        return NAME

    def eager_connect_single_device(self, device: torch.device) -> None:
        """It is connected from the start."""


Base: Any = _Base if IS_WHOLE_GROUP else c10d.Backend
