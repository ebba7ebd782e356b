"""The ways in which the package makes a program load its drop-in libnccl.so.2."""

import subprocess
import sys
from pathlib import Path

import infiniccl
from jobs import icclrun, output_of, program, run

IN_WHEEL = Path(infiniccl.__file__).resolve().parent / "lib" / "libnccl.so.2"

PRINT_VERSION = """
import ctypes
version = ctypes.c_int()
assert ctypes.CDLL(None).ncclGetVersion(ctypes.byref(version)) == 0
assert ctypes.CDLL("libnccl.so.2").infinicclNcclDropIn
print(version.value)
"""

LOAD = "import infiniccl.nccl; infiniccl.nccl.load(); infiniccl.nccl.load()\n"


def test_the_module_and_icclrun_give_the_path_of_the_wheels_file(tmp_path):
    script = "import infiniccl.nccl; print(infiniccl.nccl.path())"
    path = output_of(sys.executable, "-c", script, HOME=str(tmp_path))
    assert output_of(program("icclrun"), "--nccl-path", HOME=str(tmp_path)) == path
    assert Path(path.strip()).resolve() == IN_WHEEL


def test_icclrun_preloads_it_under_both_names(tmp_path):
    script = PRINT_VERSION + "assert ctypes.CDLL('libnccl.so').infinicclNcclDropIn"
    printed = output_of(*icclrun(2, "--nccl"), "-c", script, HOME=str(tmp_path))
    assert printed.split() == ["23203"] * 2


def test_it_is_loaded_only_on_request(tmp_path):
    script = "import infiniccl.nccl; assert 'libnccl' not in open('/proc/self/maps').read()\n"
    printed = output_of(sys.executable, "-c", script + LOAD + PRINT_VERSION, HOME=str(tmp_path))
    assert printed.split() == ["23203"]


def test_loading_it_after_another_nccl_is_an_error(tmp_path):
    other = tmp_path / "other.so"
    compiler = ["cc", "-shared", "-Wl,-soname,libnccl.so.2", "-xc", "/dev/null", "-o", other]
    subprocess.run(compiler, check=True, timeout=300)
    script = f"import ctypes; ctypes.CDLL({str(other)!r})\n{LOAD}"
    assert "InvalidUsage: another libnccl.so.2" in run(sys.executable, "-c", script).stderr
