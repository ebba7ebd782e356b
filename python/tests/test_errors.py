"""Bad input, and failures that name a rank."""

import ctypes
import pickle
import threading

import infiniccl
import numpy as np
import pytest
from infiniccl import Communicator
from jobs import LIMIT, on_threads


class Elsewhere:
    """An array whose capsule says that it is on a device of another type, or has other bits."""

    def __init__(self, offset, value):
        self.array, self.offset, self.value = np.ones(4, "float32"), offset, value

    def __dlpack__(self, **_options):
        capsule = self.array.__dlpack__()
        signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        tensor = signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
        ctypes.c_uint8.from_address(tensor + self.offset).value = self.value
        return capsule


DEVICE_TYPE, BITS = 8, 21


def ones(count=4, dtype="float32"):
    return np.ones(count, dtype)


def frozen():
    return np.frombuffer(bytes(16), "float32")


def fortran(*shape):
    return np.ones(shape, "float32", order="F")


BAD_CALLS = [
    (lambda c: c.all_reduce([1.0]), "input", "DLPack"),
    (lambda c: c.all_reduce(ones(dtype="U2")), "input", "holds <U2, which has no reduction"),
    (lambda c: c.all_reduce(ones(dtype=object)), "input", "dtype object"),
    (lambda c: c.all_reduce(ones(dtype=">f4")), "input", "byte-swapped float32.*'sum'"),
    (lambda c: c.all_reduce(Elsewhere(BITS, 128)), "input", "unsupported dtype"),
    (lambda c: c.all_reduce(ones(dtype="complex64"), op="max"), "input", "complex64.*'max'"),
    (lambda c: c.all_reduce(ones(dtype=bool), op="avg"), "input", "bool.*'avg'"),
    (lambda c: c.all_reduce(ones(), op="mean"), "op", "'mean'"),
    (lambda c: c.all_reduce(2**63), "input", "does not fit int64"),
    (lambda c: c.all_reduce(1.0, 2.0), "output", "read-?only"),
    (lambda c: c.recv(b"1234"), "output", "read-?only"),
    (lambda c: c.recv(np.broadcast_to(ones(), (1, 4))), "output", "read-?only"),
    (lambda c: c.all_reduce(ones(), frozen()), "output", "read-?only"),
    (lambda c: c.nonblocking.recv(frozen()), "output", "read-?only"),
    (lambda c: c.all_reduce(ones(), ones(5)), "output", "has 5 elements, but must have 4"),
    (lambda c: c.all_reduce(ones(), ones(dtype="int32")), "output", "int32.*float32"),
    (lambda c: c.all_reduce(ones(dtype=bool), ones(dtype="uint8")), "output", "uint8.*bool"),
    (lambda c: c.all_reduce(ones(8)[::2]), "input", "not contiguous"),
    (lambda c: c.all_reduce(ones((2, 2)).T), "input", "not contiguous"),
    (lambda c: c.all_reduce((it := ones(5))[:4], it[1:]), "output", "overlaps"),
    (lambda c: c.all_reduce(Elsewhere(DEVICE_TYPE, 2)), "input", "device 0.*on cpu"),
    (lambda c: c.all_reduce(ones(), Elsewhere(DEVICE_TYPE, 2)), "output", "device 0.*on cpu"),
    (lambda c: c.all_reduce(Elsewhere(DEVICE_TYPE, 7)), "input", "unsupported device"),
    (lambda c: c.all_gather(ones(), ones()), "output", "must have 8"),
    (lambda c: c.all_gather(ones(), ones(), counts=[4]), "counts", "2 ranks"),
    (lambda c: c.all_gather(ones(), ones(), counts=[4, -1]), "counts", "from 0"),
    (lambda c: c.all_gather(ones(), ones(), counts=[2**63] * 2), "counts", "overflows"),
    (lambda c: c.all_to_all(ones(), ones(), input_counts=[2, 2]), "output_counts", "0 blocks"),
    (lambda c: c.all_gather(ones(), counts=[4, -1]), "counts", "from 0"),
    (lambda c: c.reduce_scatter(ones(), counts=[4]), "counts", "2 ranks"),
    (lambda c: c.reduce_scatter(ones(5)), "input", "cannot share evenly"),
    (lambda c: c.all_to_all(ones(5)), "input", "cannot share evenly"),
    (lambda c: c.scatter(None, root=1), "output", "is needed"),
    (lambda c: c.broadcast(None, root=1), "input", "NoneType"),
    (lambda c: c.all_gather(Elsewhere(BITS, 32)), "output", "no Elsewhere can be created"),
    (lambda c: c.send(memoryview(bytes(8))[::2], 1), "input", "not contiguous"),
    (lambda c: c.send(memoryview(ones(dtype="i4,O")), 1), "input", "Python objects"),
    (lambda c: c.send((ctypes.c_char_p * 2)(), 1), "input", "pointers"),
    (lambda c: c.all_gather(ones(2, "i4,f8"), ones(3, "i4,f8")), "output", "has 3 .*must have 4"),
    (lambda c: c.broadcast(ones(2, "i4,f4"), ones(2, "f4,i4"), root=0), "output", "float32 at 0"),
    (lambda c: c.broadcast(ones(), ones(dtype=">f4"), root=0), "output", "byte-swapped"),
    (lambda c: c.broadcast(fortran(2, 3), ones((2, 3)), root=0), "output", "row-major.*Fortran"),
    (lambda c: c.broadcast(fortran(2, 3), fortran(3, 2), root=0), "output", r"\[3, 2.*\[2, 3"),
    (lambda c: c.all_gather(fortran(2, 3), ones((4, 3))), "output", "row-major.*Fortran"),
    (lambda c: c.all_gather(fortran(2, 3), fortran(2, 6)), "output", "along the first axis"),
    (lambda c: c.nonblocking.all_to_all(fortran(2, 3)), "output", "only a blocking all_to_all"),
    (lambda c: c.broadcast(ones(), root=2), "root", "0 to 1"),
    (lambda c: c.broadcast(ones(), root=-1), "root", "-1"),
    (lambda c: c.broadcast(ones(), root=None), "root", "None"),
    (lambda c: c.send(ones(), "1"), "peer", "integer"),
    (lambda c: c.send(ones(), 0, tag=2**32), "tag", "integer"),
    (lambda c: c.on(12345), "stream", "not a stream"),
    (lambda c: c.split(-1), "color", "-1"),
    (lambda c: c.shrink([9]), "excluded", "0 to 1"),
    (lambda c: Communicator.world(timeout=0), "timeout", "above 0"),
    (lambda c: Communicator.world(timeout=float("nan")), "timeout", "nan"),
    (lambda c: Communicator.world(device="cuda:0"), "device", "nvidia"),
    (lambda c: Communicator.join(b"short", 0, 1), "id", "128"),
    (lambda c: Communicator.join("text", 0, 1), "id", "bytes"),
]


