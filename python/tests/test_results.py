"""What calls return, on every kind of input and through every way of calling."""

import array
import ctypes
import inspect
import itertools
import sys
import types

import infiniccl
import numpy as np
import pytest
from jobs import on_threads
from numpy.testing import assert_array_equal

EVERY = np.arange(24).reshape(2, 4, 3)
RECORD = np.dtype([("id", "i4"), ("position", "f8", 3), ("name", "S5")])


def same(result, expected):
    assert type(result) is type(expected)
    if isinstance(expected, np.ndarray):
        assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
        assert_array_equal(result, expected)
    else:
        assert result == expected


def read_only(values, order="C"):
    values = np.array(values, order=order)
    values.flags.writeable = False
    return values


def grouped(comm, name, finish):
    def call(*arguments, **keywords):
        getattr(group := comm.group(), name)(*arguments, **keywords)
        finish(group)
        (result,) = group.results
        return result

    return call


WAYS = {
    "blocking": getattr,
    "general path": lambda comm, name: getattr(comm.with_timeout(None), name),
    "request": lambda comm, name: lambda *a, **k: getattr(comm.nonblocking, name)(*a, **k).wait(),
    "group": lambda comm, name: grouped(comm, name, lambda group: group.run()),
    "started group": lambda comm, name: grouped(comm, name, lambda group: group.start().wait()),
}


@pytest.fixture(params=WAYS)
def on_two_ranks(request):
    """Runs `body(call, rank)`, in which `call(name, ...)` makes a call and returns its result."""
    way = WAYS[request.param]

    def run(body):
        def rank(comm):
            body(lambda name, *a, **k: way(comm, name)(*a, **k), comm.rank)

        on_threads(2, rank)

    return run


def test_a_call_returns_its_output_or_works_in_place(on_two_ranks):
    def body(call, rank):
        mine, output, whole = EVERY[rank].copy(), np.zeros(12, int), np.zeros(24, int)
        assert call("all_reduce", mine, output) is output
        assert call("all_gather", mine, whole) is whole
        assert call("gather", mine, whole, root=1) is (whole if rank == 1 else None)
        assert call("scatter", whole, output, root=1) is output
        assert call("reduce_scatter", whole, output) is output
        assert call("broadcast", None if rank else mine, output, root=0) is output
        assert_array_equal(output, EVERY[0].ravel())
        assert call("reduce", mine, root=0) is (None if rank else mine)
        assert call("broadcast", mine, root=0) is mine
        assert call("all_reduce", mine, op="max") is mine
        assert call("all_to_all", mine) is mine
        assert_array_equal(mine, np.tile(np.split(EVERY.sum(0), 2)[rank], (2, 1)))
        assert call("barrier") is None

    on_two_ranks(body)


@pytest.mark.parametrize("way", WAYS)
def test_a_receive_returns_its_sender_and_its_request_a_list(way):
    def body(comm):
        for peer, senders in (None, [1 - comm.rank]), (1 - comm.rank, []):
            assert WAYS[way](comm, "send")(np.ones(1), 1 - comm.rank) is None
            result = WAYS[way](comm, "recv")(np.zeros(1), peer)
            assert result == (senders if way == "request" else 1 - comm.rank)

    on_threads(2, body)


def test_an_uneven_exchange_is_in_place_wherever_it_can_be_and_returns_what_arrived():
    def body(comm):
        rank, in_place = comm.rank, 0
        for counts in np.reshape([*itertools.product([0, 1, 2], repeat=4)], (-1, 2, 2)):
            blocks = {"input_counts": counts[rank], "output_counts": counts[:, rank]}
            every = np.arange(8).reshape(2, 4)
            expected = [np.split(it, ends)[rank] for it, ends in zip(every, counts.cumsum(1))]
            expected = np.concatenate(expected)
            # The library decides whether an output may be the input, and refuses before it sends.
            try:
                comm.all_to_all(both := every[rank].copy(), both, **blocks)
            except infiniccl.InvalidArgument:
                comm.all_to_all(every[rank], np.zeros(4, int), **blocks)
                both = every[rank]
            same(comm.all_to_all(mine := every[rank].copy(), **blocks), expected)
            same(mine, both)
            in_place += (mine != every[rank]).any() and (counts[rank] != counts[:, rank]).any()
            same(comm.all_to_all(read_only(every[rank]), **blocks), expected)
            for shaped in every[rank].reshape(2, 2).copy(), every[rank].reshape(2, 2).copy("F"):
                same(comm.all_to_all(shaped, **blocks).ravel(), expected)
            buffer = array.array("q", every[rank])
            assert comm.all_to_all(buffer, **blocks).tolist() == expected.tolist()
        assert in_place

    on_threads(2, body)


