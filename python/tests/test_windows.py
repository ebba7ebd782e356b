"""Windows: their operations, and their lifetime whatever the program does."""

import gc
import pickle
import threading
import weakref
from pathlib import Path

import infiniccl
import numpy as np
import pytest
from infiniccl import Communicator
from jobs import LIMIT, icclrun, on_threads, output_of, run


@pytest.fixture(params=["shm", "tcp"])
def transport(request, monkeypatch):
    """Whether the ranks map each other's parts, or reach them with active messages."""
    monkeypatch.setenv("INFINICCL_TRANSPORT", request.param)


def is_mapped(address):
    """Whether `address` is in the heap from which windows are allocated."""
    heap = [
        line for line in Path("/proc/self/maps").read_text().splitlines() if "iccl-heap" in line
    ]
    ranges = [[int(end, 16) for end in line.split()[0].split("-")] for line in heap]
    return any(start <= address < end for start, end in ranges)


@pytest.mark.usefixtures("transport")
@pytest.mark.parametrize("blocking", [True, False])
def test_puts_signals_and_gets_go_round_a_ring(blocking):
    def body(comm):
        right, left, count = (comm.rank + 1) % 3, (comm.rank - 1) % 3, 100_000
        with comm.window(16 + 8 * count + comm.rank) as window:
            assert window.sizes == [16 + 8 * count + rank for rank in range(3)]
            # Nothing else refers to this input.
            window.put(np.arange(count) + comm.rank, right, 16, signal=8, blocking=blocking)
            assert window.wait(8, ">=", 1) == 1
            np.testing.assert_array_equal(window.array("int64", count, 16), np.arange(count) + left)
            comm.barrier()
            copy = window.get(np.zeros(count, "int64"), right, 16, blocking=blocking)
            window.put(np.ones(0), right, signal=0, signal_op="set", signal_value=2**63)
            window.quiet()
            np.testing.assert_array_equal(copy, np.arange(count) + comm.rank)
            assert window.wait(0, "!=", 0, dtype=np.uint64) == 2**63
            assert window.load(0) == -(2**63)

    on_threads(3, body)


@pytest.mark.usefixtures("transport")
def test_atomics_return_the_previous_value():
    steps = [("set", 12, 0), ("add", 3, 12), ("and", 6, 15), ("or", 9, 6), ("xor", 5, 15)]

    def body(comm):
        peer = 1 - comm.rank
        with comm.window(32) as window:
            for offset, dtype in (0, "int64"), (8, np.uint64), (16, np.dtype("i4")), (20, "uint32"):
                for op, value, previous in steps:
                    assert window.fetch(peer, offset, op, value, dtype=dtype) == previous
                assert window.fetch(peer, offset, "compare_swap", 1, expected=9, dtype=dtype) == 10
                assert window.fetch(peer, offset, "compare_swap", 2, expected=10, dtype=dtype) == 10
                window.update(peer, offset, "add", 5, dtype=dtype)
                window.fence()
                assert window.fetch(peer, offset, dtype=dtype) == 7
            window.update(peer, 16, "add", -8, dtype="int32")
            assert window.wait(16, "<", 0, dtype="int32") == -1
            return [window.fetch(0, 24, "add", 1) for _ in range(50)]

    first, second = on_threads(2, body)
    assert sorted(first + second) == list(range(100))


