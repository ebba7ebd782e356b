"""The calls on pickled objects."""

import asyncio
import gc
import threading
import tracemalloc

import infiniccl
import numpy as np
import pytest
from infiniccl import Communicator, PickleFailure
from jobs import LIMIT, icclrun, on_threads, output_of


@pytest.fixture(params=["shm", "tcp"])
def transport(request, monkeypatch):
    monkeypatch.setenv("INFINICCL_TRANSPORT", request.param)


def with_arrays(seed):
    """An object with large arrays of each kind, whose sizes are no multiples of an alignment."""
    frozen = np.arange(70_001, dtype="uint8") + seed
    frozen.flags.writeable = False
    matrix = np.arange(300 * 301.0).reshape(300, 301) + seed
    arrays = [frozen, matrix, matrix.T, matrix[::2], matrix[100:], np.full(3, seed), np.ones(0)]
    return {"seed": seed, "arrays": arrays, "again": matrix}


# Among these are a short pickle, one that is too long to gather, and a message with segments.
MAKERS = [lambda seed: None, str, lambda seed: bytes([seed]) * 1_100_001, with_arrays]


def assert_same(received, sent):
    if not isinstance(sent, dict):
        assert received == sent
        return
    assert received["seed"] == sent["seed"] and received["again"] is received["arrays"][1]
    for ours, theirs in zip(received["arrays"], sent["arrays"]):
        np.testing.assert_array_equal(ours, theirs, strict=True)
        assert ours.flags.aligned and ours.flags.writeable == theirs.flags.writeable
        assert np.isfortran(ours) == np.isfortran(theirs)


@pytest.mark.usefixtures("transport")
def test_every_collective_moves_objects_of_every_size_and_counts_once():
    def body(comm):
        for turn in range(len(MAKERS)):
            # Each rank sends another kind of object.
            def made(sender, receiver=0, turn=turn):
                return MAKERS[(turn + sender + receiver) % len(MAKERS)](3 * sender + receiver)

            rank, root, ranks = comm.rank, turn % 3, range(3)
            pairs = [(comm.broadcast_object(made(0) if rank == root else 5, root=root), made(0))]
            pairs += zip(comm.all_gather_object(made(rank)), map(made, ranks))
            gathered = comm.gather_object(made(rank), root=root)
            assert (gathered is None) == (rank != root)
            pairs += zip(gathered or [], map(made, ranks))
            items = (made(root, it) for it in ranks) if rank == root else None
            pairs.append((comm.scatter_object(items, root=root), made(root, rank)))
            exchanged = comm.all_to_all_object([made(rank, it) for it in ranks])
            pairs += zip(exchanged, [made(it, rank) for it in ranks])
            assert len(pairs) == (11 if rank == root else 8)
            for received, sent in pairs:
                assert_same(received, sent)
        return comm.completed

    assert on_threads(3, body) == [5 * len(MAKERS)] * 3


def test_a_ranks_own_object_is_copied_except_by_a_broadcast():
    with Communicator.world() as comm:
        array = np.ones(1 << 14)
        assert comm.broadcast_object(array, root=0) is array
        copies = [*comm.all_gather_object(array), *comm.gather_object(array, root=0)]
        copies += comm.scatter_object([array], root=0), *comm.all_to_all_object([array])
        array[:] = 2
        assert [copy.sum() for copy in copies] == [1 << 14] * 4


@pytest.mark.usefixtures("transport")
def test_a_receive_of_any_size_progresses_while_its_rank_is_in_another_call():
    def body(comm):
        peer = 1 - comm.rank
        for make in MAKERS:
            request = comm.nonblocking.recv_object(peer)
            comm.send_object(make(comm.rank), peer)
            comm.barrier()
            assert_same(request.wait(), make(peer))
            assert request.wait() is request.wait()

    on_threads(2, body)


