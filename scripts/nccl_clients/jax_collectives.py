"""JAX's collectives, with a process for each rank. The number of ranks is even."""

import os
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from client import LEFT, RANK, SIZE, Comparisons
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

address = f"127.0.0.1:{os.environ['MASTER_PORT']}"
jax.distributed.initialize(address, SIZE, RANK, [0], coordinator_bind_address=address)
AXES = ("pairs", "in_pair")
mesh, by_rank = Mesh(np.array(jax.devices()).reshape(-1, 2), AXES), PartitionSpec(AXES)
every = (np.arange(SIZE * SIZE * 5000, dtype=np.float32) % 31).reshape(SIZE, -1)
blocks = every.reshape(SIZE, SIZE, -1)
sharded = jax.make_array_from_callback(every.shape, NamedSharding(mesh, by_rank), every.__getitem__)
results = Comparisons()


def compare(name: str, function: Callable[[Any], Any], wanted: Any) -> None:
    """Compares what `function` makes of this rank's row with `wanted`."""
    on_each_rank = jax.shard_map(
        lambda rows: function(rows[0])[None], mesh=mesh, in_specs=by_rank, out_specs=by_rank
    )
    found = jax.jit(on_each_rank)(sharded).addressable_data(0)
    results.add(name, np.array_equal(np.asarray(found, np.float32)[0], wanted))


ring = [(rank, (rank + 1) % SIZE) for rank in range(SIZE)]
compare("psum", lambda row: lax.psum(row, AXES), every.sum(0))
compare("psum of bf16", lambda row: lax.psum(row.astype("bfloat16"), AXES), every.sum(0))
compare("pmax of i32", lambda row: lax.pmax(row.astype("int32"), AXES), every.max(0))
compare("all_gather", lambda row: lax.all_gather(row, AXES), every)
compare("psum_scatter", lambda row: lax.psum_scatter(row, AXES, tiled=True), blocks.sum(0)[RANK])
exchanged = blocks[:, RANK].flatten()
compare("all_to_all", lambda row: lax.all_to_all(row, AXES, 0, 0, tiled=True), exchanged)
compare("ppermute", lambda row: lax.ppermute(row, AXES, ring), every[LEFT])
# A program with both kinds of group has XLA split the larger communicator.
both = every.sum(0) + every[RANK % 2 :: 2].max(0)
compare("one axis", lambda row: lax.psum(row, AXES) + lax.pmax(row, "pairs"), both)

replicated = NamedSharding(mesh, PartitionSpec())
total = jax.jit(lambda rows: rows.sum(0), out_shardings=replicated)(sharded)
results.add("automatic sharding", np.array_equal(total.addressable_data(0), every.sum(0)))
jax.distributed.shutdown()
results.conclude()
