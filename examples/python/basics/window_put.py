"""Rank 0 puts numbers into its own part of a window, and the other ranks get them from there."""

import infiniccl
import numpy as np

world = infiniccl.Communicator.world()
numbers = np.full(10, 42 if world.rank == 0 else 0, "float32")
with world.window(numbers.nbytes if world.rank == 0 else 0) as window:
    if world.rank == 0:
        window.put(numbers, 0)
    world.barrier()
    if world.rank != 0:
        window.get(numbers, 0)
print(numbers.tolist())
