"""How the versions of torch differ in what a backend that is written in Python can be."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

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
"""Whether the backend stands in for its process group, instead of serving one of torch's."""

Base: Any = dist.ProcessGroup if IS_WHOLE_GROUP else c10d.Backend
