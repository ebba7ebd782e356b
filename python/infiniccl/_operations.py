"""The operations, shared by blocking, non-blocking and grouped calls."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from numbers import Number
from typing import Any, Generic, Literal, TypeVar, cast

from . import _native
from ._arrays import Array, Input, Stream, borrow, stream_handle
from ._errors import invalid_argument
from ._fast_path import has_fast_path
from ._indexed import PLAIN_OPERATORS, in_pairs, indexed
from ._native import Call
from ._operands import (
    Operands,
    checked_counts,
    even_share,
    exchanged,
    in_row_major,
    only_input,
    only_output,
    resized,
    whole,
)
from ._receiving import NewArray, envelope_in
from ._results import Result

ReduceOp = Literal["sum", "prod", "max", "min", "avg", "and", "or", "xor", "maxloc", "minloc"]
"""How a reduction combines the ranks' elements.

`and`, `or` and `xor` are bitwise. `maxloc` and `minloc` take pairs of a value and its index, and
give the greatest or least value with the lowest index that comes with it.
"""

Outcome = TypeVar("Outcome")
Received = TypeVar("Received")


class Operations(ABC, Generic[Outcome, Received]):
    """The operations of a `Communicator`, of its `nonblocking` property and of a `Group`.

    A call's result is its `output`. Without one, a call whose result has the size of its input
    works in place. The other calls allocate their result, and so does any call whose input cannot
    be written, such as a scalar or `bytes`.

    Arrays must be contiguous, and their shapes do not matter. `counts` gives the number of elements
    for each rank; without it, all blocks have the same size. An input may overlap its output only
    if they are the same array, or if one is this rank's block of the other. An invalid argument
    raises `InvalidArgument` before anything is sent.

    With `scale`, a sum first multiplies this rank's elements by it. It is a number or an array of
    one element, which on a device is read when the call runs. All ranks pass one, or none does.
    """

    _blocks = False
    """Whether a call has completed when it returns."""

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
    def _submit(self, call: Call, result: Result) -> Outcome: ...

    def _call(self, kind: str, operands: Operands, **options: Any) -> Outcome:
        source, target, result, shape, is_copied_back = operands
        if is_copied_back and not self._blocks:
            problem = f"is in Fortran order, which only a blocking {kind} can fill"
            raise invalid_argument("output", problem)
        return self._submit(Call(kind, source, target, fortran_shape=shape, **options), result)

    def _reduce(
        self,
        kind: str,
        input: Any,
        arrange: Callable[[Any], Operands],
        op: str,
        scale: Any,
        **options: Any,
    ) -> Outcome:
        """Makes a reduction, whose operands `arrange` makes of `input`."""
        if isinstance(op, str) and op in PLAIN_OPERATORS:
            operands, op = indexed(input, arrange), PLAIN_OPERATORS[op]
        else:
            operands = arrange(input)
        return self._call(kind, operands, op=op, scale=self._scale(scale), **options)

    def _scale(self, scale: Any) -> Any:
        if scale is None or isinstance(scale, Number) or not hasattr(scale, "__dlpack__"):
            return scale
        return borrow(scale, "scale", self._array_stream)

    def _gathered(self, input: Input, output: Array | None, counts: Any) -> tuple[Operands, Any]:
        """Returns the operands of a call whose output has a block of each rank, and `counts`."""
        size, stream = self._comm.size, self._array_stream
        if output is None and counts is not None:
            counts = checked_counts(counts, "counts", size)
        operands = resized(input, output, stream, lambda n: sum(counts) if counts else n * size)
        return operands, counts

    def _scattered(self, input: Any, output: Array | None, counts: Any) -> tuple[Operands, Any]:
        """Returns the operands of a call whose input has a block for each rank, and `counts`."""
        rank, size = self._comm.rank, self._comm.size
        if output is None and counts is not None:
            counts = checked_counts(counts, "counts", size)

        def share(count: int) -> int:
            return counts[rank] if counts else even_share(count, size)

        return resized(input, output, self._array_stream, share), counts

    @has_fast_path
    def all_reduce(
        self,
        input: Input,
        output: Array | None = None,
        *,
        op: ReduceOp = "sum",
        scale: float | Array | None = None,
    ) -> Outcome:
        """Reduces all ranks' `input` into every rank's `output`, or in place without `output`."""
        arrange = partial(whole, output=output, stream=self._array_stream)
        return self._reduce("all_reduce", input, arrange, op, scale)

    @has_fast_path
    def reduce(
        self,
        input: Input,
        output: Array | None = None,
        *,
        root: int,
        op: ReduceOp = "sum",
        scale: float | Array | None = None,
    ) -> Outcome:
        """Reduces all ranks' `input` into `root`'s `output`, or in place without `output`.

        On the other ranks, the result is None.
        """
        stream, is_root = self._array_stream, root == self._comm.rank

        def arrange(input: Any) -> Operands:
            return whole(input, output, stream) if is_root else only_input(input, stream)

        return self._reduce("reduce", input, arrange, op, scale, peer=root)

    @has_fast_path
    def scan(
        self,
        input: Input,
        output: Array | None = None,
        *,
        op: ReduceOp = "sum",
        scale: float | Array | None = None,
    ) -> Outcome:
        """Reduces the `input` of ranks 0 to this one into `output`, or in place without `output`.

        The ranks are combined from left to right. `op` may not be `avg`.
        """
        arrange = partial(whole, output=output, stream=self._array_stream)
        return self._reduce("scan", input, arrange, op, scale)

    @has_fast_path
    def exclusive_scan(
        self,
        input: Input,
        output: Array | None = None,
        *,
        op: ReduceOp = "sum",
        scale: float | Array | None = None,
    ) -> Outcome:
        """Like `scan`, but reduces only the ranks before this one.

        Rank 0 gets the identity of `op`, such as 0 for a sum.
        """
        arrange = partial(whole, output=output, stream=self._array_stream)
        return self._reduce("exclusive_scan", input, arrange, op, scale)

    @has_fast_path
    def broadcast(self, input: Input | None, output: Array | None = None, *, root: int) -> Outcome:
        """Copies `root`'s `input` to every rank's `output`, or in place without `output`.

        Another rank's `input` is not read. It only gives the type and shape of a missing `output`.
        """
        stream, is_read = self._array_stream, output is None or root == self._comm.rank
        operands = whole(input, output, stream) if is_read else only_output(output, stream)
        return self._call("broadcast", operands, peer=root)

    @has_fast_path
    def all_gather(
        self, input: Input, output: Array | None = None, *, counts: Sequence[int] | None = None
    ) -> Outcome:
        """Puts each rank's `input` in its block of every rank's `output`.

        A new `output` has the inputs concatenated along their first axis.
        """
        operands, counts = self._gathered(input, output, counts)
        block = "input" if counts is None else None
        operands = in_row_major(operands, input, output, block, self._array_stream)
        return self._call("all_gather", operands, output_counts=counts)

    @has_fast_path
    def gather(
        self,
        input: Input,
        output: Array | None = None,
        *,
        root: int,
        counts: Sequence[int] | None = None,
    ) -> Outcome:
        """Like `all_gather`, but only `root` gets the result, and the other ranks get None.

        Either all ranks pass `counts` or none does, but only the root's are read.
        """
        if root == self._comm.rank:
            operands, counts = self._gathered(input, output, counts)
        else:
            operands = only_input(input, self._array_stream)
        block = "input" if counts is None else None
        operands = in_row_major(operands, input, output, block, self._array_stream)
        return self._call("gather", operands, peer=root, output_counts=counts)

    @has_fast_path
    def scatter(
        self,
        input: Input | None,
        output: Array | None = None,
        *,
        root: int,
        counts: Sequence[int] | None = None,
    ) -> Outcome:
        """The reverse of `gather`: each block of `root`'s `input` goes to its rank's `output`.

        Another rank's `input` is not read. If that rank has no `output`, it must pass an array with
        the type and shape of the root's.
        """
        if input is None and output is None and root != self._comm.rank:
            problem = "is needed, unless `input` has the type and shape of the root's"
            raise invalid_argument("output", problem)
        if output is None or root == self._comm.rank:
            operands, counts = self._scattered(input, output, counts)
        else:
            operands = only_output(output, self._array_stream)
        block = "output" if counts is None else None
        operands = in_row_major(operands, input, output, block, self._array_stream)
        return self._call("scatter", operands, peer=root, input_counts=counts)

    @has_fast_path
    def reduce_scatter(
        self,
        input: Input,
        output: Array | None = None,
        *,
        op: ReduceOp = "sum",
        counts: Sequence[int] | None = None,
        scale: float | Array | None = None,
    ) -> Outcome:
        """Reduces all ranks' `input`, and puts each block of the result in its rank's `output`."""
        operands, counts = self._scattered(input, output, counts)
        if counts is not None and isinstance(op, str) and op in PLAIN_OPERATORS:
            counts = in_pairs(checked_counts(counts, "counts", self._comm.size), input)
        kind = "reduce_scatter"
        return self._reduce(kind, input, lambda _: operands, op, scale, input_counts=counts)

    @has_fast_path
    def all_to_all(
        self,
        input: Input,
        output: Array | None = None,
        *,
        input_counts: Sequence[int] | None = None,
        output_counts: Sequence[int] | None = None,
    ) -> Outcome:
        """Sends block i of `input` to rank i, and receives block i of `output` from it.

        Pass both lists of counts or neither. Without `output`, the result holds exactly the
        received elements. It is `input` or a view of its start, unless they do not fit or would
        overwrite a block that is sent to another rank or has another length.
        """
        stream, size = self._array_stream, self._comm.size
        sent, received = input_counts, output_counts
        if output is None and sent is not None and received is not None:
            sent = checked_counts(sent, "input_counts", size)
            received = checked_counts(received, "output_counts", size)
            operands = exchanged(input, stream, sent, received)
        else:
            operands = whole(input, output, stream)
        operands = in_row_major(operands, input, output, "input" if sent is None else None, stream)
        return self._call("all_to_all", operands, input_counts=sent, output_counts=received)

    @has_fast_path
    def barrier(self) -> Outcome:
        """Completes once every rank has entered the barrier."""
        return self._call("barrier", Operands())

    @has_fast_path
    def send(self, input: Input, peer: int, *, tag: int = 0) -> Outcome:
        """Sends `input` to `peer`. A large message completes only after its receive is posted."""
        return self._call("send", only_input(input, self._array_stream), peer=peer, tag=tag)

    @has_fast_path
    def recv(
        self,
        output: Array | None = None,
        peer: int | None = None,
        *,
        tag: int | None = 0,
        with_envelope: bool = False,
    ) -> Outcome:
        """Receives a message from `peer` with `tag`, where None stands for any rank or any tag.

        With an `output`, the message must have its type and length, and the result is the sender's
        rank. Without one, the result is a new flat array with the message's type and length. With
        `with_envelope`, the result is the array and the message's `Envelope`.

        In place of the sender's rank, a request returns a list, which holds it if `peer` is None.
        """
        is_any = peer is None
        if output is None:
            new = NewArray(with_envelope)
            operands = Operands(result=Result(None, new.finish, is_any))
            return self._call("recv", operands, peer=peer, tag=tag, inbox=new.inbox)
        target = borrow(output, "output", self._array_stream)
        envelope = envelope_in(target, peer, tag, is_exact=True)
        if with_envelope:
            result = Result(None, lambda envelopes: (output, envelope(envelopes)), is_any)
        else:
            result = Result(None, lambda it: envelope(it).sender, is_any, is_sender=True)
        return self._call("recv", Operands(None, target, result), peer=peer, tag=tag)

    def recv_up_to(
        self, output: Array, peer: int | None = None, *, tag: int | None = 0
    ) -> Received:
        """Like `recv`, but the message may be shorter than `output`. The result is its `Envelope`.

        The rest of `output` is left as it is. A longer message raises `Mismatch`.
        """
        target = borrow(output, "output", self._array_stream)
        result = Result(None, envelope_in(target, peer, tag, is_exact=False), peer is None)
        outcome = self._call("recv_up_to", Operands(None, target, result), peer=peer, tag=tag)
        return cast(Received, outcome)

    def probe(self, peer: int | None = None, *, tag: int | None = None) -> Received:
        """Waits for a message, by default of any rank and tag. The result is its `Envelope`.

        The next receive with its sender and tag gets the message, on whichever thread that is.
        """
        operands = Operands(result=Result(None, next))
        return cast(Received, self._call("probe", operands, peer=peer, tag=tag))
