"""Every operation on NumPy arrays, with threads for ranks."""

import gc
import threading
import weakref

import infiniccl
import numpy as np
import pytest
from jobs import LIMIT, on_threads
from numpy.testing import assert_array_equal

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
REDUCTIONS = {"sum": np.sum, "prod": np.prod, "max": np.max, "min": np.min, "avg": np.mean}
EVERY = np.arange(1, 7) + np.arange(3)[:, None]


def test_every_type_has_every_reduction():
    def body(comm):
        for dtype in [*INTEGERS, "float16", "float32", "float64"]:
            for op, reference in REDUCTIONS.items():
                every = (EVERY[:, :3]).astype(dtype)
                mine, output = every[comm.rank].copy(), np.zeros(3, dtype)
                comm.all_reduce(mine, output, op=op)
                assert_array_equal(mine, every[comm.rank])
                comm.all_reduce(mine, op=op)
                assert_array_equal([output, mine], [reference(every, axis=0).astype(dtype)] * 2)

    on_threads(3, body)


def test_a_sum_takes_a_number_or_an_array_as_each_ranks_scale():
    def body(comm):
        weights = np.array([2, 1, 3])
        for dtype in ["uint8", "int64", "float16", "float32", "float64"]:
            mine, total = EVERY[comm.rank].astype(dtype), (weights @ EVERY).astype(dtype)
            for scale in int(weights[comm.rank]), weights[comm.rank : comm.rank + 1].astype(dtype):
                whole, part, at_root = np.zeros(6, dtype), np.zeros(2, dtype), mine.copy()
                comm.all_reduce(mine, whole, scale=scale)
                comm.nonblocking.reduce_scatter(mine, part, scale=scale).wait()
                comm.reduce(at_root, root=1, scale=scale)
                assert_array_equal(whole, total)
                assert_array_equal(part, total.reshape(3, 2)[comm.rank])
                assert_array_equal(at_root, total if comm.rank == 1 else EVERY[comm.rank])

    on_threads(3, body)


def test_a_scale_must_suit_its_sum():
    def body(comm):
        for dtype, options, words in [
            ("int32", {"scale": 0.5}, "an integer that fits int32"),
            ("uint8", {"scale": 256}, "an integer that fits uint8"),
            ("float32", {"scale": "2"}, "a real number"),
            ("float32", {"scale": np.ones(2, "float32")}, "one real number"),
            ("float32", {"scale": np.ones(1)}, "is f64, but must be f32"),
            ("float32", {"scale": 2, "op": "max"}, "needs the operator sum"),
            ("bool", {"scale": 1}, "has no scaled sum"),
        ]:
            with pytest.raises(infiniccl.InvalidArgument, match=words):
                comm.all_reduce(np.ones(3, dtype), **options)

    on_threads(1, body)


def test_bools_reduce_logically_and_complex_numbers_by_their_parts():
    def body(comm):
        for op, expected in {"sum": [1, 1, 0], "prod": [1, 0, 0]}.items():
            flags = np.array([True, comm.rank == 1, False])
            comm.all_reduce(flags, op=op)
            assert flags.view("uint8").tolist() == expected
        numbers = np.array([1 + 2j] * (comm.rank + 1), "complex64")
        gathered = np.zeros(3, "complex64")
        comm.all_gather(numbers, gathered, counts=[1, 2])
        comm.all_reduce(gathered)
        assert gathered.tolist() == [2 + 4j] * 3

    on_threads(2, body)


def test_rooted_operations_ignore_the_side_that_only_the_root_has():
    def body(comm):
        mine, is_root = EVERY[comm.rank].copy(), comm.rank == 1
        comm.reduce(mine, root=1)
        assert_array_equal(mine, EVERY.sum(0) if is_root else EVERY[comm.rank])
        comm.broadcast(mine, root=1)
        assert_array_equal(mine, EVERY.sum(0))
        whole = np.zeros_like(EVERY) if is_root else None
        comm.gather(EVERY[comm.rank], whole, root=1)
        comm.scatter(whole, mine, root=1)
        assert_array_equal(mine, EVERY[comm.rank])

        counts, part = [0, 1, 2], np.zeros(comm.rank, int)
        comm.scatter(np.array([7, 8, 9]), part, root=1, counts=counts)
        assert part.tolist() == [[], [7], [8, 9]][comm.rank]
        whole = np.zeros(3, int)
        comm.gather(part, whole, root=1, counts=counts)
        assert whole.tolist() == ([7, 8, 9] if is_root else [0, 0, 0])

    on_threads(3, body)