BAD_CALLS = [
    (lambda w: w.put(np.ones(3), 0), "input", "24 bytes at offset 0, but rank 0 has 16"),
    (lambda w: w.put(np.ones((2, 2), "i4").T, 0), "input", "row-major"),
    (lambda w: w.put(np.ones(1), 1), "peer", "0 to 0"),
    (lambda w: w.put(np.ones(1), 0, -8), "offset", "-8"),
    (lambda w: w.put(np.ones(1), 0, signal=9), "signal", "8 bytes at offset 9"),
    (lambda w: w.put(np.ones(1), 0, signal=8, signal_op="or"), "signal_op", "'or'"),
    (lambda w: w.get(np.ones(1), 0, 9, blocking=False), "output", "at offset 9"),
    (lambda w: w.get(np.frombuffer(bytes(8)), 0), "output", "read-?only"),
    (lambda w: w.update(0, 4, "add", 1), "offset", "not aligned"),
    (lambda w: w.update(0, 0, "add", 1.5), "value", "1.5"),
    (lambda w: w.update(0, 0, "add", 2**31, dtype="int32"), "value", "fits in int32"),
    (lambda w: w.update(0, 0, "add", 1, dtype=np.float64), "dtype", "float64"),
    (lambda w: w.update(0, 0, "sum", 1), "op", "'sum'"),
    (lambda w: w.update(0, 0, "set", 1, expected=5), "expected", "None with 'set'"),
    (lambda w: w.fetch(0, 0, "compare_swap", 1), "expected", "None"),
    (lambda w: w.fetch(0, 0, value=1), "value", "None with 'load'"),
    (lambda w: w.wait(16, "==", 1), "offset", "has 16 bytes"),
    (lambda w: w.wait(0, "=", 1), "compare", "'='"),
    (lambda w: w.array("float64", 3), "dtype", "no view of 16 bytes"),
    (lambda w: w.array(object), "dtype", "object"),
]


def test_a_bad_argument_is_named_and_nothing_is_written():
    with Communicator.world() as comm, comm.window(16) as window:
        for call, argument, cause in BAD_CALLS:
            with pytest.raises(infiniccl.InvalidArgument, match=f"(?s)^`{argument}` .*{cause}"):
                call(window)
        with pytest.raises(infiniccl.InvalidArgument, match="`size` is -1"):
            comm.window(-1)
        with pytest.raises(TypeError, match="cannot be copied"):
            pickle.dumps(window)
        assert window.memory == bytes(16)


def test_a_part_that_one_rank_cannot_allocate_is_an_error_on_all():
    def body(comm):
        with pytest.raises(infiniccl.SystemFailure, match="out of memory"):
            comm.window(comm.rank << 60)
        with comm.window(8 * comm.rank) as window:
            return len(window.memory), window.array("int64").tolist()

    assert on_threads(2, body) == [(0, []), (8, [0])]


@pytest.mark.usefixtures("transport")
def test_a_view_outlives_its_window_and_frees_the_memory_in_the_end():
    def body(comm):
        with comm.window(8) as window:
            window.put(np.array([comm.rank + 5]), 1 - comm.rank)
            view = window.array("int64")
        window.close()
        for call in window.quiet, lambda: window.memory, lambda: window.put(view, 0):
            with pytest.raises(infiniccl.InvalidUsage, match="window is closed"):
                call()
        return view

    views = on_threads(2, body)
    gc.collect()
    views[0] += 10
    assert [view[0] for view in views] == [16, 5]
    addresses = [view.ctypes.data for view in views]
    assert all(map(is_mapped, addresses))
    views.clear()
    gc.collect()
    assert not any(map(is_mapped, addresses))


@pytest.mark.usefixtures("transport")
def test_a_part_is_released_only_when_every_rank_has_dropped_its_window():
    def body(comm):
        window, others = comm.window(1 << 20), []
        window.array("int64")[0] = 7
        address = window.array("int64").ctypes.data
        if comm.rank == 0:
            del window
        others.append(comm.window(8))
        if comm.rank == 1:
            assert window.fetch(0, 0) == 7
            del window
        assert is_mapped(address)
        others.pop().close()
        # Nothing is mapped from here on, so no address is used again.
        comm.barrier()
        return is_mapped(address)

    assert on_threads(2, body) == [False, False]


@pytest.mark.usefixtures("transport")
def test_ranks_may_close_windows_and_their_communicator_in_different_orders():
    def body(comm):
        first, second = comm.window(8), comm.window(8)
        view = first.array("int64")
        if comm.rank == 0:
            comm.close()
            first.close()
            second.close()
        else:
            second.close()
            first.update(0, 0, "set", 3)
            first.close()
        return view[0]

    assert on_threads(2, body) == [3, 0]


def test_a_transfer_keeps_its_array_until_it_has_ended(monkeypatch):
    monkeypatch.setenv("INFINICCL_TRANSPORT", "tcp")

    def body(comm):
        with comm.window(1 << 22) as window:
            window.array("uint8")[:] = 1
            comm.barrier()
            output = np.zeros(1 << 22, "uint8")
            alive = weakref.ref(output)
            window.get(output, 1 - comm.rank, blocking=False)
            del output
            # The array may be gone only if the get has already ended.
            kept = alive()
            window.quiet()
            assert kept is None or kept.all()
            del kept
            assert alive() is None

    on_threads(2, body)


