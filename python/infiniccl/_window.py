"""Windows: memory that all ranks read and write with one-sided operations."""

from __future__ import annotations

from types import TracebackType
from typing import TYPE_CHECKING, Any, Literal, NoReturn, TypeVar

from . import _native
from ._arrays import Array, Input, borrow
from ._errors import invalid_argument
from ._host_buffer import shared_view

if TYPE_CHECKING:
    from typing_extensions import Self

AtomicOp = Literal["load", "set", "add", "and", "or", "xor", "compare_swap"]
Output = TypeVar("Output", bound=Array)


class Window:
    """Memory on each rank, called its part, which any rank accesses without a call of its owner.

    `Communicator.window` creates one. Offsets and sizes are in bytes. Arrays must be in host memory
    and contiguous in row-major order. A word is an aligned integer whose `dtype` is int32, uint32,
    int64 or uint64.

    Operations are unordered, unless a signal, `fence`, `quiet` or a barrier orders them. The last
    three apply to this rank's operations on all windows of the communicator, from any thread.
    """

    def __init__(self, window: _native.Window):
        if not isinstance(window, _native.Window):
            raise TypeError("call Communicator.window to make a window")
        self._window = window

    @property
    def sizes(self) -> list[int]:
        """The size of each rank's part."""
        return self._window.sizes

    @property
    def memory(self) -> memoryview:
        """This rank's part, as writable bytes. They stay valid after the window has been closed."""
        return shared_view(self._window.part())

    def array(self, dtype: Any, count: int = -1, offset: int = 0) -> Any:
        """Returns a NumPy array of `count` elements at `offset` in `memory`, without a copy.

        By default it reaches to the end of the part.
        """
        import numpy

        memory = self.memory
        try:
            return numpy.frombuffer(memory, dtype, count, offset)
        except (TypeError, ValueError) as error:
            view = f"with the count {count!r} and the offset {offset!r}"
            problem = f"is {dtype!r}, which {view} gives no view of {len(memory)} bytes: {error}"
            raise invalid_argument("dtype", problem) from error

    def put(
        self,
        input: Input,
        peer: int,
        offset: int = 0,
        *,
        signal: int | None = None,
        signal_op: Literal["add", "set"] = "add",
        signal_value: int = 1,
        blocking: bool = True,
    ) -> None:
        """Copies `input` to `offset` in the part of `peer`. It need not have arrived on return.

        Args:
            signal: The offset of a 64-bit word in the same part, to which `signal_op` is then
                applied with `signal_value`. A rank that sees this signal also sees the data, and
                this rank's earlier puts to `peer`.
            blocking: If false, the call waits for no rank, and `input` must be left alone until
                `quiet` or a barrier has returned.
        """
        update = None if signal is None else (signal, signal_op, signal_value)
        self._window.put(borrow(input, "input", None), peer, offset, update, blocking)

    def get(self, output: Output, peer: int, offset: int = 0, *, blocking: bool = True) -> Output:
        """Fills `output` from `offset` in the part of `peer`, and returns it.

        Unless `blocking` is true, it is filled only once `quiet` or a barrier has returned.
        """
        self._window.get(borrow(output, "output", None), peer, offset, blocking)
        return output

    def update(
        self,
        peer: int,
        offset: int,
        op: AtomicOp,
        value: int,
        *,
        expected: int | None = None,
        dtype: Any = "int64",
    ) -> None:
        """Atomically applies `op` with `value` to the word at `offset` in the part of `peer`.

        "compare_swap" sets the word only if it is `expected`. As with a put, the operation need not
        have taken effect on return. It is atomic with respect to others of the same width.
        """
        self._window.atomic(peer, offset, op, value, expected, _name(dtype), False)

    def fetch(
        self,
        peer: int,
        offset: int,
        op: AtomicOp = "load",
        value: int | None = None,
        *,
        expected: int | None = None,
        dtype: Any = "int64",
    ) -> int:
        """Does what `update` does, and returns the word's previous value. "load" only reads it."""
        return self._window.atomic(peer, offset, op, value, expected, _name(dtype), True)

    def load(self, offset: int, *, dtype: Any = "int64") -> int:
        """Returns the word at `offset` in this rank's part, as `wait` does, but at once."""
        return self._window.load(offset, _name(dtype))

    def wait(
        self,
        offset: int,
        compare: Literal["==", "!=", "<", "<=", ">", ">="],
        value: int,
        *,
        dtype: Any = "int64",
    ) -> int:
        """Blocks until the word at `offset` in this rank's part compares with `value` as given.

        It returns the word. The data that a signal or a fence ordered before it can then be read.
        """
        return self._window.wait(offset, compare, value, _name(dtype))

    def fence(self) -> None:
        """Makes each rank see the earlier puts and atomics before later ones. It does not wait."""
        self._window.fence()

    def quiet(self) -> None:
        """Blocks until all earlier operations have taken effect."""
        self._window.quiet()

    def close(self) -> None:
        """Completes the operations of all ranks, and releases the window. This is a collective.

        The window is closed even if this raises the communicator's failure. One that is not closed
        stays accessible until every rank has dropped it, or this rank leaves the communicator.
        """
        self._window.close(True)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        # After an exception, the other ranks may never reach the end of their blocks.
        self._window.close(kind is None)

    def __repr__(self) -> str:
        return f"<infiniccl.Window: {sum(self.sizes)} bytes on {len(self.sizes)} ranks>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a window cannot be copied or sent")


def _name(dtype: Any) -> str:
    """The name of a dtype that is given as a string, or as NumPy's dtype or scalar type."""
    return dtype.__name__ if isinstance(dtype, type) else str(dtype)