def test_blocks_may_be_equal_unequal_or_in_place():
    def body(comm):
        rank, whole = comm.rank, np.zeros_like(EVERY)
        whole[rank] = EVERY[rank]
        comm.all_gather(whole[rank], whole)
        assert_array_equal(whole, EVERY)
        comm.reduce_scatter(whole, whole[rank])
        assert_array_equal(whole[rank], 3 * EVERY[rank])
        part = np.zeros(rank + 1, int)
        comm.reduce_scatter(EVERY[rank], part, op="max", counts=[1, 2, 3])
        assert_array_equal(part, np.split(EVERY[2], [1, 3])[rank])

        swapped = EVERY[rank].copy()
        comm.all_to_all(swapped)
        assert_array_equal(swapped, EVERY[:, 2 * rank : 2 * rank + 2].ravel())
        received = np.zeros(3 * (rank + 1), int)
        comm.all_to_all(EVERY[rank], received, input_counts=[1, 2, 3], output_counts=[rank + 1] * 3)
        assert_array_equal(received, np.split(EVERY, [1, 3], axis=1)[rank].ravel())

    on_threads(3, body)


def test_empty_scalar_and_read_only_arrays_are_taken():
    def body(comm):
        comm.all_reduce(np.zeros((0, 4)))
        scalar, output = np.array(2.0), np.zeros(2, "uint8")
        comm.all_reduce(scalar)
        comm.all_reduce(np.frombuffer(b"\x01\x02", "uint8"), output)
        return scalar.item(), output.tolist()

    assert on_threads(2, body) == [(4.0, [2, 4])] * 2


def test_messages_match_by_tag_and_tell_their_sender():
    def body(comm):
        if comm.rank > 0:
            comm.send(np.array([comm.rank]), 0, tag=5)
            comm.send(np.array([-comm.rank]), 0, tag=6)
            return
        got = np.zeros(1, int)
        assert (comm.recv(got, 2, tag=6), got[0]) == (2, -2)
        assert sorted((comm.recv(got, tag=5), got[0]) for _ in range(2)) == [(1, 1), (2, 2)]
        assert (comm.nonblocking.recv(got, tag=6).wait(), got[0]) == ([1], -1)

    on_threads(3, body)


def test_a_group_lets_ranks_send_large_messages_before_they_receive():
    def body(comm):
        mine, theirs = np.full(1 << 18, comm.rank), np.zeros(1 << 18, int)
        with comm.group() as group:
            group.send(mine, 1 - comm.rank)
            group.recv(theirs, 1 - comm.rank)
        assert (theirs == 1 - comm.rank).all()
        group.all_reduce(mine)
        group.all_reduce(theirs, op="min")
        group.start().wait()
        assert (mine == 1).all() and (theirs == 0).all()

    on_threads(2, body)


def test_a_request_outlasts_a_timeout_and_serves_several_waiters():
    timed_out = threading.Event()

    def body(comm):
        value = np.ones(1)
        if comm.rank == 1:
            assert timed_out.wait(LIMIT)
            comm.all_reduce(value)
            return
        request = comm.nonblocking.all_reduce(value)
        with pytest.raises(TimeoutError, match="still in flight"):
            request.wait(timeout=0.01)
        assert not request.is_done()
        other = threading.Thread(target=request.wait)
        other.start()
        timed_out.set()
        request.wait()
        other.join()
        assert request.is_done() and value[0] == 2

    on_threads(2, body)


def test_a_dropped_request_keeps_its_array_until_its_end_and_no_longer():
    def body(comm):
        if comm.rank == 1:
            comm.barrier()
            received = np.zeros(1 << 18)
            comm.recv(received, 0)
            assert (received == 3).all()
            comm.barrier()
            return
        sent = np.full(1 << 18, 3.0)
        alive = weakref.ref(sent)
        comm.nonblocking.send(sent, 1)
        del sent
        gc.collect()
        assert alive() is not None
        comm.barrier()
        comm.barrier()
        comm.synchronize()
        assert alive() is None

    on_threads(2, body)


def test_split_by_host_orders_by_key():
    def body(comm):
        with comm.split_by_host(key=-comm.rank) as host:
            host.barrier()
            return host.rank, host.size

    assert on_threads(2, body) == [(1, 2), (0, 2)]


def test_split_orders_by_key_and_shrink_works_after_a_failure():
    have_split = threading.Barrier(3)

    def body(comm):
        part = comm.split(None if comm.rank == 1 else 4, key=-comm.rank)
        have_split.wait(LIMIT)
        if part is None:
            comm.abort()
            return None
        with pytest.raises(infiniccl.Aborted):
            comm.barrier()
        ranks = np.zeros((2, 2), int)
        for new, row in zip([part, comm.shrink([1])], ranks):
            new.all_gather(np.array([comm.rank]), row)
        return ranks.tolist()

    assert on_threads(3, body) == [[[2, 0], [0, 2]], None, [[2, 0], [0, 2]]]