@pytest.mark.usefixtures("transport")
def test_threads_share_a_window_and_one_may_close_it_under_another():
    def body(comm):
        window, refusals = comm.window(16), []

        def count():
            for _ in range(50):
                window.update(1 - comm.rank, 0, "add", 1)
            window.wait(0, "==", 150)

        def read_until_closed():
            try:
                while True:
                    window.fetch(1 - comm.rank, 8)
            except infiniccl.InvalidUsage as error:
                refusals.append(str(error))

        threads = [threading.Thread(target=it, daemon=True) for it in [count] * 3]
        threads.append(threading.Thread(target=read_until_closed, daemon=True))
        for thread in threads:
            thread.start()
        for thread in threads[:3]:
            thread.join(LIMIT)
        total = window.load(0)
        window.close()
        threads[3].join(LIMIT)
        # The other rank's last read may still need this one.
        comm.barrier()
        return total, refusals

    assert on_threads(2, body) == [(150, ["the window is closed"])] * 2


def test_an_exception_leaves_the_block_without_waiting_for_other_ranks():
    def body(comm):
        if comm.rank == 1:
            window = comm.window(8)
            comm.recv(np.ones(1), 0)
            return window.fetch(0, 0), comm.barrier()
        with pytest.raises(KeyError), comm.window(8) as window:
            window.update(0, 0, "set", 4)
            raise KeyError
        comm.send(np.ones(1), 1)
        return comm.barrier()

    assert on_threads(2, body)[1][0] == 4


def test_a_wait_times_out_and_close_raises_the_failure_once():
    with Communicator.world() as comm:
        window = comm.window(8)
        comm.set_timeout(0.05)
        with pytest.raises(infiniccl.Timeout, match="offset 0, == 1.*current value is 0"):
            window.wait(0, "==", 1)
        with pytest.raises(infiniccl.Timeout):
            window.close()
        window.close()


def test_ctrl_c_ends_a_wait_on_every_rank():
    script = """
import os, signal, threading, infiniccl
world = infiniccl.Communicator.world(timeout=1e6)
window = world.window(8)
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    if world.rank == 0:
        threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
    window.wait(0, "==", 1)
except (KeyboardInterrupt, infiniccl.Aborted, infiniccl.PeerLost):
    print("ended")
"""
    assert output_of(*icclrun(2), "-c", script).split() == ["ended"] * 2


@pytest.mark.usefixtures("transport")
def test_a_forked_child_is_rejected_and_an_exit_with_open_windows_is_clean():
    script = """
import os, sys, threading, numpy, infiniccl
world = infiniccl.Communicator.world()
with world.window(8) as closed:
    kept = closed.array("int64")
kept[0] = 5
window, peer = world.window(1 << 20), 1 - world.rank
view, data = window.array("int64"), numpy.full(1 << 16, 6)
window.put(data, peer, 16, signal=0, blocking=False)
cue, give_cue = os.pipe()
if (child := os.fork()) == 0:
    os.close(give_cue)
    os.read(cue, 1)
    assert kept[0] == 5
    refusals = 0
    calls = lambda: window.put(data, peer), lambda: window.wait(8, "==", 1), lambda: window.memory
    for call in *calls, window.close:
        try:
            call()
        except infiniccl.InvalidUsage:
            refusals += 1
    del window, view, closed, kept
    sys.exit(refusals)
del kept
os.close(give_cue)
status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
window.wait(0, "==", 1)
sys.stdout.write(f"{status} {view[2]}\\n")

def wait_for_ever():
    try:
        window.wait(8, "==", 1)
    except infiniccl.PeerLost:
        pass

world.barrier()
threading.Thread(target=wait_for_ever, daemon=True).start()
"""
    outcome = run(*icclrun(2), "-c", script, PYTHONWARNINGS="ignore::DeprecationWarning")
    assert (outcome.returncode, outcome.stdout, outcome.stderr) == (0, "4 6\n" * 2, "")