def test_a_request_that_has_been_waited_for_lets_its_buffers_be_resized():
    def body(comm):
        sent, received, start = bytearray(2), bytearray(2), comm.nonblocking
        (group := comm.group()).recv(received)
        receives = [start.recv, start.recv_up_to, lambda it: start.recv(it, 0, with_envelope=True)]
        requests = [group.start(), *(receive(received) for receive in receives)]
        requests += [start.send(sent, 0) for _ in range(4)]
        requests += [start.all_reduce(sent), start.all_gather(sent)]
        infiniccl.wait_all(requests)
        sent.clear()
        received.clear()
        assert requests[2].wait().count == requests[3].wait()[1].count == 2

    on_threads(1, body)


def test_a_missing_output_is_allocated_with_blocks_along_the_first_axis(on_two_ranks):
    def body(call, rank):
        mine, whole, total = read_only(EVERY[rank]), EVERY.reshape(8, 3), EVERY.sum(0)
        same(call("all_reduce", mine), total)
        same(call("reduce", mine, root=1), total if rank else None)
        same(call("broadcast", mine, root=1), EVERY[1])
        same(call("all_gather", mine), whole)
        same(call("all_gather", mine[None]), EVERY)
        same(call("all_gather", mine[: rank + 1], counts=iter([3, 6])), whole[[0, 4, 5]])
        same(call("gather", mine, root=1), whole if rank else None)
        same(call("scatter", mine, root=1), np.split(EVERY[1], 2)[rank])
        same(call("scatter", mine, root=1, counts=[9, 3]), np.split(EVERY[1], [3])[rank])
        same(call("reduce_scatter", mine), np.split(total, 2)[rank])
        same(call("reduce_scatter", mine, counts=[5, 7]), np.split(total.ravel(), [5])[rank])
        same(call("all_to_all", mine), np.split(EVERY, 2, axis=1)[rank].reshape(4, 3))
        counts = {"input_counts": [3, 9], "output_counts": [[3, 3], [9, 9]][rank]}
        expected = np.split(EVERY, [1], axis=1)[rank].reshape(-1, 3)
        same(call("all_to_all", EVERY[rank].copy(), **counts), expected)
        same(call("all_gather", np.zeros((0, 3))), np.zeros((0, 3)))
        assert_array_equal(mine, EVERY[rank])

    on_two_ranks(body)


def test_scalars_and_buffers_give_results_of_their_own_kind(on_two_ranks):
    def body(call, rank):
        for kind in int, float, complex, np.int8, np.float32, np.float64:
            same(call("all_reduce", kind(rank + 1)), kind(3))
            same(call("broadcast", kind(rank + 1), root=1), kind(2))
        same(call("all_reduce", rank == 1), True)
        same(call("all_reduce", rank == 1, op="prod"), False)
        same(call("all_reduce", 2**62 - rank, op="min"), 2**62 - 1)
        same(call("all_reduce", 1.5, scale=rank + 1), 4.5)
        same(call("all_gather", rank + 1j), [1j, 1 + 1j])
        same(call("all_gather", np.uint16(rank)), np.arange(2, dtype="uint16"))
        same(call("broadcast", np.datetime64(rank, "D"), root=1), np.datetime64(1, "D"))

        word = [b"left", b"over"][rank]
        same(call("broadcast", word, root=1), b"over")
        same(call("all_gather", word), b"leftover")
        same(call("all_gather", b""), b"")
        same(call("all_gather", bytearray(word)), bytearray(b"leftover"))
        same(call("scatter", word, root=0), [b"le", b"ft"][rank])
        same(call("all_gather", array.array("h", [rank])), array.array("h", [0, 1]))
        numbers = (ctypes.c_double * 2)(rank, 5)
        same(call("all_gather", numbers).tolist(), [0, 5, 1, 5])
        assert call("all_reduce", numbers) is numbers and numbers[:] == [1, 10]
        same(call("all_gather", memoryview(EVERY[rank])).tolist(), EVERY.reshape(8, 3).tolist())
        assert word == [b"left", b"over"][rank]

    on_two_ranks(body)


class Standard:
    """A stand-in for an array of a library that follows the array API standard."""

    def __init__(self, values):
        self.values, self.shape, self.dtype, self.device = values, values.shape, values.dtype, "own"

    def __dlpack__(self, **options):
        return self.values.__dlpack__(**options)

    def __array_namespace__(self):
        return self

    def empty(self, shape, *, dtype, device):
        assert device == "own"
        return Standard(np.empty(shape, dtype))


