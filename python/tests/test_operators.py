"""Bitwise operators, values with their indices, and scans, with threads for ranks."""

import infiniccl
import numpy as np
import pytest
from jobs import on_threads
from numpy.testing import assert_array_equal

BITWISE = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
EVERY = np.array([[11, 1, 0, 7], [14, 3, 0, 0], [12, 5, 6, 0]])

# Ranks 1 and 2 tie in the first pair, and rank 2 has the lower index.
PAIRS = np.array(
    [[[-2, 9], [5, 1], [0, 4]], [[-1, 8], [3, 2], [0, 3]], [[-1, 7], [4, 3], [0, 5]]],
)
WINNERS = {"maxloc": [[-1, 7], [5, 1], [0, 3]], "minloc": [[-2, 9], [3, 2], [0, 3]]}


def test_integers_and_booleans_have_the_bitwise_operators():
    def body(comm):
        for dtype in "bool", "int8", "uint16", "int32", "uint64":
            every = EVERY.astype(dtype)
            for op, reference in BITWISE.items():
                result = comm.all_reduce(every[comm.rank].copy(), op=op)
                assert_array_equal(result, reference.reduce(every), strict=True)
        assert comm.all_reduce(1 << comm.rank, op="or") == 7

    on_threads(3, body)


def test_scans_agree_with_numpy_and_start_from_the_identity():
    def body(comm):
        rank = comm.rank
        for dtype, op, reference, identity in [
            ("float32", "sum", np.add, 0),
            ("int64", "prod", np.multiply, 1),
            ("float16", "max", np.maximum, -np.inf),
            ("uint8", "min", np.minimum, 255),
            ("complex64", "sum", np.add, 0),
            ("bool", "and", np.logical_and, True),
        ]:
            every = EVERY.astype(dtype)
            prefixes = [np.full(4, identity, dtype), *reference.accumulate(every, dtype=dtype)]
            through = comm.scan(every[rank], np.empty(4, dtype), op=op)
            before = comm.nonblocking.exclusive_scan(every[rank].copy(), op=op).wait()
            assert through.tobytes() == prefixes[rank + 1].tobytes(), (dtype, op)
            assert before.tobytes() == prefixes[rank].tobytes(), (dtype, op)
        assert comm.exclusive_scan(10 * (rank + 1)) == [0, 10, 30][rank]
        assert comm.scan(1.0, scale=rank + 1) == [1, 3, 6][rank]

    on_threads(3, body)


def test_pairs_give_the_winner_with_its_lowest_index():
    def body(comm):
        rank = comm.rank
        for op, winners in WINNERS.items():
            for dtype in "int32", "int64", "float32", "float64":
                mine = PAIRS[rank].astype(dtype)
                assert_array_equal(comm.all_reduce(mine.copy(), op=op), winners)
                assert_array_equal(comm.reduce_scatter(mine, op=op), [winners[rank]])
                part = comm.reduce_scatter(mine, op=op, counts=[4, 0, 2])
                assert part.tolist() == [winners[:2], [], winners[2:]][rank]
            records = np.array([*map(tuple, PAIRS[rank])], [("logit", "f4"), ("token", "i4")])
            part = comm.reduce_scatter(records, op=op, counts=[2, 0, 1])
            assert [*map(list, part.tolist())] == [winners[:2], [], winners[2:]][rank]
        assert comm.all_reduce((abs(rank - 0.75), rank), op="minloc") == (0.25, 1)
        assert comm.scan((2**62 + rank // 2, -rank), op="maxloc") == (2**62 + rank // 2, -rank)
        assert comm.reduce((0.5, rank), root=2, op="maxloc") == ((0.5, 0) if rank == 2 else None)

    on_threads(3, body)


@pytest.mark.parametrize("pair", [(1.5, 3), np.array([(1.5, 3)], "f8,i8")])
def test_an_integer_index_does_not_match_a_float_one(pair):
    def body(comm):
        assert list(comm.all_reduce(np.array([2, 4]) if comm.rank else (1, 3), op="maxloc")) == [
            2,
            4,
        ]
        with pytest.raises(infiniccl.Mismatch):
            comm.all_reduce(np.array([2.5, 4.0]) if comm.rank else pair, op="maxloc")

    on_threads(2, body)


def test_an_operator_must_suit_its_input():
    def body(comm):
        for input, op, words in [
            (np.ones(2), "xor", "holds float64, which has no reduction 'xor'"),
            (np.ones((2, 3)), "maxloc", "its last axis must be a value and an index"),
            (np.ones(2, "float16"), "maxloc", "holds float16, but a value must be float32"),
            (np.ones(1, "f8,i4"), "minloc", "a signed index of its size"),
            (np.ones(1, "f4,u4"), "minloc", "a signed index of its size"),
            ((1.0, 2.5), "minloc", "must be a number and an index"),
        ]:
            with pytest.raises(infiniccl.InvalidArgument, match=words):
                comm.all_reduce(input, op=op)
        with pytest.raises(infiniccl.InvalidArgument, match="a scan has no average"):
            comm.scan(np.ones(2), op="avg")
        with pytest.raises(infiniccl.InvalidArgument, match="parts a value from its index"):
            comm.reduce_scatter(np.ones((2, 2)), op="maxloc", counts=[3])

    on_threads(1, body)
