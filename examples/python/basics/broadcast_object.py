"""Every rank gets a dict that only rank 0 has."""

import infiniccl

world = infiniccl.Communicator.world()
settings = {"key1": [7, 2.72, 2 + 3j], "key2": ("abc", "xyz")} if world.rank == 0 else None
print(world.broadcast_object(settings, root=0))
