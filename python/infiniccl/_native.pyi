"""The extension module, whose source is in crates/python."""

from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from typing import Any, final

from typing_extensions import TypeAlias

__all__ = [
    "VERSION",
    "Array",
    "Call",
    "CallTimeout",
    "Communicator",
    "Enqueued",
    "ExpertGroup",
    "Member",
    "Options",
    "Plan",
    "Request",
    "SideStream",
    "drop_in_path",
    "fast_method",
    "grow",
    "iccl_bench",
    "icclrun",
    "log",
    "merge",
    "rejoin",
    "replaced_backends",
    "unique_id",
    "vendor_in_use",
]

VERSION: str

def unique_id() -> bytes: ...
def grow(comm: Communicator, member: Member | None) -> Communicator: ...
def merge(comm: Communicator, handle: str | None) -> Communicator: ...
def fast_method(
    cls: type,
    kind: str,
    general: Callable[..., Any],
    parameters: Sequence[str],
    positional: int,
    defaults: dict[str, Any],
    doc: str,
) -> Callable[..., Any]: ...
def vendor_in_use() -> str | None: ...
def replaced_backends() -> list[str]: ...
def drop_in_path() -> str: ...
def log(message: str, is_warning: bool) -> None: ...
def rejoin(old: Communicator) -> Communicator: ...
def deliver() -> None: ...
def icclrun(words: Sequence[str]) -> int: ...
def iccl_bench(words: Sequence[str]) -> int: ...

@final
class Array:
    def __new__(cls, capsule: object, name: str, float8: str | None = None) -> Array: ...
    @staticmethod
    def of_buffer(buffer: object, name: str, dtype: str | None = None) -> Array: ...
    @property
    def count(self) -> int: ...
    @property
    def is_writable(self) -> bool: ...
    @property
    def is_fortran(self) -> bool: ...

@final
class Call:
    def __new__(
        cls,
        kind: str,
        input: Array | None = None,
        output: Array | None = None,
        op: str | None = None,
        peer: int | None = None,
        tag: int | None = None,
        input_counts: Iterable[int] | None = None,
        output_counts: Iterable[int] | None = None,
        scale: float | Array | None = None,
        fortran_shape: Sequence[int] | None = None,
    ) -> Call: ...
    @property
    def is_streamed(self) -> bool: ...

@final
class CallTimeout:
    def __new__(cls, seconds: float | None = None) -> CallTimeout: ...

@final
class Options:
    def __new__(
        cls,
        timeout: float | None,
        device: str | None,
        reproducible: bool | None,
        holds_integers: bool = False,
    ) -> Options: ...

@final
class Member:
    def __new__(cls) -> Member: ...
    @property
    def handle(self) -> str: ...
    def connect(self, handles: Sequence[str], epoch: int, options: Options) -> Communicator: ...
    def close(self) -> None: ...

@final
class Request:
    def is_done(self) -> bool: ...
    def allow_wait(self, seconds: float) -> None: ...
    def wait(self, limit: float | None = None) -> list[int]: ...

@final
class Communicator:
    @staticmethod
    def world(options: Options) -> Communicator: ...
    @staticmethod
    def join(id: bytes, rank: int, size: int, options: Options) -> Communicator: ...
    @staticmethod
    def join_through(
        store: object, rank: int, size: int, timeout: timedelta, options: Options
    ) -> Communicator: ...
    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def device(self) -> str: ...
    @property
    def device_path(self) -> str | None: ...
    def split(self, color: int | None, key: int) -> Communicator | None: ...
    def split_by_host(self, key: int) -> Communicator: ...
    def shrink(self, excluded: Iterable[int]) -> Communicator: ...
    def recover(self) -> tuple[Communicator, list[int], int]: ...
    def completed(self) -> int: ...
    def run(
        self,
        calls: Sequence[Call],
        stream: int = 0,
        limit: float | None = None,
        timeout: CallTimeout | None = None,
    ) -> list[int]: ...
    def start(
        self,
        calls: Sequence[Call],
        stream: int = 0,
        timeout: float | None = None,
        is_unordered: bool = False,
    ) -> Request: ...
    def synchronize(self, limit: float | None = None) -> None: ...
    def check(self) -> None: ...
    def timeout(self) -> float: ...
    def allow_wait(self, timeout: CallTimeout, seconds: float) -> None: ...
    def set_timeout(self, seconds: float) -> None: ...
    def abort(self) -> None: ...
    def close(self) -> None: ...

@final
class SideStream:
    def __new__(cls, comm: Communicator, handle: int) -> SideStream: ...
    def run(
        self, calls: Sequence[Call], caller: int, limit: float | None, timeout: float | None
    ) -> Enqueued: ...

@final
class Enqueued:
    @property
    def timeout(self) -> CallTimeout: ...
    def record(self, stream: int) -> None: ...
    def make_stream_wait(self, stream: int) -> None: ...
    def is_done(self) -> bool: ...

@final
class Plan: ...

_Pair: TypeAlias = tuple[Array, Array]

@final
class ExpertGroup:
    def __new__(
        cls,
        comm: Communicator,
        experts: int,
        max_tokens: int,
        hidden: int,
        top_k: int,
        sample: Array,
        capacity: int | None,
        drop_on_overflow: bool,
    ) -> ExpertGroup: ...
    def plan(self, top_k: int, alignment: int) -> Plan: ...
    def prepare(
        self, plan: Plan, routing: _Pair, tokens: int, counts: Array, stream: int
    ) -> int: ...
    def dispatch(
        self,
        plan: Plan,
        tokens: _Pair,
        weights: _Pair | None,
        scales: tuple[_Pair, int] | None,
        stream: int,
    ) -> None: ...
    def combine(self, plan: Plan, rows: _Pair, weights: Array | None, stream: int) -> None: ...
    def dispatch_bwd(self, plan: Plan, rows: _Pair, weights: _Pair | None, stream: int) -> None: ...
