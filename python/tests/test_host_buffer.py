"""`host_buffer`, in processes of their own, since they fork or count their mappings."""

import sys

import infiniccl
import pytest
from jobs import RANKS, icclrun, output_of

IMPORTS = f"""
import os, sys, numpy, infiniccl
sys.path.append({str(RANKS)!r})
from heaps import is_in_host_buffer, mapped
"""


def test_peers_map_a_buffer_which_lives_as_long_as_its_arrays():
    script = f"""{IMPORTS}
world = infiniccl.Communicator.world()
part = numpy.frombuffer(infiniccl.host_buffer(4 << 20), "float32")[5:]
address = part.ctypes.data
assert is_in_host_buffer(address) and not part.any() and not mapped("r-")
part += numpy.arange(len(part)) * (world.rank + 1)
world.all_reduce(part)
assert (part == 3 * numpy.arange(len(part))).all() and mapped("r-")
del part
assert not is_in_host_buffer(address)
"""
    output_of(*icclrun(2), "-c", script)


def test_buffers_need_no_descriptor_of_their_own():
    script = f"""{IMPORTS}
buffers = [infiniccl.host_buffer(0)]
before = len(os.listdir("/proc/self/fd"))
buffers += map(infiniccl.host_buffer, range(1, 200))
assert [len(it) for it in buffers] == list(range(200))
assert len(os.listdir("/proc/self/fd")) == before
"""
    output_of(sys.executable, "-c", script)


@pytest.mark.parametrize("parent_exits", [False, True])
def test_a_forked_child_keeps_a_buffer_that_its_parent_drops(parent_exits):
    script = f"""{IMPORTS}
values = numpy.frombuffer(infiniccl.host_buffer(8), "int64")
values[0], address, (cue, end) = 7, values.ctypes.data, os.pipe()
descriptors = len(os.listdir("/proc/self/fd"))
if (child := os.fork()) == 0:
    os.close(end)
    os.read(cue, 1)
    print(values[0])
    sys.exit()
del values
if not {parent_exits}:
    os.write(end, b"!")
    os.waitpid(child, 0)
    infiniccl.host_buffer(1)
    assert not is_in_host_buffer(address) and len(os.listdir("/proc/self/fd")) == descriptors
"""
    assert output_of(sys.executable, "-c", script) == "7\n"


def test_an_impossible_size_is_refused():
    for nbytes in -1, 1.5, 2**63:
        with pytest.raises(infiniccl.InvalidArgument, match="nbytes"):
            infiniccl.host_buffer(nbytes)
    with pytest.raises(infiniccl.SystemFailure, match="out of memory"):
        infiniccl.host_buffer(2**60)
