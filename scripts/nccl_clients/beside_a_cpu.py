"""Trains one model on a GPU rank that calls NCCL, and a CPU rank that calls libinfiniccl.

Both load their library as vLLM does. The argument is the path of libinfiniccl.
"""

import ctypes
import os
import sys

import torch
from client import RANK, SIZE, shared_id
from small_model import compare_with_one_process, train, transformer

AVERAGE = 4
if RANK == 0:
    device, library, prefix, float32 = "cuda", ctypes.CDLL("libnccl.so.2"), "nccl", 7
else:
    os.environ["INFINICCL_DEVICE"] = "cpu"
    device, library, prefix, float32 = "cpu", ctypes.CDLL(sys.argv[1]), "infiniccl", 10


class UniqueId(ctypes.Structure):
    _fields_ = [("internal", ctypes.c_byte * 128)]


def call(name: str, *arguments: object) -> None:
    if code := library[prefix + name](*arguments):
        raise SystemExit(f"{prefix}{name} has returned {code}")


def new_id() -> bytes:
    made = UniqueId()
    call("GetUniqueId", ctypes.byref(made))
    return bytes(made)


def average(values: torch.Tensor) -> None:
    """On a GPU, this is ordered on the default stream, which torch uses."""
    address, count = ctypes.c_void_p(values.data_ptr()), ctypes.c_size_t(values.numel())
    call("AllReduce", address, address, count, float32, AVERAGE, comm, None)


def average_gradients() -> None:
    call("GroupStart")
    for parameter in model.parameters():
        assert parameter.grad is not None
        average(parameter.grad)
    call("GroupEnd")


model, comm = transformer(device), ctypes.c_void_p()
call("CommInitRank", ctypes.byref(comm), SIZE, UniqueId.from_buffer_copy(shared_id(new_id)), RANK)
losses = torch.stack(list(train(model, device, after_backward=average_gradients)))
average(losses)
call("CommDestroy", comm)
compare_with_one_process(losses, device)
