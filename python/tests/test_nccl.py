"""torch's own NCCL bindings on the drop-in. They need no GPU to create a unique id."""

import importlib.util
from pathlib import Path

import pytest
from jobs import RANKS, icclrun, output_of

torch = importlib.util.find_spec("torch")
has_nccl = torch and Path(torch.origin).with_name("lib").joinpath("libtorch_cuda.so").exists()


@pytest.mark.skipif(not has_nccl, reason="needs a torch that was built for CUDA")
def test_torch_loads_the_drop_in():
    assert output_of(*icclrun(1, "--nccl"), RANKS / "drop_in.py") == "joined\n"
