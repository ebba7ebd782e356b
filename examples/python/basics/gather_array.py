"""Rank 0 gets a matrix with one row of each rank, and the others get None."""

import infiniccl
import numpy as np

world = infiniccl.Communicator.world()
rows = world.gather(np.full((1, 100), world.rank, "int32"), root=0)
print(rows if rows is None else rows.tolist())
