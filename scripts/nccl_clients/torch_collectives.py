"""The calls of torch's own NCCL backend that training does not make."""

from typing import Any

import torch
import torch.distributed as dist
from client import LEFT, RANK, RIGHT, SIZE, Comparisons

torch.cuda.set_device(0)
dist.init_process_group("nccl", device_id=torch.device("cuda:0"))
results = Comparisons()
every = torch.arange(SIZE * SIZE * 1000.0, device="cuda").reshape(SIZE, -1)
own = every[RANK]


def compare(name: str, found: torch.Tensor, wanted: torch.Tensor) -> None:
    results.add(name, torch.equal(found, wanted))


out = own.clone()
dist.reduce(out, dst=1, op=dist.ReduceOp.MAX)
compare("reduce", out, every[-1] if RANK == 1 else own)

dist.all_to_all_single(out, own)
compare("all_to_all_single", out, every.reshape(SIZE, SIZE, -1)[:, RANK].flatten())

gathered = torch.zeros_like(every)
dist.gather(own, list(gathered) if RANK == 0 else None)
compare("gather", gathered, every * (RANK == 0))

dist.scatter(out, list(every + 1) if RANK == 0 else None)
compare("scatter", out, own + 1)

ring = [dist.P2POp(dist.isend, own, RIGHT), dist.P2POp(dist.irecv, out, LEFT)]
for work in dist.batch_isend_irecv(ring):
    work.wait()
compare("batch_isend_irecv", out, every[LEFT])

out = own.clone()
if RANK == 0:
    dist.send(out, 1)
elif RANK == 1:
    dist.recv(out, 0)
compare("send and recv", out, every[0] if RANK == 1 else own)

ranks = [None] * SIZE
dist.all_gather_object(ranks, RANK)
results.add("all_gather_object", ranks == list(range(SIZE)))

pair, out = dist.new_group([0, SIZE - 1]), own.clone()
if RANK in (0, SIZE - 1):
    dist.all_reduce(out, group=pair)
    compare("new_group", out, every[0] + every[-1])

scales = torch.arange(1.0, SIZE + 1, device="cuda")
own_scale: dict[str, Any] = {"host": RANK + 1.0, "device": scales[RANK : RANK + 1]}
for where, scale in own_scale.items():
    out = own.clone()
    dist.all_reduce(out, dist._make_nccl_premul_sum(scale))  # type: ignore[attr-defined]
    compare(f"PREMUL_SUM, scale on the {where}", out, (every * scales[:, None]).sum(0))

# torch refuses this on older GPUs.
if torch.cuda.get_device_capability() >= (9, 0):
    for dtype in torch.float8_e4m3fn, torch.float8_e5m2:
        small = (every % 7).to(dtype)
        out = small[RANK].clone()
        dist.all_reduce(out)
        compare(f"{dtype}", out.float(), small.float().sum(0).to(dtype).float())

dist.barrier()
dist.destroy_process_group()
results.conclude()
