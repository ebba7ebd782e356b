"""Rank 1 dies. Rank 0 makes a call in the way that the second argument names, and reads it."""

import os
import signal
import sys
import time
from datetime import timedelta

import infiniccl
import torch
import torch.distributed as dist
from place import RANK, say, zeros

way, dtype = sys.argv[2], getattr(torch, sys.argv[3])
dist.init_process_group("infiniccl")
tensor, graph = zeros(1000, dtype=dtype) + 1, torch.cuda.CUDAGraph()
dist.all_reduce(tensor)
if way in ("graph", "destroy"):
    with torch.cuda.graph(graph):
        dist.all_reduce(tensor)
dist.barrier()
# A barrier does not wait for a receive whose message follows it.
late = zeros(1)
early = dist.irecv(late, 1) if RANK == 0 else None
dist.barrier()
early.wait() if RANK == 0 else dist.send(late, 0)
dist.barrier()
if RANK == 1:
    time.sleep(1)
    os.kill(os.getpid(), signal.SIGKILL)
try:
    if way in ("graph", "destroy"):
        graph.replay()
        if way == "destroy":
            dist.destroy_process_group()
    else:
        work = dist.all_reduce(tensor, async_op=way != "sync")
        if way == "timeout":
            work.wait(timedelta(seconds=60))
        elif way != "sync":
            work.wait()
        if way == "barrier":
            dist.barrier()
    say(f"read {set(map(str, tensor.tolist()))}")
except infiniccl.PeerLost as error:
    say(f"raised for rank {error.culprit}")
