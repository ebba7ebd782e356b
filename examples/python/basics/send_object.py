"""Rank 0 sends a dict to rank 1."""

import infiniccl

world = infiniccl.Communicator.world()
if world.rank == 0:
    world.send_object({"a": 7, "b": 3.14}, 1, tag=11)
elif world.rank == 1:
    print(world.recv_object(0, tag=11))
