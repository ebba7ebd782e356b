"""The environment of every test: the loopback interface, and no device unless a test asks."""

import os

os.environ.update(
    INFINICCL_SOCKET_IFNAME="=lo",
    GLOO_SOCKET_IFNAME="lo",
    INFINICCL_DEVICE="cpu",
    OMP_NUM_THREADS="1",
)
for name in "MASTER_ADDR", "MASTER_PORT":
    os.environ.pop(name, None)
