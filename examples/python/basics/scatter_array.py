"""Each rank gets one row of rank 0's matrix."""

import infiniccl
import numpy as np

world = infiniccl.Communicator.world()
rows = np.array([[rank] * 100 for rank in range(world.size)], "int32") if world.rank == 0 else None
print(world.scatter(rows, np.empty(100, "int32"), root=0).tolist())
