"""Sums an array in the memory of each rank's GPU."""

import cupy
import infiniccl

world = infiniccl.Communicator.world()
cupy.cuda.Device(int(world.device.split(":")[1])).use()
print(world.all_reduce(cupy.arange(10, dtype="int32")).tolist())
