"""Messages of unknown length or tag, with threads for ranks."""

import sys
from concurrent.futures import ThreadPoolExecutor

import infiniccl
import numpy as np
import pytest
from jobs import on_threads
from numpy.testing import assert_array_equal


def fields(envelope):
    return envelope.sender, envelope.tag, envelope.count, envelope.dtype


def test_a_probe_describes_a_message_and_leaves_it():
    def body(comm):
        assert comm.try_probe() is None
        waiting = comm.nonblocking.probe(tag=7)
        comm.send(np.ones((2, 3), "float32"), 0, tag=7)
        envelope = comm.probe()
        assert (*fields(envelope), envelope.nbytes) == (0, 7, 6, "float32", 24)
        assert waiting.wait() == comm.try_probe(0, tag=7) == envelope
        assert comm.try_probe(tag=0) is None
        output = np.zeros(envelope.count, envelope.dtype)
        assert comm.recv(output, envelope.sender, tag=envelope.tag) == 0
        assert output.all() and comm.try_probe() is None

    on_threads(1, body)


def test_none_is_any_tag_for_a_receive_and_is_refused_by_a_send():
    def body(comm):
        peer, output = 1 - comm.rank, np.zeros(1, int)
        for send in comm.send, comm.nonblocking.send, comm.group().send:
            with pytest.raises(infiniccl.InvalidArgument, match="`tag` is None"):
                send(output, peer, tag=None)
        for tag in 2**32 - 1, 0, 5, 3:
            comm.send(np.array([tag]), peer, tag=tag)
        assert comm.recv(output, peer, tag=None) == peer and output[0] == 2**32 - 1
        array, envelope = comm.recv(output, peer, tag=3, with_envelope=True)
        assert array is output and fields(envelope) == (peer, 3, 1, "int64")
        assert [comm.recv(output, tag=None, with_envelope=True)[1].tag for _ in "ab"] == [0, 5]

    on_threads(2, body)


@pytest.mark.parametrize("dtype", ["int16", "complex64", "bool", "i4,f8"])
def test_a_receive_takes_a_shorter_message_in_every_form(dtype):
    def body(comm):
        peer, outputs = 1 - comm.rank, np.zeros((3, 4), dtype)
        for count in 1, 2, 3:
            comm.send(np.ones(count, dtype), peer, tag=count)
        first = comm.recv_up_to(outputs[0], tag=None)
        second = comm.nonblocking.recv_up_to(outputs[1], peer, tag=2).wait()
        with comm.group() as group:
            group.recv(np.zeros(1), peer)
            group.recv_up_to(outputs[2], peer, tag=3)
            group.send(np.ones(1), peer)
        for count, envelope in enumerate([first, second, group.results[1]], 1):
            assert fields(envelope)[:3] == (peer, count, count)
            assert_array_equal(outputs[count - 1, :count], np.ones(count, dtype))
            assert_array_equal(outputs[count - 1, count:], np.zeros(4 - count, dtype))

    on_threads(2, body)


@pytest.mark.parametrize("dtype", ["uint8", "int64", "float16", "complex128", "bool"])
def test_a_receive_without_an_output_allocates_one(dtype):
    def body(comm):
        for count in 0, 3, 300_000:
            sent = (np.arange(count) % 3).astype(dtype)
            if comm.rank == 0:
                comm.send(sent, 1, tag=4)
                comm.nonblocking.send(sent, 1).wait()
                continue
            request = comm.nonblocking.recv()
            array, envelope = comm.recv(peer=0, tag=None, with_envelope=True)
            assert fields(envelope) == (0, 4, count, dtype)
            assert request.wait() is request.wait()
            for received in array, request.wait():
                assert_array_equal(received, sent)
                assert received.dtype == dtype and received.flags.writeable

    on_threads(2, body)


def test_without_numpy_a_new_output_is_a_memoryview(monkeypatch):
    def body(comm):
        comm.send(np.array([1, -2], "int32"), 0)
        comm.send(np.ones(2, "float16"), 0)
        monkeypatch.setitem(sys.modules, "numpy", None)
        monkeypatch.setitem(sys.modules, "torch", None)
        assert comm.recv() == memoryview(np.array([1, -2], "int32"))
        request = comm.nonblocking.recv()
        with pytest.raises(infiniccl.InvalidUsage, match="2 x float16"):
            request.wait()
        monkeypatch.undo()
        assert_array_equal(request.wait(), [1, 1])

    on_threads(1, body)


def test_threads_that_compete_for_messages_get_each_once():
    def body(comm):
        if comm.rank == 0:
            return [comm.send(np.full(tag, tag), 1, tag=tag) for tag in range(24)]
        with ThreadPoolExecutor(3) as threads:
            arrays = threads.map(lambda _: comm.recv(tag=None).tolist(), range(24))
            assert sorted(arrays) == [[tag] * tag for tag in range(24)]

    on_threads(2, body)


@pytest.mark.parametrize(
    ("sent", "receive", "cause"),
    [
        (np.ones(3), lambda comm: comm.recv_up_to(np.zeros(2)), "longer than the buffer"),
        (np.ones(1), lambda comm: comm.recv_up_to(np.zeros(2, "int64")), "1 x f64"),
        (np.ones((2, 3), order="F"), lambda comm: comm.recv(), "in Fortran order"),
        (np.ones(2, "i4,f8"), lambda comm: comm.recv(), "structured"),
    ],
)
def test_nothing_is_truncated_or_reinterpreted(sent, receive, cause):
    def body(comm):
        comm.send(sent, 0)
        with pytest.raises(infiniccl.Mismatch, match=cause):
            receive(comm)

    on_threads(1, body)


def test_a_receive_that_times_out_mentions_another_tag():
    def body(comm):
        comm.send(b"ab", 0, tag=5)
        with pytest.raises(infiniccl.Timeout, match=r"another tag: send\(2 x u8, tag 5\)"):
            comm.with_timeout(0.05).recv()

    on_threads(1, body)
