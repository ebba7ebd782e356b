"""Views of memory that the extension owns."""

from __future__ import annotations

import ctypes

from ._native import Memory


def view_of(memory: Memory) -> memoryview:
    """Returns the bytes of `memory`, which lives for as long as any view of them."""
    exporter = (ctypes.c_ubyte * memory.nbytes).from_address(memory.address)
    vars(exporter)["memory"] = memory
    return memoryview(exporter).cast("B")
