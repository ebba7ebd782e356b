"""Rank 0's array overwrites those of the other ranks."""

import infiniccl
import numpy as np

world = infiniccl.Communicator.world()
numbers = np.arange(100, dtype="int32") if world.rank == 0 else np.empty(100, "int32")
print(world.broadcast(numbers, root=0).tolist())
