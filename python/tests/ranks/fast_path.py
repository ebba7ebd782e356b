"""Plain tensors take the fast path, which makes the same calls as the general one."""

import contextlib
import sys
from pathlib import Path

import infiniccl
import pytest
import torch
import torch.distributed as dist
from calls import strided
from place import DEVICE, DEVICES, LEFT, RANK, RIGHT, SIZE, Skip, every, same, values, zeros

ROOT = 1


@contextlib.contextmanager
def modules_run():
    """Gives a set, which afterwards has the names of the package's modules that have run."""
    names, package = set(), str(Path(infiniccl.__file__).parent)

    def record(frame, event, _argument):
        if event == "call" and frame.f_code.co_filename.startswith(package):
            names.add(Path(frame.f_code.co_filename).stem)

    sys.setprofile(record)
    try:
        yield names
    finally:
        sys.setprofile(None)


def call_on_single_tensors(lay_out, async_op):
    def call(function, *arguments):
        work = function(*arguments, async_op=async_op)
        assert work.wait() if async_op else work is None

    mine = values(RANK, 2 * SIZE)
    total, largest, copy, swapped, received = (lay_out(mine) for _ in range(5))
    whole, part = lay_out(zeros(SIZE, 2 * SIZE)), lay_out(zeros(2))
    call(dist.all_reduce, torch.nn.Parameter(total))
    call(dist.reduce, largest, ROOT, dist.ReduceOp.MAX)
    call(dist.broadcast, copy, ROOT)
    call(dist.all_gather_into_tensor, whole, lay_out(mine))
    call(dist.reduce_scatter_tensor, part, lay_out(mine))
    call(dist.all_to_all_single, swapped, lay_out(mine))
    send = dist.isend(lay_out(mine), RIGHT, tag=5)
    dist.recv(received, LEFT, tag=5)
    send.wait()
    expected = every(2 * SIZE)
    same(
        (total, copy, whole, received), (expected.sum(0), expected[ROOT], expected, expected[LEFT])
    )
    same(largest, expected.amax(0) if RANK == ROOT else mine)
    same(part, expected.sum(0).chunk(SIZE)[RANK])
    same(swapped, expected.chunk(SIZE, 1)[RANK].flatten())


def call_on_lists(lay_out):
    mine, inputs = values(RANK).cpu(), every().cpu()
    everywhere, gathered = ([lay_out(torch.zeros(6)) for _ in range(SIZE)] for _ in range(2))
    scattered, part = lay_out(torch.zeros(6)), lay_out(torch.zeros(6))
    dist.all_gather(everywhere, lay_out(mine))
    dist.gather(lay_out(mine), gathered if RANK == ROOT else None, ROOT)
    dist.scatter(scattered, gathered if RANK == ROOT else None, ROOT)
    dist.reduce_scatter(part, everywhere)
    same(torch.stack(gathered), inputs * (RANK == ROOT))
    same((torch.stack(everywhere), scattered, part), (inputs, mine, SIZE * mine))


def call_everything(lay_out):
    for async_op in False, True:
        call_on_single_tensors(lay_out, async_op)
    call_on_lists(lay_out)
    if DEVICES == ["cpu"] * SIZE:
        dist.barrier()


def check_plain_tensors_bypass_the_general_path():
    if torch.__version__ < "2.8":
        raise Skip("needs torch 2.8, whose calls say whether they block")
    dist.barrier()
    with modules_run() as names:
        call_everything(torch.clone)
    assert "_fast_path" in names and "_backend" not in names, names


def check_ranks_may_take_different_paths():
    for general in range(2):
        with modules_run() as names:
            call_everything(strided if RANK == general else torch.clone)
        assert "_backend" in names or RANK != general


def check_lazily_negated_and_conjugated_tensors_keep_their_values():
    # From 2.16, torch's dispatcher gives any backend a resolved copy, whose result is lost.
    world = dist.group.WORLD
    group = world if torch.__version__ < "2.16" else world._get_backend(DEVICE)
    for async_op in False, True:
        negated = (-values(RANK))._neg_view() if RANK == 0 else values(RANK)
        conjugated = (-1j * values(RANK)).conj() if RANK == 0 else 1j * values(RANK)
        for tensor, unit in (negated, 1), (conjugated, 1j):
            options = dist.AllreduceOptions()
            if hasattr(options, "asyncOp"):
                options.asyncOp = async_op
            work = group.allreduce([tensor], options)
            assert work is None or work.wait()
            same(tensor.clone(), unit * every().sum(0))


def check_a_communicator_takes_plain_tensors_without_a_python_frame():
    dist.broadcast_object_list(ids := [infiniccl.unique_id()])
    with infiniccl.Communicator.join(ids[0], RANK, SIZE, device="cpu") as comm:
        tensor = values(RANK, 7, torch.bfloat16).cpu()[1:]
        with modules_run() as names:
            assert comm.all_reduce(tensor) is tensor
        assert not names
        same(tensor, every(7, torch.bfloat16).sum(0).cpu()[1:])
        ones = torch.ones(2, 2)
        for other in ones[:, 0], ones.to_sparse(), ones.to("meta"), ones.clone().requires_grad_():
            with pytest.raises(infiniccl.InvalidArgument, match="`input`"):
                comm.all_reduce(other)
        for lazy in ones._neg_view(), (1j * ones).conj():
            with pytest.raises(infiniccl.InvalidArgument, match="`input`"):
                comm.all_reduce(lazy)
