"""Multiplies a matrix by a vector. Each rank has two rows of both, and gets two of the product."""

import infiniccl
import numpy as np

world = infiniccl.Communicator.world()
vector = np.array([1.0, 2.0]) + 2 * world.rank
matrix = np.add.outer(vector, np.arange(2 * world.size))
print((matrix @ world.all_gather(vector)).tolist())
