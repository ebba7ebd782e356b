"""The collectives of `cupy.cuda.nccl`."""

from typing import Any

import cupy
import numpy as np
from client import LEFT, RANK, RIGHT, SIZE, Comparisons, shared_id
from cupy.cuda import nccl

BLOCK = 50_000
COUNT, FLOAT = SIZE * BLOCK, nccl.NCCL_FLOAT32

every = (np.arange(SIZE * COUNT, dtype=np.float32) % 31).reshape(SIZE, COUNT)
own, out = cupy.asarray(every[RANK]), cupy.zeros(SIZE * COUNT, np.float32)
source, target, stream = own.data.ptr, out.data.ptr, cupy.cuda.get_current_stream().ptr
comm = nccl.NcclCommunicator(SIZE, shared_id(nccl.get_unique_id), RANK)
results = Comparisons()


def compare(name: str, wanted: Any) -> None:
    results.add(name, np.array_equal(out.get()[: wanted.size], wanted.flatten()))


comm.allReduce(source, target, COUNT, FLOAT, nccl.NCCL_SUM, stream)
compare("allReduce", every.sum(0))
comm.broadcast(source, target, COUNT, FLOAT, 1, stream)
compare("broadcast", every[1])
comm.reduce(source, target, COUNT, FLOAT, nccl.NCCL_MAX, 0, stream)
compare("reduce", every.max(0) if RANK == 0 else every[1])
comm.allGather(source, target, COUNT, FLOAT, stream)
compare("allGather", every)
comm.reduceScatter(source, target, BLOCK, FLOAT, nccl.NCCL_PROD, stream)
compare("reduceScatter", every.prod(0).reshape(SIZE, BLOCK)[RANK])
nccl.groupStart()
comm.send(source, COUNT, FLOAT, RIGHT, stream)
comm.recv(target, COUNT, FLOAT, LEFT, stream)
nccl.groupEnd()
compare("send and recv", every[LEFT])

part = comm.commSplit(RANK % 2, RANK)
part.allReduce(source, target, COUNT, FLOAT, nccl.NCCL_MIN, stream)
compare("commSplit", every[RANK % 2 :: 2].min(0))
comm.check_async_error()
part.destroy()
comm.destroy()
results.conclude()
