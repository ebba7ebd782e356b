"""Tensors and DDP's buckets in host buffers. They are on the CPU, whatever the rank's device."""

import copy
import os
import pickle
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from heaps import is_in_host_buffer, mapped
from infiniccl.torch import host_buffer, host_buffer_hook
from place import RANK, SIZE, Skip, every, same, values
from torch.nn.parallel import DistributedDataParallel


def check_a_tensor_is_read_in_place_and_its_copies_are_ordinary():
    tensor = host_buffer(512, 1024, dtype=torch.bfloat16)
    same(tensor, torch.zeros(512, 1024, dtype=torch.bfloat16))
    dist.all_reduce(tensor.add_(values(RANK, 1024).cpu()))
    same(tensor[-1].float(), every(1024).sum(0).cpu())
    assert is_in_host_buffer(tensor.data_ptr()) and mapped("r-")
    for other in copy.deepcopy(tensor), pickle.loads(pickle.dumps(tensor)):
        same(other, tensor)
        assert not is_in_host_buffer(other.data_ptr())
    with pytest.raises(RuntimeError, match="not resizable"):
        host_buffer(4).resize_(4096)
    assert (host_buffer(0, 3).shape, host_buffer(()).shape) == ((0, 3), ())
    row, address = tensor[1], tensor.data_ptr()
    del tensor
    assert is_in_host_buffer(address)
    del row
    assert not is_in_host_buffer(address)


def check_the_workers_of_a_data_loader_read_a_tensor():
    data = host_buffer(4, 6).copy_(values(RANK).cpu())
    loader = torch.utils.data.DataLoader(
        data, 2, num_workers=1, timeout=200, multiprocessing_context="fork"
    )
    same(torch.cat(list(loader)), data)
    dist.all_reduce(data)
    same(data[0], every().sum(0).cpu())


def train(hook=None, **options):
    """Returns the last of three steps' gradients. DDP rebuilds its buckets after the first."""
    torch.manual_seed(0)
    layers = torch.nn.Sequential(*(torch.nn.Linear(32, 32) for _ in range(3)))
    model = DistributedDataParallel(layers, bucket_cap_mb=0.004, **options)
    if hook is not None:
        model.register_comm_hook(None, hook)
    for step in range(3):
        model.zero_grad()
        model(values(RANK + step, 32).cpu()).sum().backward()
    return [it.grad for it in layers.parameters()]


def need_hook():
    if not hasattr(torch.UntypedStorage, "_swap_data_ptr_"):
        raise Skip("needs torch 2.13")


def check_the_hook_keeps_rebuilt_buckets_in_host_buffers():
    need_hook()
    expected = train()
    for are_views in False, True:
        steps = []

        def hook(group, bucket, steps=steps):
            before = bucket.buffer().data_ptr()
            future = host_buffer_hook(group, bucket)
            assert is_in_host_buffer(bucket.buffer().data_ptr())
            if bucket.index() == 0:
                steps.append([])
            steps[-1].append(bucket.buffer().data_ptr() != before)
            return future

        gradients = train(hook, gradient_as_bucket_view=are_views)
        torch.testing.assert_close(gradients, expected)
        assert {is_in_host_buffer(it.data_ptr()) for it in gradients} == {are_views}
        # Each bucket is moved once, and the rebuilt ones are more.
        first, second, third = steps
        assert all(first + second) and len(first) < len(second) and not any(third), steps


def check_the_hook_averages_sparse_gradients():
    embedding = torch.nn.Embedding(SIZE, 2, sparse=True)
    model = DistributedDataParallel(embedding)
    model.register_comm_hook(None, host_buffer_hook)
    (SIZE * model(torch.tensor([RANK]))).sum().backward()
    same(embedding.weight.grad.to_dense(), torch.ones(SIZE, 2))


def check_ddp_allocates_its_buckets_from_the_backend_only_if_asked():
    if torch.__version__ < "2.16":
        raise Skip("needs torch 2.16")
    ordinary = train(gradient_as_bucket_view=True)
    with mock.patch.dict(os.environ, DDP_DISABLE_COMM_MEM="0"):
        shared = train(gradient_as_bucket_view=True)
    same(shared, ordinary)
    assert [is_in_host_buffer(it.data_ptr()) for it in ordinary + shared] == [0] * 6 + [1] * 6
