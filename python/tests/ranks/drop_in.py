"""The package joins a unique id that torch has got from its NCCL.

NVIDIA's library reports the same version, and is mapped too, but its ids are not ours.
"""

import infiniccl
import torch.cuda.nccl
import torch.distributed as dist

assert dist.ProcessGroupNCCL.get_runtime_nccl_version() == (2, 32, 3)
with infiniccl.Communicator.join(torch.cuda.nccl.unique_id(), 0, 1, timeout=120) as comm:
    comm.barrier()
print("joined")
