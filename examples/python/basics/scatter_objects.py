"""Each rank gets one item of rank 0's list."""

import infiniccl

world = infiniccl.Communicator.world()
squares = [n * n for n in range(1, world.size + 1)] if world.rank == 0 else None
print(world.scatter_object(squares, root=0))