@pytest.mark.parametrize(("call", "argument", "cause"), BAD_CALLS)
def test_a_bad_argument_is_named_and_nothing_is_sent(call, argument, cause):
    def body(comm):
        # If the call had used up a sequence number, the next one would not match.
        if comm.rank == 0:
            with pytest.raises(ValueError, match=f"(?s)^`{argument}` .*{cause}") as rejection:
                call(comm)
            assert rejection.value.argument == argument
        value = ones(1)
        comm.all_reduce(value)
        return value[0]

    assert on_threads(2, body) == [2, 2]


@pytest.mark.parametrize(
    "call",
    [
        lambda c: c.all_reduce(),
        lambda c: c.all_reduce(ones(), ones(), "sum"),
        lambda c: c.all_reduce(ones(), input=ones()),
        lambda c: c.all_reduce(ones(), root=0),
        lambda c: c.broadcast(ones()),
        lambda c: c.barrier(1),
        lambda c: Communicator.barrier(c.nonblocking),
    ],
)
def test_arguments_that_do_not_fit_the_signature_are_a_type_error(call):
    with Communicator.world() as comm, pytest.raises(TypeError):
        call(comm)


def test_a_group_with_a_bad_call_makes_none():
    with Communicator.world() as comm:
        output, group = np.zeros(4, "float32"), comm.group()
        group.all_reduce(ones(), output)
        group.all_reduce(ones(), ones(5))
        with pytest.raises(infiniccl.InvalidArgument, match="`output`"):
            group.run()
        assert not output.any()


def test_calls_that_disagree_are_both_shown():
    def body(comm):
        with pytest.raises(infiniccl.Mismatch, match="4 x f32") as failure:
            comm.all_reduce(ones(4 + comm.rank))
        assert "5 x f32" in str(failure.value)
        with pytest.raises(infiniccl.Mismatch):
            comm.check()

    on_threads(2, body)


def test_a_late_rank_is_the_culprit_even_after_pickling():
    id, is_over = infiniccl.unique_id(), threading.Event()

    def be_late():
        with Communicator.join(id, 1, 2):
            is_over.wait(LIMIT)

    late = threading.Thread(target=be_late)
    late.start()
    try:
        with pytest.raises(infiniccl.Timeout, match="for rank 1") as failure:
            Communicator.join(id, 0, 2, timeout=2).barrier()
    finally:
        is_over.set()
        late.join()
    copy = pickle.loads(pickle.dumps(failure.value))
    assert (type(copy), copy.culprit, str(copy)) == (infiniccl.Timeout, 1, str(failure.value))


def test_a_closed_communicator_rejects_calls_and_closes_again():
    comm = Communicator.world()
    comm.close()
    comm.close()
    with pytest.raises(infiniccl.InvalidUsage, match="closed"):
        comm.barrier()


def test_a_malformed_variable_is_named(monkeypatch):
    monkeypatch.setenv("INFINICCL_TIMEOUT", "soon")
    with pytest.raises(infiniccl.InvalidSetting, match="INFINICCL_TIMEOUT"):
        Communicator.world()