def test_another_librarys_array_is_allocated_by_that_library():
    def body(comm):
        mine = Standard(np.asfortranarray(EVERY[comm.rank]))
        same(comm.broadcast(mine, root=1).values, EVERY[1])
        same(comm.all_gather(Standard(EVERY[comm.rank])).values, EVERY.reshape(8, 3))

    on_threads(2, body)


def test_an_array_of_jax_is_never_overwritten(monkeypatch):
    # Like old versions of JAX, this stand-in gives capsules that do not say that they are read-only.
    monkeypatch.setitem(sys.modules, "jax", types.SimpleNamespace(Array=Standard))

    def body(comm):
        mine = Standard(EVERY[comm.rank].copy())
        same(comm.all_reduce(mine).values, EVERY.sum(0))
        same(mine.values, EVERY[comm.rank])
        with pytest.raises(infiniccl.InvalidArgument, match="`output` is read-only"):
            comm.recv(mine)

    on_threads(2, body)


def test_a_union_is_not_taken_for_an_integer():
    class Number(ctypes.Union):
        _fields_ = [("whole", ctypes.c_int), ("real", ctypes.c_float)]

    def body(comm):
        for union in Number(), (Number * 2)():
            with pytest.raises(infiniccl.InvalidArgument, match="`input` has items of an unknown"):
                comm.all_reduce(union)
            assert len(comm.all_gather(memoryview(union).cast("B"))) == ctypes.sizeof(union)

    on_threads(1, body)


@pytest.mark.parametrize(
    ("sent", "output"),
    [(np.ones(2, bool), np.zeros(2, "uint8")), (np.full(1, 1 + 1j, "c8"), np.zeros(2, "f4"))],
)
def test_types_with_the_same_parts_match_between_ranks(sent, output):
    def body(comm):
        comm.send(sent, 0)
        comm.recv(output, 0)
        assert output.tolist() == [1, 1]

    on_threads(1, body)


def test_the_same_elements_match_whichever_kind_of_object_holds_them():
    def body(comm):
        for code in "?bBhHiIlLqQefdFD":
            mine = np.ones(3, code)
            # One rank reads NumPy's fields, and the other a format or a name.
            comm.all_reduce(memoryview(mine) if comm.rank else mine)
            (comm.with_timeout(None) if comm.rank else comm).all_reduce(mine)
            same(mine, np.full(3, 4).astype(code))
        return comm.all_reduce(np.array([2]) if comm.rank else 3)

    assert on_threads(2, body) == [5, 5]


def test_a_group_returns_each_result_and_its_calls_the_arrays_for_them():
    def body(comm):
        other = 1 - comm.rank
        with comm.group() as group:
            gathered, total = group.all_gather(np.array([comm.rank])), group.all_reduce(1.5)
        assert (gathered.tolist(), total[0]) == ([0, 1], 3)
        group.recv(received := bytearray(1))
        group.all_reduce(comm.rank + 1)
        group.send(bytes([comm.rank]), other)
        assert group.run() == [other] and group.results == [other, 3, None]
        assert received.pop() == other
        group.recv(bytearray(1), other, tag=None)
        group.recv_up_to(bytearray(2), tag=1)
        group.send(b"a", other)
        group.send(b"b", comm.rank, tag=1)
        request, results = group.start(), group.results
        assert group.run() == [] and request.wait() == [comm.rank]
        assert (group.results, results[0], results[1].count) == ([], other, 1)

    on_threads(2, body)


def test_structured_and_other_opaque_types_are_moved(on_two_ranks):
    def body(call, rank):
        for dtype in RECORD, ">i4", "U3", "datetime64[s]", "longdouble":
            every = EVERY.astype(dtype)
            same(call("broadcast", every[rank].copy(), root=1), every[1])
            same(call("all_gather", every[rank]), every.reshape(8, 3))
            part = call("scatter", every[rank], root=0, counts=[3, 9])
            same(part, np.split(every[0], [1])[rank])

        class Point(ctypes.Structure):
            _fields_ = [("Offset", ctypes.c_int), ("weight", ctypes.c_double)]

        point = call("broadcast", Point(rank, 0.5 * rank), root=1)
        assert (point.Offset, point.weight) == (1, 0.5)

    on_two_ranks(body)


