"""Runs the programs in `examples/python/basics`, and checks what each rank prints."""

import importlib.util
import json

import pytest
from jobs import EXAMPLES, icclrun, needs_gpu, output_of

BASICS = EXAMPLES / "basics"
ON_GPUS = "all_reduce_cupy"

# One job runs all the programs, since starting its ranks takes longer than any of them.
DRIVER = """
import contextlib, io, json, pathlib, runpy, sys
printed = {}
for path in sys.argv[2:]:
    with contextlib.redirect_stdout(io.StringIO()) as output:
        rank = runpy.run_path(path, run_name="__main__")["world"].rank
    printed[pathlib.Path(path).stem] = output.getvalue().strip()
pathlib.Path(sys.argv[1], str(rank)).write_text(json.dumps(printed))
"""

SENT = {"a": 7, "b": 3.14}
ARRAYS = f"int32 {list(range(1000))}\nfloat64 {[float(n) for n in range(100)]}"
EXPECTED = {
    "send_object": ["", SENT, ""],
    "send_object_nonblocking": ["", SENT, ""],
    "send_arrays": ["", ARRAYS, ""],
    "broadcast_object": [{"key1": [7, 2.72, 2 + 3j], "key2": ("abc", "xyz")}] * 3,
    "scatter_objects": [1, 4, 9],
    "gather_objects": [[1, 4, 9], None, None],
    "broadcast_array": [list(range(100))] * 3,
    "scatter_array": [[rank] * 100 for rank in range(3)],
    "gather_array": [[[rank] * 100 for rank in range(3)], None, None],
    "matrix_vector": [[91.0, 112.0], [133.0, 154.0], [175.0, 196.0]],
    "window_put": [[42.0] * 10] * 3,
    "window_offsets": [[0.0, 1.0, 0.0], [1.0, 2.0, 0.0], [2.0, 3.0, 0.0]],
}


def test_each_program_prints_its_result(tmp_path):
    paths = [path for path in sorted(BASICS.glob("*.py")) if path.stem != ON_GPUS]
    output_of(*icclrun(3), "-c", DRIVER, tmp_path, *paths)
    for rank in range(3):
        printed = json.loads((tmp_path / str(rank)).read_text())
        assert printed == {name: str(results[rank]) for name, results in EXPECTED.items()}


@needs_gpu
@pytest.mark.skipif(not importlib.util.find_spec("cupy"), reason="needs CuPy")
def test_the_program_for_gpus_prints_its_result():
    printed = output_of(*icclrun(2), BASICS / f"{ON_GPUS}.py", INFINICCL_DEVICE="nvidia:0")
    assert printed.splitlines() == [str(list(range(0, 20, 2)))] * 2
