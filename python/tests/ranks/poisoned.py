"""Rank 1 dies. Rank 0 makes a call in the way that the second argument names, and reads it."""

import os
import signal
import sys
import time

import infiniccl
import torch
import torch.distributed as dist
from place import RANK, say, zeros

way, dtype = sys.argv[2], getattr(torch, sys.argv[3])
dist.init_process_group("infiniccl")
tensor, graph = zeros(1000, dtype=dtype) + 1, torch.cuda.CUDAGraph()
dist.all_reduce(tensor)
if way == "graph":
    with torch.cuda.graph(graph):
        dist.all_reduce(tensor)
dist.barrier()
if RANK == 1:
    time.sleep(1)
    os.kill(os.getpid(), signal.SIGKILL)
try:
    if way == "graph":
        graph.replay()
    else:
        work = dist.all_reduce(tensor, async_op=way != "sync")
        if way != "sync":
            work.wait()
        if way == "barrier":
            dist.barrier()
    say(f"read {set(map(str, tensor.tolist()))}")
except infiniccl.PeerLost as error:
    say(f"raised for rank {error.culprit}")
