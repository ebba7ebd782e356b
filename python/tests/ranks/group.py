"""What torch asks of a group beyond its collectives."""

import gc
import shutil
import tempfile
import time
from datetime import timedelta

import infiniccl
import pytest
import torch
import torch.distributed as dist
from place import RANK, SIZE, Skip, every, same, values, zeros
from torch.distributed import checkpoint
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

LONG_TIMEOUT = timedelta(seconds=100)


def check_join_with_uneven_inputs():
    for divides_by_all in True, False:
        model = DistributedDataParallel(torch.nn.Linear(2, 1))
        with model.join(divide_by_initial_world_size=divides_by_all):
            for _ in range(1 + RANK):
                model.zero_grad()
                model(torch.ones(1, 2)).sum().backward()
        if RANK == SIZE - 1:
            same(model.module.bias.grad, torch.ones(1) / (SIZE if divides_by_all else 1))


def check_a_work_that_only_torch_holds_can_be_waited_for():
    tensor = values(RANK)
    torch._C._distributed_c10d._register_work(tensor, dist.all_reduce(tensor, async_op=True))
    gc.collect()
    same(torch.ops._c10d_functional.wait_tensor(tensor), every().sum(0))


def check_a_state_dict_loads_from_rank_0():
    torch.manual_seed(RANK)
    model, mesh = torch.nn.Linear(2, SIZE, bias=False), init_device_mesh("cpu", (SIZE,))
    model.weight = torch.nn.Parameter(distribute_tensor(model.weight, mesh, [Shard(0)]))
    full = {"weight": every(2)} if RANK == 0 else {}
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(model, full, options=options)
    same(model.weight.full_tensor(), every(2))


def check_checkpoints_are_saved_and_loaded():
    folder, mesh = [tempfile.mkdtemp() if RANK == 0 else None], init_device_mesh("cpu", (SIZE,))
    dist.broadcast_object_list(folder)
    state = {"weight": distribute_tensor(every(), mesh, [Shard(0)])}
    checkpoint.save(state, checkpoint_id=f"{folder[0]}/now")
    checkpoint.async_save(state, checkpoint_id=f"{folder[0]}/later").result()
    for name in "now", "later":
        loaded = {"weight": distribute_tensor(zeros(SIZE, 6), mesh, [Shard(1)])}
        checkpoint.load(loaded, checkpoint_id=f"{folder[0]}/{name}")
        same(loaded["weight"].full_tensor(), every())
    if RANK == 0:
        shutil.rmtree(folder[0])


def check_a_communicator_beside_the_group_returns_tensors():
    with infiniccl.Communicator.world() as world:
        same(world.all_gather(values(RANK).bfloat16()[None]), every().bfloat16())
        tensor = values(RANK)
        assert world.all_reduce(tensor) is tensor
        same(world.reduce_scatter(tensor, op="max"), every().sum(0).chunk(SIZE)[RANK])
        same(world.broadcast((every() + RANK).T, root=1), every().T + 1)


def check_a_groups_name_and_store():
    group = dist.new_group(group_desc="mine")
    assert (group.group_name, group.group_desc) == (
        dist.distributed_c10d._world.pg_names[group],
        "mine",
    )
    assert torch.device("cpu") in group._device_types
    if hasattr(dist.ProcessGroup, "get_group_store"):
        group.get_group_store().set(f"key{RANK}", str(RANK))
        assert dist.distributed_c10d._get_process_group_store(group).get("key0") == b"0"


def check_the_short_forms_of_a_groups_methods():
    group, tensor, blocks = dist.group.WORLD, values(RANK), [zeros(6) for _ in range(SIZE)]
    group.allgather(blocks, tensor).wait()
    same(torch.stack(blocks), every())
    work = group.allreduce(tensor, op=dist.ReduceOp.MAX)
    assert work.wait() and work.is_completed()
    same(tensor, every().amax(0))
    group.reduce(tensor := values(RANK), 1, dist.ReduceOp.MIN).wait()
    same(tensor, every().amin(0) if RANK == 1 else values(RANK))
    group.broadcast(tensor, root=1).wait()
    same(tensor, every().amin(0))


def check_a_monitored_barrier_waits_for_all():
    tensor = torch.ones(1)
    work = dist.all_reduce(tensor, async_op=True) if RANK != 1 else None
    if RANK == 1:
        time.sleep(0.2)
        dist.all_reduce(tensor)
    dist.monitored_barrier()
    dist.monitored_barrier(timeout=LONG_TIMEOUT, wait_all_ranks=True)
    assert work is None or work.wait()


def check_a_monitored_barrier_names_the_late_ranks():
    for names_all, late in (False, "Rank 1"), (True, "Ranks 1, 2"):
        group = dist.new_group()
        dist.barrier()
        if RANK == 0:
            with pytest.raises(infiniccl.Timeout, match=f"{late} failed to pass monitoredBarrier"):
                dist.monitored_barrier(group, timedelta(seconds=0.1), names_all)
        dist.barrier()
        with pytest.raises(infiniccl.Aborted, match="reached monitoredBarrier" if RANK else None):
            dist.monitored_barrier(group, LONG_TIMEOUT)


def check_a_mixed_string_gives_each_device_its_backend():
    if not dist.is_gloo_available():
        raise Skip("needs Gloo")
    for backends, for_cpu in [
        ("cpu:gloo,cuda:infiniccl", "gloo"),
        ("cuda:infiniccl,cpu:gloo", "gloo"),
        ("cpu:infiniccl,cuda:gloo", "infiniccl"),
    ]:
        group, whole = dist.new_group(backend=backends), zeros(SIZE * 6)
        assert {device.type for device in group._device_types} == {"cpu", "cuda"}
        with torch.profiler.profile() as profile:
            dist.all_reduce(tensor := values(RANK), group=group)
        same(tensor, every().sum(0))
        names = {it.name for it in profile.events() if it.name.endswith(":all_reduce")}
        assert names == {f"{for_cpu}:all_reduce"}
        name = group.group_name
        torch.ops._c10d_functional.all_gather_into_tensor_out(values(RANK), SIZE, name, out=whole)
        same(torch.ops._c10d_functional.wait_tensor(whole), every().flatten())
        dist.monitored_barrier(group)
        if "2.15" <= torch.__version__ < "2.16":
            part = dist.split_group(group, [[0], list(range(1, SIZE))])
            dist.all_reduce(tensor := values(RANK), group=part)
            same(tensor, every()[1:].sum(0) if RANK else values(0))
        dist.barrier(group)
        dist.destroy_process_group(group)
