"""Rank 0 writes to its part of a window directly, and each rank gets two elements of it."""

import infiniccl
import numpy as np

world = infiniccl.Communicator.world()
numbers = np.zeros(3, "float32")
with world.window((world.size + 1) * numbers.itemsize if world.rank == 0 else 0) as window:
    if world.rank == 0:
        window.array("float32")[:] = range(world.size + 1)
    world.barrier()
    window.get(numbers[:2], 0, offset=world.rank * numbers.itemsize)
print(numbers.tolist())