def test_fortran_order_does_not_change_a_result(on_two_ranks):
    def body(call, rank):
        mine = np.asfortranarray(EVERY[rank])
        same(call("all_gather", mine), EVERY.reshape(8, 3))
        same(call("all_gather", mine[: 1 + rank].copy("F"), counts=[3, 6])[1:], EVERY[1, :2])
        same(call("gather", mine, root=0), None if rank else EVERY.reshape(8, 3))
        same(call("scatter", mine, root=1), np.split(EVERY[1], 2)[rank])
        new = call("broadcast", read_only(mine, "F"), root=1)
        same(new, EVERY[1])
        assert new.flags.f_contiguous and new.flags.writeable
        call("recv", mine, 0) if rank else call("send", mine, 1)
        same(mine, EVERY[0])

    on_two_ranks(body)


def test_a_blocking_call_fills_an_output_in_fortran_order_by_rows():
    def body(comm):
        rank, whole = comm.rank, np.zeros_like(EVERY, order="F")
        mine = np.asfortranarray(EVERY[rank])
        assert comm.all_gather(mine, whole) is whole
        same(whole, EVERY)
        same(comm.scatter(None if rank else whole, np.zeros_like(mine), root=0), EVERY[rank])
        rows = np.asfortranarray(EVERY[0, :2])
        same(comm.scatter(None if rank else rows, np.zeros(3, int), root=0), EVERY[0, rank])
        assert comm.all_to_all(mine) is mine
        same(mine, np.split(EVERY, 2, axis=1)[rank].reshape(4, 3))

    on_threads(2, body)


CALLS = {
    "broadcast": lambda comm, mine: comm.broadcast(mine, root=0),
    "all_gather": lambda comm, mine: comm.all_gather(mine),
    "message": lambda comm, mine: comm.recv(mine, 0) if comm.rank else comm.send(mine, 1),
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ((np.ones((2, 3)), np.zeros((2, 3), order="F")), "in Fortran order"),
        ((np.ones((2, 3), order="F"), np.zeros((3, 2), order="F")), "shape digest"),
        ((np.ones(2, "i4,f4"), np.zeros(2, "f4,i4")), "structured.*type digest"),
        ((np.ones(2, "i4,f4"), np.zeros(16, "uint8")), "structured"),
        ((np.ones(2, "<f4"), np.zeros(2, ">f4")), "other byte order"),
        ((np.ones(2, "m8[s]"), np.zeros(2, "m8[ms]")), "type digest"),
    ],
)
def test_layouts_that_differ_between_ranks_are_a_mismatch(call, arrays, cause):
    def body(comm):
        mine = arrays[comm.rank].copy("K")
        with pytest.raises(infiniccl.Mismatch, match=cause):
            CALLS[call](comm, mine)
            comm.barrier()
        same(mine, arrays[comm.rank])

    on_threads(2, body)


def make_plain_calls(comm, rank, mine, other, whole, raw):
    comm.all_reduce(mine, other)
    comm.all_reduce(input=mine, op="max", scale=None)
    comm.reduce(mine, other, root=1)
    comm.broadcast(raw, root=0)
    comm.all_gather(mine, whole)
    comm.gather(mine, None if rank else whole, root=0)
    comm.scatter(None if rank else whole, mine, root=0)
    comm.reduce_scatter(whole, output=mine)
    comm.all_to_all(whole)
    comm.barrier()
    comm.recv(raw, tag=3) if rank else comm.send(b"1234", 1, tag=3)


def test_a_plain_call_runs_no_python_and_keeps_no_reference():
    def body(comm):
        rank, arrays = comm.rank, [np.ones(2), np.ones(2), np.ones((2, 2)), bytearray(4)]
        before, frames = list(map(sys.getrefcount, [comm, *arrays])), []
        make_plain_calls(comm, rank, *arrays)
        after = list(map(sys.getrefcount, [comm, *arrays]))
        assert after == before

        def record(frame, *_):
            # A collection may run the finalizers of other modules at any time.
            if frame.f_globals.get("__name__", "").startswith("infiniccl"):
                frames.append(frame.f_code.co_name)

        sys.setprofile(record)
        try:
            make_plain_calls(comm, rank, *arrays)
            plain = list(frames)
            comm.all_reduce(arrays[0], scale=2)
        finally:
            sys.setprofile(None)
        assert not plain and frames[0] == "all_reduce"

    on_threads(2, body)


def test_the_extensions_methods_have_the_signatures_and_docs_of_the_general_ones():
    def outline(method):
        parameters = list(inspect.signature(method).parameters.values())[1:]
        return [(it.name, it.kind, it.default) for it in parameters], inspect.getdoc(method)

    fast = [it for it in vars(infiniccl.Communicator).values() if hasattr(it, "__objclass__")]
    fast = [it for it in fast if callable(it)]
    assert len(fast) >= 11
    for method in fast:
        assert outline(method) == outline(getattr(infiniccl.Operations, method.__name__))