def test_threads_compete_for_objects_of_any_sender_and_tag():
    def body(comm):
        if comm.rank > 0:
            for tag in range(8):
                # Nothing refers to the object or the request.
                comm.nonblocking.send_object(MAKERS[tag % 4](10 * comm.rank + tag), 0, tag=tag)
            gc.collect()
            return comm.barrier()
        received = []

        def receive():
            received.extend([comm.recv_object(tag=None, with_envelope=True) for _ in range(4)])

        threads = [threading.Thread(target=receive, daemon=True) for _ in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join(LIMIT)
        comm.barrier()
        for value, envelope in received:
            assert_same(value, MAKERS[envelope.tag % 4](10 * envelope.sender + envelope.tag))
        return sorted((envelope.sender, envelope.tag) for _, envelope in received)

    assert on_threads(3, body)[0] == [(sender, tag) for sender in (1, 2) for tag in range(8)]


def test_a_receive_of_any_tag_takes_nothing_from_a_collective_and_can_be_cancelled():
    def body(comm):
        request = comm.nonblocking.recv_object(tag=None)
        assert comm.all_to_all_object([comm.rank] * 2) == [0, 1]
        assert request.cancel()

    on_threads(2, body)


def test_a_receive_can_be_awaited():
    async def main(comm):
        request = comm.nonblocking.recv_object()
        asyncio.get_running_loop().call_soon(comm.send_object, {"x": 1}, 0)
        return await request

    with Communicator.world() as comm:
        assert asyncio.run(main(comm)) == {"x": 1}


def test_large_arrays_are_neither_pickled_nor_unpickled():
    def body(comm):
        value = {"weights": array}
        if comm.rank == 0:
            comm.send_object(value, 1)
        received = [comm.recv_object(0)] if comm.rank == 1 else []
        received += comm.broadcast_object(value, root=0), comm.scatter_object([value] * 2, root=0)
        received += comm.all_gather_object(value)
        return [it["weights"][-1] for it in received]

    array = np.arange(1 << 19)
    # This sees what Python and NumPy allocate, and not the messages in which the arrays arrive.
    tracemalloc.start()
    try:
        assert on_threads(2, body) == [[array[-1]] * 4, [array[-1]] * 5]
        assert tracemalloc.get_traced_memory()[1] < array.nbytes / 4
    finally:
        tracemalloc.stop()


class Unloadable:
    def __reduce__(self):
        return int, ("no number",)


def send_or_receive(comm, value, send):
    return [lambda: comm.recv_object(1), lambda: send(value, 0), lambda: None][comm.rank]()


# Each call, with rank 1's bad object, and the ranks that should get that.
CALLS = [
    (lambda c, it: send_or_receive(c, it, c.send_object), {0}),
    (lambda c, it: send_or_receive(c, it, c.nonblocking.send_object), {0}),
    (lambda c, it: c.broadcast_object(it, root=1), {0, 2}),
    (lambda c, it: c.all_gather_object(it), {0, 1, 2}),
    (lambda c, it: c.gather_object(it, root=2), {2}),
    (lambda c, it: c.scatter_object([it] * 3, root=1), {0, 1, 2}),
    (lambda c, it: c.all_to_all_object([it] * 3), {0, 1, 2}),
]


@pytest.mark.parametrize("is_picklable", [False, True])
def test_an_object_that_pickle_refuses_is_an_error_that_leaves_the_ranks_in_step(is_picklable):
    def body(comm):
        bad = [np.ones(1 << 14), Unloadable() if is_picklable else threading.Lock()]
        if is_picklable:
            cause = (
                f"^rank {comm.rank} cannot unpickle the object from rank 1: ValueError.*no number"
            )
        else:
            cause = "^rank 1 cannot pickle an object of type list: TypeError.*_thread.lock"
        for call, receivers in CALLS:
            value = bad if comm.rank == 1 else with_arrays(0)
            if comm.rank in receivers or (comm.rank == 1 and not is_picklable):
                with pytest.raises(PickleFailure, match=cause) as failure:
                    call(comm, value)
                assert failure.value.culprit == (comm.rank if is_picklable else 1)
                assert (failure.value.__cause__ is None) == (comm.rank != failure.value.culprit)
            else:
                call(comm, value)
            assert comm.all_to_all_object([comm.rank] * 3) == [0, 1, 2]

    on_threads(3, body)


def as_pickled(size):
    """Bytes that would be taken for a valid pickle."""
    return np.frombuffer(b"\x80\x05K\x07.".ljust(size, b"."), "uint8").copy()


@pytest.mark.parametrize(
    ("on_objects", "on_arrays"),
    [
        (lambda c: c.recv_object(1), lambda c: c.send(as_pickled(5), 0)),
        (lambda c: c.recv_object(tag=None), lambda c: c.send(as_pickled(1 << 20), 0)),
        (lambda c: c.send_object(7, 1), lambda c: c.recv(as_pickled(5), 0)),
        (lambda c: c.broadcast_object(root=1), lambda c: c.broadcast(np.ones(2, "u8"), root=1)),
        (lambda c: c.all_gather_object(7), lambda c: c.all_gather(np.ones(2, "u8"))),
        (lambda c: c.gather_object(7, root=0), lambda c: c.gather(as_pickled(5)[:1], root=0)),
        (lambda c: c.scatter_object(root=1), lambda c: c.scatter(as_pickled(5)[:2], root=1)),
        (lambda c: c.all_to_all_object([7, 7]), lambda c: c.all_to_all(as_pickled(5)[:2])),
        (lambda c: c.gather_object(7, root=0), lambda c: c.gather_object(7, root=1)),
        (lambda c: c.gather_object(7, root=0), lambda c: c.all_to_all_object([7, 7])),
    ],
)
def test_a_call_that_meets_another_kind_of_call_is_a_mismatch(on_objects, on_arrays):
    def body(comm):
        with pytest.raises(infiniccl.Mismatch, match="pickled object"):
            assert (on_arrays if comm.rank else on_objects)(comm) is None or comm.rank == 1
            # A rank that only sends learns of it here.
            comm.barrier()

    on_threads(2, body)


def test_a_bad_argument_is_named_and_nothing_is_sent():
    calls = [
        (lambda c: c.send_object(1, 2), "peer", "0 to 1"),
        (lambda c: c.send_object(threading.Lock(), 2), "peer", "0 to 1"),
        (lambda c: c.nonblocking.send_object(1, None), "peer", "None"),
        (lambda c: c.send_object(1, 1, tag=None), "tag", "None"),
        (lambda c: c.recv_object(2), "peer", "0 to 1"),
        (lambda c: c.nonblocking.recv_object(tag=-1), "tag", "-1"),
        (lambda c: c.broadcast_object(1, root=2), "root", "0 to 1"),
        (lambda c: c.gather_object(1, root=None), "root", "None"),
        (lambda c: c.scatter_object(root=2), "root", "0 to 1"),
        (lambda c: c.scatter_object(root=0), "objects", "NoneType"),
        (lambda c: c.all_to_all_object([1, 2, 3]), "objects", "3 items.*2 ranks"),
    ]

    def body(comm):
        for call, argument, cause in calls if comm.rank == 0 else []:
            with pytest.raises(infiniccl.InvalidArgument, match=f"^`{argument}` .*{cause}"):
                call(comm)
        return comm.all_gather_object(comm.rank)

    assert on_threads(2, body) == [[0, 1]] * 2


def test_a_calls_own_timeout_applies():
    with Communicator.world() as comm, pytest.raises(infiniccl.Timeout, match="recv_object"):
        comm.with_timeout(0.05).recv_object(0)


def test_objects_cross_processes_and_outlive_their_sender():
    script = """
import numpy, infiniccl
world = infiniccl.Communicator.world()
side, value = world.split(0), [numpy.arange(1 << 18), "text", numpy.ones(1 << 17)]
gathered = world.gather_object(value, root=0)
if world.rank == 1:
    world.send_object(value[1], 0)
else:
    try:
        side.barrier()
    except infiniccl.PeerLost:
        print(gathered[1][0].sum() == value[0].sum(), gathered[1][2].all(), world.recv_object(1))
"""
    assert output_of(*icclrun(2), "-c", script) == "True True text\n"
