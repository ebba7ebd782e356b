"""Puts tensors and DDP's buckets in host memory that local peers read without a copy."""

# DDP compares a hook's annotations with classes, so they must not be postponed here.
# ruff: noqa: FA100

from collections.abc import Sequence
from typing import Any, Optional, Union

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import GradBucket
from torch.futures import Future

from .. import _host_buffer
from .._errors import Unsupported


def host_buffer(*size: Union[int, Sequence[int]], dtype: Optional[torch.dtype] = None) -> Tensor:
    """Like `torch.zeros` on the CPU, but in shared memory, which local peers read without a copy.

    The tensor cannot grow. A forked child shares it with its parent, as after `share_memory_`.
    """
    sizes: Any = size
    like = torch.empty(*sizes, dtype=dtype, device="meta")
    # torch refuses a buffer of no bytes.
    memory = _host_buffer.host_buffer(max(like.nbytes, 1))
    storage = torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()
    return torch.empty(0, dtype=like.dtype, device="cpu").set_(
        storage, 0, like.shape, like.stride()
    )


def host_buffer_hook(group: Optional[dist.ProcessGroup], bucket: GradBucket) -> Future[Tensor]:
    """A communication hook that averages DDP's gradients, and keeps its buckets in host buffers.

    Pass it to `register_comm_hook` with DDP's process group, or None for the default group. Each
    dense bucket on the CPU is moved on its first use, and so again after DDP has rebuilt it.
    """
    gradients, op = bucket.buffer(), dist.ReduceOp.AVG
    if gradients.is_sparse:
        gradients, op = gradients.div_(dist.get_world_size(group)), dist.ReduceOp.SUM
    elif gradients.is_cpu:
        _move(gradients.untyped_storage())
    work: Any = dist.all_reduce(gradients, op, group, async_op=True)
    future: Future[Tensor] = work.get_future().then(lambda ended: ended.value()[0])
    return future


def _move(storage: Any) -> None:
    """Gives `storage` a host buffer with the same contents, which DDP's views of it then use too."""
    # Ours are not resizable, and nor is a storage whose address NumPy has taken.
    if not storage.resizable() or not storage.nbytes():
        return
    if not hasattr(storage, "_swap_data_ptr_"):
        raise Unsupported(f"torch {torch.__version__} cannot move DDP's buckets, but 2.13 can")
    shared = host_buffer(storage.nbytes(), dtype=torch.uint8).untyped_storage()
    shared.copy_(storage)
    storage._swap_data_ptr_(shared)
