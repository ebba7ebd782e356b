"""Trains on each backend that is named, and prints the losses and a hash of the weights."""

import hashlib
import json
import os
import sys

import torch
import torch.distributed as dist
from model import train, transformer
from place import DEVICE, DEVICES, RANK, SIZE, say
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor


def ddp(model, _device):
    return torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.02)


def fsdp2(model, device):
    mesh = init_device_mesh(device.type, (SIZE,))
    for module in *model[1:-1], model:
        fully_shard(module, mesh=mesh)
    return model


def trial(wrap, device):
    model = wrap(transformer().to(device), device)
    losses, weights = list(train(model, device, 12)), hashlib.sha256()
    for parameter in model.parameters():
        whole = parameter.full_tensor() if isinstance(parameter, DTensor) else parameter
        weights.update(whole.detach().cpu().numpy().tobytes())
    return {"losses": losses, "weights": weights.hexdigest()}


if "cuda" in DEVICES:
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True)
# A mesh has one type of device, and the oldest torch has no FSDP2 on CPUs with any backend.
has_fsdp2 = len(set(DEVICES)) == 1 and (DEVICE.type != "cpu" or torch.__version__ >= "2.7")
wrappers, results = [ddp, fsdp2] if has_fsdp2 else [ddp], {}
for backend in sys.argv[2:]:
    dist.init_process_group(backend)
    device = torch.device("cpu") if backend == "gloo" else DEVICE
    results[backend] = {wrap.__name__: trial(wrap, device) for wrap in wrappers}
    dist.barrier()
    dist.destroy_process_group()
if RANK == 0:
    say(json.dumps(results))
