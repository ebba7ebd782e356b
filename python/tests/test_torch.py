"""The torch.distributed backend, through the programs in `ranks`."""

import functools
import json
import signal
import sys

import pytest
from jobs import (
    EXAMPLES,
    RANKS,
    checks_in,
    icclrun,
    needs_gpu,
    needs_torch,
    output_of,
    run,
    torchrun,
)

pytestmark = needs_torch

# Each rank's device. Two that have a GPU share it.
CPUS = "cpu,cpu,cpu"
ON_GPU = [pytest.param(it, marks=needs_gpu) for it in ("cuda,cuda", "nccl,nccl", "cuda,cpu")]


def checks_of(module):
    return [f"{module}.{name}" for name in checks_in(module)]


MODULES = "calls", "messages", "work", "refusals", "experts", "fast_path", "host_buffers"
CHECKS = [name for module in MODULES for name in checks_of(module)]


@functools.cache
def checked(devices, *checks):
    """One job makes all checks, since it takes seconds to import torch."""
    return run(*icclrun(devices.count(",") + 1), RANKS / "checks.py", devices, *checks)


def assert_passed(devices, check, checks):
    job = checked(devices, *checks)
    if f"skipped {check}:" in job.stdout:
        pytest.skip(job.stdout.split(f"skipped {check}:")[1].splitlines()[0])
    assert job.stdout.count(f"passed {check}\n") == devices.count(",") + 1, job.stderr


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("devices", [CPUS, *ON_GPU])
def test_check(devices, check):
    assert_passed(devices, check, CHECKS)


@pytest.mark.parametrize("devices", [CPUS, *ON_GPU])
def test_ranks_exit_cleanly_with_futures_in_flight(devices):
    job = checked(devices, *CHECKS)
    assert job.returncode == 0, job.stderr


@pytest.mark.parametrize("check", checks_of("tracing") + checks_of("group"))
def test_what_torch_asks_of_a_group(check):
    assert_passed(CPUS, check, checks_of(check.split(".")[0]))


@needs_gpu
@pytest.mark.parametrize("check", checks_of("streams"))
@pytest.mark.parametrize("devices", ["cuda,cuda", "nccl,nccl"])
def test_stream_check(devices, check):
    job = checked(devices, *checks_of("streams"))
    assert job.stdout.count(f"passed {check}\n") == 2, job.stderr


@pytest.mark.parametrize("devices", ["cpu,cpu", CPUS, *ON_GPU])
def test_training_matches_gloo_and_repeats_itself(devices):
    def train(*backends):
        launcher = torchrun(devices.count(",") + 1)
        return json.loads(output_of(*launcher, RANKS / "training.py", devices, *backends))

    first, second = train("gloo", "infiniccl"), train("infiniccl")
    assert first["infiniccl"] == second["infiniccl"]
    for wrapper, ours in first["infiniccl"].items():
        # Gloo's run is on CPUs.
        tolerance = 1e-5 if devices.startswith("cpu") else 1e-3
        pairs = zip(ours["losses"], first["gloo"][wrapper]["losses"])
        difference = max(abs(mine / theirs - 1) for mine, theirs in pairs)
        print(f"{wrapper}: the losses differ by at most {difference:.1e}")
        assert difference < tolerance
        assert ours["losses"][-1] < 0.8 * ours["losses"][0]


@pytest.mark.parametrize("devices", [CPUS, *ON_GPU])
def test_a_rank_that_is_killed_in_training_is_named_by_the_others(devices):
    ranks = devices.count(",") + 1
    job = run(*icclrun(ranks, "--keep-going"), RANKS / "killed.py", devices)
    assert signal.SIGKILL.name in job.stderr
    reports = [json.loads(line) for line in job.stdout.splitlines()]
    (killed,) = [report["time"] for report in reports if report["rank"] == 1]
    others = [report for report in reports if report["rank"] != 1]
    assert len(others) == ranks - 1, job.stderr
    for report in others:
        print(f"rank {report['rank']} raised after {report['time'] - killed:.3f}s")
        assert "rank 1 (pid" in report["error"] and report["culprit"] == 1
        # Far below the timeout, and far above what a busy machine needs.
        assert report["time"] - killed < 60


@needs_gpu
@pytest.mark.parametrize(
    "way, dtype, outcome",
    [
        ("sync", "float32", "read {'nan'}"),
        ("async", "bfloat16", "read {'nan'}"),
        ("graph", "float32", "read {'nan'}"),
        ("sync", "int64", "raised for rank 1"),
        ("barrier", "int64", "raised for rank 1"),
        ("timeout", "int64", "raised for rank 1"),
        ("destroy", "int64", "raised for rank 1"),
        ("async", "int32", "ending the process"),
        ("graph", "uint8", "ending the process"),
    ],
)
@pytest.mark.parametrize("devices", ["cuda,cuda", "nccl,nccl"])
def test_a_program_never_runs_on_with_a_failed_calls_numbers(devices, way, dtype, outcome):
    job = run(*icclrun(2, "--keep-going"), RANKS / "poisoned.py", devices, way, dtype)
    if outcome == "ending the process":
        assert (job.stdout, outcome in job.stderr) == ("", True), job.stderr
        assert "infiniccl: rank 1 (pid" in job.stderr
    else:
        assert job.stdout == f"{outcome}\n", job.stderr


def test_the_backend_is_found_after_an_import_if_torch_does_not_look():
    script = """
import infiniccl.torch, torch, torch.distributed as dist
dist.init_process_group("infiniccl", store=dist.HashStore(), rank=0, world_size=1)
print(dist.get_backend())
"""
    backend = output_of(sys.executable, "-c", script, TORCH_DEVICE_BACKEND_AUTOLOAD="0")
    assert backend == "infiniccl\n"


def test_a_list_is_filled_where_its_tensors_are_after_the_call():
    script = """
import infiniccl, torch
from infiniccl._native import TensorOp

comm, gather = infiniccl.Communicator.world(), TensorOp("all_gather", "tensor", "tensor_list")
for new in torch.zeros(2), torch.zeros(1), torch.zeros(2, dtype=torch.int32):
    output = torch.zeros(2)
    old = output.detach()
    # This stands in for another thread. It runs once the call has taken the tensor's address.
    output.is_neg = lambda: setattr(output, "data", new)
    try:
        print(gather.run(comm._comm, torch.ones(2), [output], None, None), output.tolist())
    except infiniccl.InvalidArgument as error:
        print(error.argument, output.any().item())
    assert not old.any()
"""
    lines = output_of(sys.executable, "-c", script).splitlines()
    assert lines == ["True [1.0, 1.0]", "tensor_list False", "tensor_list False"]


def test_the_example_learns():
    lines = output_of(*icclrun(2), EXAMPLES / "experts.py").splitlines()
    losses = [float(line.split()[-1]) for line in lines]
    assert losses[-1] < 0.5 * losses[0]
