"""Rank 0 gets a list with an object of each rank, and the others get None."""

import infiniccl

world = infiniccl.Communicator.world()
print(world.gather_object((world.rank + 1) ** 2, root=0))
