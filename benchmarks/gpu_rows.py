"""The rows of the GPU benchmark: what each one times, what stands beside it, and its target."""

from __future__ import annotations

from dataclasses import dataclass

from chart import size_name

KIB, MIB = 1 << 10, 1 << 20


@dataclass(frozen=True)
class Series:
    """One thing to time. `group` is a device path of ours, a backend of torch's, or None."""

    name: str
    operation: str
    group: str | None = None


@dataclass(frozen=True)
class Target:
    """A limit on our time: `factor` times that of the first series beside it, or `microseconds`."""

    factor: float = 0
    microseconds: float = 0

    def limit(self, beside: float) -> float:
        return self.microseconds or self.factor * beside

    def __str__(self) -> str:
        if self.microseconds:
            return f"{self.microseconds / 1000:g} ms"
        return f"{self.factor:g}" if self.factor >= 1 else f"1/{1 / self.factor:g}"


@dataclass(frozen=True)
class Row:
    name: str
    title: str
    ours: Series
    beside: tuple[Series, ...]
    size: int = 0
    """The bytes of a rank's largest buffer."""
    target: Target | None = None
    ranks: tuple[str, ...] = ("cuda", "cuda")
    """The device of each rank that takes part."""


OURS = "ours"
FLOOR = "floor"
"""The name of the series that `gpu_floor.cpp` times."""

_COPIES = Series("bare copies", "copies")
_GLOO = Series("Gloo", "all_reduce", "gloo")
_PATHS = {"ipc": "CUDA IPC", "staged": "staged"}


def _collective(
    path: str, operation: str, size: int, *beside: Series, factor: float | None = None
) -> Row:
    word, amount = operation.replace("_", "-"), size_name(size)
    name, title = f"{path}-{word}-{amount.replace(' ', '')}", f"{word.capitalize()}, {amount}"
    target = None if factor is None else Target(factor)
    if path == "mixed":
        ours, title = Series(OURS, operation, "staged"), f"{title}, a GPU and a CPU"
        return Row(name, title, ours, beside, size, target, ("cuda", "cpu"))
    return Row(
        name, f"{title}, {_PATHS[path]}", Series(OURS, operation, path), beside, size, target
    )


def _round_trip(path: str, microseconds: float) -> Row:
    title, ours = f"Round trip, 64 MiB, {_PATHS[path]}", Series(OURS, "round_trip", path)
    beside, target = Series("IPC all-reduce", "all_reduce", "ipc"), Target(0, microseconds)
    return Row(f"{path}-round-trip-64MiB", title, ours, (beside,), 64 * MIB, target)


def _host_time(mode: str, title: str, target: Target | None) -> Row:
    operation = f"{mode}_calls"
    ours, beside = Series(OURS, operation, "vendor"), Series("torch's NCCL", operation, "nccl")
    return Row(f"host-{mode}", f"Host time, {title}", ours, (beside,), KIB, target, ("cuda",))


def _llama(path: str, operation: str, title: str) -> Row:
    ours, beside = Series(OURS, operation, path), Series("one process", operation)
    return Row(f"{path}-{operation}", f"{title}, {_PATHS[path]}", ours, (beside,))


ROWS = [
    _collective("staged", "broadcast", 64 * MIB, Series(FLOOR, "broadcast"), factor=1.5),
    _collective("staged", "broadcast", 4 * MIB, Series(FLOOR, "broadcast"), factor=2),
    _collective("staged", "all_gather", 64 * MIB, _COPIES, factor=1.2),
    _collective("staged", "all_to_all", 64 * MIB, _COPIES, factor=1.2),
    _collective("staged", "all_reduce", 64 * MIB, Series(FLOOR, "all_reduce"), _GLOO, factor=1.1),
    _collective("mixed", "all_reduce", 64 * MIB, _GLOO, _COPIES, factor=1 / 5),
    _collective("mixed", "all_reduce", 4 * MIB, _GLOO, _COPIES, factor=1 / 3),
    _round_trip("ipc", 2000),
    _round_trip("staged", 5000),
    _collective("staged", "exchange", 64 * MIB, _COPIES),
    _host_time("async", "all-reduce with async_op, and wait", Target(1.3)),
    _host_time("sync", "all-reduce", None),
    *(_collective("staged", "all_reduce", size, _GLOO) for size in [4 * MIB, KIB]),
    *(_collective("ipc", "all_reduce", size, _GLOO) for size in [64 * MIB, 4 * MIB, KIB]),
    *(_llama(path, "pipeline", "Llama, step of a two-stage pipeline") for path in _PATHS),
    *(_llama(path, "decode", "Llama, tensor-parallel decode") for path in _PATHS),
    *(_llama(path, "graph", "Llama, that decode in a CUDA graph") for path in _PATHS),
]
