"""The drop-in `libnccl.so.2`, with which programs that call NCCL use this library.

    import infiniccl.nccl

    infiniccl.nccl.load()
    import torch

`icclrun --nccl` does the same with no change to the program.
"""

from __future__ import annotations

import ctypes
import os

from . import _native
from ._errors import InvalidUsage

__all__ = ["load", "path"]


def path() -> str:
    """Returns the drop-in's path, for `LD_PRELOAD` and for programs that take the path of NCCL."""
    return _native.drop_in_path()


def load() -> None:
    """Makes the libraries that this process loads from now on call the drop-in in place of NCCL.

    Call it before importing torch or CuPy. Child processes that are not forked must call it too.

    Raises:
        InvalidUsage: If another NCCL is already loaded, which its users would go on calling.
    """
    try:
        loaded = ctypes.CDLL("libnccl.so.2", os.RTLD_NOLOAD)
    except OSError:
        ctypes.CDLL(path(), os.RTLD_GLOBAL)
        return
    if not hasattr(loaded, "infinicclNcclDropIn"):
        raise InvalidUsage(
            "another libnccl.so.2 is already loaded; call infiniccl.nccl.load() before importing "
            "torch or any other user of NCCL, or start the program with icclrun --nccl"
        )
    ctypes.CDLL("libnccl.so.2", os.RTLD_NOLOAD | os.RTLD_GLOBAL)
