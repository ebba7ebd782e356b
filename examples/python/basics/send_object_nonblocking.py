"""Rank 0 sends a dict to rank 1, and both could do other work until they wait."""

import infiniccl

world = infiniccl.Communicator.world()
if world.rank == 0:
    request = world.nonblocking.send_object({"a": 7, "b": 3.14}, 1, tag=11)
    request.wait()
elif world.rank == 1:
    request = world.nonblocking.recv_object(0, tag=11)
    print(request.wait())
