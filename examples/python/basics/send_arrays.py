"""Rank 0 sends two arrays to rank 1. A receive's array must have the message's type and length."""

import infiniccl
import numpy as np

world = infiniccl.Communicator.world()
for tag, count, dtype in (77, 1000, "int32"), (13, 100, "float64"):
    if world.rank == 0:
        world.send(np.arange(count, dtype=dtype), 1, tag=tag)
    elif world.rank == 1:
        received = np.empty(count, dtype)
        world.recv(received, 0, tag=tag)
        print(received.dtype, received.tolist())
