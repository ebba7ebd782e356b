"""Trains on torch's own NCCL backend. The argument is `ddp`, `fsdp2` or `killed`."""

import os
import signal
import sys

import torch
import torch.distributed as dist
from client import RANK, SIZE
from small_model import compare_with_one_process, train, transformer
from torch.distributed.fsdp import fully_shard

mode = sys.argv[1]
torch.cuda.set_device(0)
# With a device, torch connects at once. Without one, it does so in the first call.
dist.init_process_group("nccl", device_id=torch.device("cuda:0") if mode == "fsdp2" else None)
layers = transformer("cuda")
model: torch.nn.Module = layers
if mode == "fsdp2":
    for module in layers[1], layers[2], layers:
        fully_shard(module)
else:
    model = torch.nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=1)

steps = []
for loss in train(model, "cuda"):
    steps.append(loss.item())
    if mode == "killed" and RANK == SIZE - 1 and len(steps) == 3:
        os.kill(os.getpid(), signal.SIGKILL)
losses = torch.tensor(steps, device="cuda")
dist.all_reduce(losses, dist.ReduceOp.AVG)
torch.cuda.synchronize()
dist.destroy_process_group()
compare_with_one_process(losses, "cuda")
