"""The operations, shared by blocking, non-blocking and grouped calls."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from numbers import Number
from typing import Any, Generic, Literal, TypeVar

from . import _native
from ._arrays import Array, Stream, borrow, stream_handle
from ._native import Call

ReduceOp = Literal["sum", "prod", "max", "min", "avg"]
"""How a reduction combines the ranks' elements."""

Outcome = TypeVar("Outcome")
Received = TypeVar("Received")


class Operations(ABC, Generic[Outcome, Received]):
    """The operations of a `Communicator`, of its `nonblocking` property and of a `Group`.

    Arrays must be contiguous, and their shapes do not matter. `counts` gives the number of elements
    for each rank; without it, all blocks have the same size. An input may overlap its output only
    if they are the same array, or if one is this rank's block of the other. An invalid argument
    raises `InvalidArgument` before anything is sent.

    With `scale`, a sum first multiplies this rank's elements by it. It is a number or an array of
    one element, which on a device is read when the call runs. All ranks pass one, or none does.
    """

    def __init__(
        self, comm: _native.Communicator, stream: Stream | None = None, timeout: float | None = None
    ):
        self._comm = comm
        # If set, this overrides the communicator's timeout.
        self._timeout = timeout
        # The stream object is kept alive, since destroying it may invalidate its handle.
        self._stream = stream
        self._handle = 0 if stream is None else stream_handle(stream)
        self._array_stream = None if comm.device == "cpu" else self._handle

    @abstractmethod
    def _submit(self, call: Call) -> Outcome: ...

    @abstractmethod
    def _receive(self, call: Call, peer: int | None) -> Received: ...

    def _input(self, array: Array | None) -> _native.Array:
        return borrow(array, "input", self._array_stream, False)

    def _output(self, array: Array | None, name: str = "output") -> _native.Array:
        return borrow(array, name, self._array_stream, True)

    def _both(self, input: Array, output: Array | None) -> tuple[_native.Array, _native.Array]:
        if output is None:
            in_place = self._output(input, "input")
            return in_place, in_place
        return self._input(input), self._output(output)

    def _scale(self, scale: Any) -> Any:
        if scale is None or isinstance(scale, Number) or not hasattr(scale, "__dlpack__"):
            return scale
        return borrow(scale, "scale", self._array_stream, False)

    def all_reduce(
        self,
        input: Array,
        output: Array | None = None,
        *,
        op: ReduceOp = "sum",
        scale: float | Array | None = None,
    ) -> Outcome:
        """Reduces all ranks' `input` into every rank's `output`, or in place without `output`."""
        arrays = self._both(input, output)
        if scale is None:
            return self._submit(Call("all_reduce", *arrays, op))
        return self._submit(Call("all_reduce", *arrays, op, scale=self._scale(scale)))

    def reduce(
        self,
        input: Array,
        output: Array | None = None,
        *,
        root: int,
        op: ReduceOp = "sum",
        scale: float | Array | None = None,
    ) -> Outcome:
        """Reduces all ranks' `input` into `root`'s `output`, or in place without `output`."""
        is_root = root == self._comm.rank
        source, target = self._both(input, output) if is_root else (self._input(input), None)
        return self._submit(Call("reduce", source, target, op, root, scale=self._scale(scale)))

    def broadcast(self, input: Array, output: Array | None = None, *, root: int) -> Outcome:
        """Copies `root`'s `input` to every rank's `output`, or in place without `output`."""
        return self._submit(Call("broadcast", *self._both(input, output), peer=root))

    def all_gather(
        self, input: Array, output: Array, *, counts: Sequence[int] | None = None
    ) -> Outcome:
        """Puts each rank's `input` in its block of every rank's `output`."""
        arrays = self._input(input), self._output(output)
        return self._submit(Call("all_gather", *arrays, output_counts=counts))

    def gather(
        self,
        input: Array,
        output: Array | None = None,
        *,
        root: int,
        counts: Sequence[int] | None = None,
    ) -> Outcome:
        """Puts each rank's `input` in its block of `root`'s `output`.

        Either all ranks pass `counts` or none does, but only the root's are read.
        """
        arrays = self._input(input), self._output(output) if root == self._comm.rank else None
        return self._submit(Call("gather", *arrays, peer=root, output_counts=counts))

    def scatter(
        self, input: Array | None, output: Array, *, root: int, counts: Sequence[int] | None = None
    ) -> Outcome:
        """The reverse of `gather`: each block of `root`'s `input` goes to its rank's `output`."""
        arrays = self._input(input) if root == self._comm.rank else None, self._output(output)
        return self._submit(Call("scatter", *arrays, peer=root, input_counts=counts))

    def reduce_scatter(
        self,
        input: Array,
        output: Array,
        *,
        op: ReduceOp = "sum",
        counts: Sequence[int] | None = None,
        scale: float | Array | None = None,
    ) -> Outcome:
        """Reduces all ranks' `input`, and puts each block of the result in its rank's `output`."""
        arrays = self._input(input), self._output(output)
        call = Call("reduce_scatter", *arrays, op, input_counts=counts, scale=self._scale(scale))
        return self._submit(call)

    def all_to_all(
        self,
        input: Array,
        output: Array | None = None,
        *,
        input_counts: Sequence[int] | None = None,
        output_counts: Sequence[int] | None = None,
    ) -> Outcome:
        """Sends block i of `input` to rank i, and receives block i of `output` from it.

        Without `output`, the exchange is in place. Pass both lists of counts or neither.
        """
        arrays = self._both(input, output)
        call = Call("all_to_all", *arrays, input_counts=input_counts, output_counts=output_counts)
        return self._submit(call)

    def barrier(self) -> Outcome:
        """Completes once every rank has entered the barrier."""
        return self._submit(Call("barrier"))

    def send(self, input: Array, peer: int, *, tag: int = 0) -> Outcome:
        """Sends `input` to `peer`. A large message completes only after its receive is posted."""
        return self._submit(Call("send", self._input(input), peer=peer, tag=tag))

    def recv(self, output: Array, peer: int | None = None, *, tag: int = 0) -> Received:
        """Receives a message with the type and length of `output`.

        The message comes from `peer`, or from any rank if that is None. A blocking call returns the
        sender's rank.
        """
        return self._receive(Call("recv", None, self._output(output), peer=peer, tag=tag), peer)
