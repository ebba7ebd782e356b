"""The methods that torch.distributed calls, under their names in every supported version."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from .._autoload import NAME
from .._errors import Timeout, invalid_argument
from .._native import Call
from . import _devices
from ._batch import Batch
from ._dtensor import forget_meshes
from ._fast_path import METHODS, with_fast_path
from ._host_buffer import host_buffer
from ._message_store import store_of_subgroup
from ._monitored_barrier import monitored_barrier
from ._rank import Rank
from ._reductions import add_reduction
from ._sparse import add_sparse_sum
from ._tensors import keeping_storage
from ._tracing import profiled, uncompiled
from ._versions import NEEDS_OWN_GROUP, Base
from ._work import Work

_NO_TIMEOUT = timedelta(0)
# torch has this flag of `shrink_group` only from 2.10.
_SHRINK_ABORT = 1


class Backend(Base):  # type: ignore[misc]
    """Each call builds a `Batch` for the `Rank` to run. Errors use torch's names for arguments."""

    supports_coalescing = True
    supports_shrinking = True
    supports_splitting = torch.__version__ >= "2.15"

    _host: Backend | None = None
    """The backend that runs the collectives of CPU tensors, if that is not this one."""

    @staticmethod
    def create(options: Any, bound: torch.device | None) -> Backend:
        is_world = not options.global_ranks_in_group
        if is_world:
            forget_meshes()
        device = _devices.choose(bound, options.group_rank)
        ranks = options.global_ranks_in_group or range(options.group_size)
        world = None if is_world else _backend_in(dist.group.WORLD)
        store = store_of_subgroup(world and world.this_rank, ranks, options.store, options.timeout)
        this_rank = Rank.join(store, options.group_rank, ranks, options.timeout, *device)
        this_rank.is_world = is_world
        return Backend(this_rank)

    def __init__(self, this_rank: Rank):
        super().__init__(this_rank.rank, this_rank.size)
        self._use(this_rank)

    def _use(self, this_rank: Rank) -> None:
        self.this_rank, self._own_rank, self._group_size = this_rank, this_rank.rank, this_rank.size
        self._open_batch: Batch | None = None
        self._issued = 0

    def _batch(self) -> Batch:
        """Takes the open batch, if any, so that an error drops it: torch would never close it."""
        batch, self._open_batch = self._open_batch, None
        return batch or Batch()

    def _issue(self, batch: Batch, opts: Any, in_order: bool = True) -> Work | None:
        limit = _limit(opts)
        if batch.is_open:
            if limit is not None:
                batch.limit = max(limit, batch.limit or 0)
            self._open_batch = batch
            return None
        self._issued += in_order
        limit = limit or batch.limit
        if getattr(opts, "asyncOp", True):
            return self.this_rank.start(batch, limit, in_order).kept_until_used()
        self.this_rank.run(batch, limit)
        # Creating a `Work` takes microseconds, but older versions of torch need one to wait on.
        return Work(batch) if NEEDS_OWN_GROUP else None

    def _per_rank(self, tensors: Sequence[Tensor], name: str) -> list[int]:
        """Returns the number of elements in each rank's tensor."""
        if len(tensors) != self._group_size:
            raise invalid_argument(
                name, f"has {len(tensors)} tensors, but there are {self._group_size} ranks"
            )
        return [tensor.numel() for tensor in tensors]

    def _blocks(
        self, tensors: Sequence[Tensor], name: str, own: Tensor, may_differ: bool
    ) -> list[int] | None:
        """Checks the sizes of `tensors` against this rank's `own`, and returns them if unequal."""
        counts, needed = self._per_rank(tensors, name), own.numel()
        for rank in [self._own_rank] if may_differ else range(self._group_size):
            if counts[rank] != needed:
                problem = f"has {counts[rank]} elements for rank {rank}, but must have {needed}"
                raise invalid_argument(name, problem)
        return counts if len(set(counts)) > 1 else None

    def _splits(self, tensor: Tensor, splits: Sequence[int], name: str) -> list[int]:
        """Returns the number of elements in each rank's rows of `tensor`."""
        rows = tensor.shape[0] if tensor.dim() else 1
        if not splits and rows % self._group_size:
            raise invalid_argument(
                name, f"has {rows} rows, which {self._group_size} ranks cannot share evenly"
            )
        splits = splits or [rows // self._group_size] * self._group_size
        if len(splits) != self._group_size or sum(splits) != rows or min(splits) < 0:
            problem = (
                f"is {list(splits)}, but must share {rows} rows among {self._group_size} ranks"
            )
            raise invalid_argument(f"{name}_split_sizes", problem)
        return [split * tensor.shape[1:].numel() for split in splits]

    # Collectives

    @uncompiled
    def allreduce(self, tensors: Sequence[Tensor] | Tensor, opts: Any = None) -> Work | None:
        return self.allreduce_coalesced([_only(tensors)], opts)

    allreduce_sparse = allreduce

    @profiled("all_reduce")
    def allreduce_coalesced(self, tensors: Sequence[Tensor], opts: Any = None) -> Work | None:
        batch, op = self._batch(), _reduce_op(opts)
        for tensor in tensors:
            named = tensor, "tensor"
            if tensor.is_sparse:
                add_sparse_sum(batch, self.this_rank, tensor, op, _limit(opts))
            else:
                add_reduction(batch, "all_reduce", op, named, named)
        return self._issue(batch, opts)

    @profiled("reduce")
    def reduce(self, tensors: Sequence[Tensor] | Tensor, opts: Any = None) -> Work | None:
        batch, named, root = self._batch(), (_only(tensors), "tensor"), _root(opts)
        target = named if root == self._own_rank else None
        add_reduction(batch, "reduce", _reduce_op(opts), named, target, root)
        return self._issue(batch, opts)

    @profiled("broadcast")
    def broadcast(self, tensors: Sequence[Tensor] | Tensor, opts: Any = None) -> Work | None:
        batch, tensor, root = self._batch(), _only(tensors), _root(opts)
        if root == self._own_rank:
            array = batch.source(tensor, "tensor")
            batch.results.append(tensor)
        else:
            array = batch.target(tensor, "tensor")
        batch.calls.append(Call("broadcast", array, array, peer=root))
        return self._issue(batch, opts)

    @profiled("all_gather", input=1)
    def allgather(
        self, outputs: Sequence[Sequence[Tensor]], inputs: Sequence[Tensor], opts: Any = None
    ) -> Work | None:
        batch = self._batch()
        self._add_all_gather(batch, outputs[0], _only(inputs))
        return self._issue(batch, opts)

    @profiled("all_gather", input=1)
    def allgather_coalesced(
        self, outputs: Sequence[Sequence[Tensor]], inputs: Sequence[Tensor], opts: Any = None
    ) -> Work | None:
        batch = self._batch()
        if any(len(of_rank) != len(inputs) for of_rank in outputs):
            raise invalid_argument(
                "output_tensor_lists", f"must have {len(inputs)} tensors for each rank"
            )
        for of_input, input in zip(zip(*outputs), inputs):
            self._add_all_gather(batch, of_input, input)
        return self._issue(batch, opts)

    def _add_all_gather(self, batch: Batch, outputs: Sequence[Tensor], input: Tensor) -> None:
        counts = self._blocks(outputs, "tensor_list", input, may_differ=True)
        arrays = batch.source(input, "tensor"), batch.targets(outputs, "tensor_list")
        batch.calls.append(Call("all_gather", *arrays, output_counts=counts))

    @uncompiled
    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work | None:
        return self.all_gather_single_coalesced([output], [input], opts)

    @profiled("all_gather", input=1)
    def all_gather_single_coalesced(
        self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], opts: Any = None
    ) -> Work | None:
        batch = self._batch()
        for output, input in zip(outputs, inputs):
            arrays = batch.source(input, "input_tensor"), batch.target(output, "output_tensor")
            batch.calls.append(Call("all_gather", *arrays))
        return self._issue(batch, opts)

    @profiled("gather", input=1)
    def gather(
        self, outputs: Sequence[Sequence[Tensor]], inputs: Sequence[Tensor], opts: Any = None
    ) -> Work | None:
        batch, input, root, output = self._batch(), _only(inputs), _root(opts), None
        if root == self._own_rank:
            self._blocks(outputs[0], "gather_list", input, may_differ=False)
            output = batch.targets(outputs[0], "gather_list")
        batch.calls.append(Call("gather", batch.source(input, "tensor"), output, peer=root))
        return self._issue(batch, opts)

    @profiled("gather", input=1)
    def gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work | None:
        batch, root = self._batch(), _root(opts)
        target = batch.target(output, "gather_tensor") if root == self._own_rank else None
        batch.calls.append(Call("gather", batch.source(input, "tensor"), target, peer=root))
        return self._issue(batch, opts)

    @profiled("scatter", input=1)
    def scatter(
        self, outputs: Sequence[Tensor], inputs: Sequence[Sequence[Tensor]], opts: Any = None
    ) -> Work | None:
        batch, output, root, input = self._batch(), _only(outputs), _root(opts), None
        if root == self._own_rank:
            self._blocks(inputs[0], "scatter_list", output, may_differ=False)
            input = batch.export(batch.pack(inputs[0], "scatter_list"), "scatter_list")
        batch.calls.append(Call("scatter", input, batch.target(output, "tensor"), peer=root))
        return self._issue(batch, opts)

    @profiled("reduce_scatter", input=1)
    def reduce_scatter(
        self, outputs: Sequence[Tensor], inputs: Sequence[Sequence[Tensor]], opts: Any = None
    ) -> Work | None:
        batch, output, op = self._batch(), _only(outputs), _reduce_op(opts)
        counts = self._blocks(inputs[0], "input_list", output, may_differ=True)
        sides = (batch.pack(inputs[0], "input_list"), "input_list"), (output, "output")
        add_reduction(batch, "reduce_scatter", op, *sides, counts=counts)
        return self._issue(batch, opts)

    @uncompiled
    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work | None:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    @profiled("reduce_scatter", input=1)
    def reduce_scatter_single_coalesced(
        self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], opts: Any = None
    ) -> Work | None:
        batch, op = self._batch(), _reduce_op(opts)
        for output, input in zip(outputs, inputs):
            sides = (input, "input"), (output, "output")
            add_reduction(batch, "reduce_scatter", op, *sides)
        return self._issue(batch, opts)

    @profiled("all_to_all", input=1)
    def alltoall(
        self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], opts: Any = None
    ) -> Work | None:
        batch, (from_name, to_name) = self._batch(), ("input_tensor_list", "output_tensor_list")
        sent = self._per_rank(inputs, from_name)
        received = self._per_rank(outputs, to_name)
        self._blocks(outputs, to_name, inputs[self._own_rank], may_differ=True)
        input = batch.export(batch.pack(inputs, from_name), from_name)
        output = batch.targets(outputs, to_name)
        batch.calls.append(Call("all_to_all", input, output, None, None, None, sent, received))
        return self._issue(batch, opts)

    @profiled("all_to_all", input=1)
    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_splits: Sequence[int],
        input_splits: Sequence[int],
        opts: Any = None,
    ) -> Work | None:
        batch = self._batch()
        sent = self._splits(input, input_splits, "input")
        received = self._splits(output, output_splits, "output")
        if received[self._own_rank] != sent[self._own_rank]:
            problem = f"has {received[self._own_rank]} elements for this rank's own {sent[self._own_rank]}"
            raise invalid_argument("output", problem)
        counts = (sent, received) if input_splits or output_splits else (None, None)
        arrays = batch.source(input, "input"), batch.target(output, "output")
        batch.calls.append(Call("all_to_all", *arrays, None, None, None, *counts))
        return self._issue(batch, opts)

    @profiled("barrier")
    def barrier(self, opts: Any = None) -> Work | None:
        batch = self._batch()
        if self.this_rank.device.type != "cpu":
            # Programs count on NCCL's barrier to wait for the work that they have queued.
            self.this_rank.wait_for_streams()
        batch.calls.append(Call("barrier"))
        return self._issue(batch, opts)

    @profiled("monitored_barrier")
    def monitored_barrier(self, opts: Any, wait_all_ranks: bool = False) -> None:
        is_unset = opts.timeout is None or opts.timeout < _NO_TIMEOUT
        seconds = self.this_rank.timeout if is_unset else opts.timeout.total_seconds()
        monitored_barrier(self.this_rank, seconds, wait_all_ranks)

    # Their names before torch 2.13.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    # Point-to-point

    @profiled("send")
    def send(self, tensors: Sequence[Tensor], peer: int, tag: int = 0) -> Work | None:
        batch, tensor = self._batch(), _only(tensors)
        batch.results.append(tensor)
        input = batch.source(keeping_storage(tensor), "tensor")
        batch.calls.append(Call("send", input, peer=peer, tag=tag))
        return self._issue(batch, None, in_order=False)

    @profiled("recv")
    def recv(self, tensors: Sequence[Tensor], peer: int, tag: int = 0) -> Work | None:
        return self._receive(tensors, peer, tag)

    @profiled("recvAnySource")
    def recv_anysource(self, tensors: Sequence[Tensor], tag: int = 0) -> Work | None:
        return self._receive(tensors, None, tag)

    def _receive(self, tensors: Sequence[Tensor], peer: int | None, tag: int) -> Work | None:
        batch, tensor = self._batch(), _only(tensors)
        output = batch.target(keeping_storage(tensor), "tensor")
        batch.results[-1] = tensor
        batch.calls.append(Call("recv", None, output, peer=peer, tag=tag))
        return self._issue(batch, None, in_order=False)

    @uncompiled
    def start_coalescing(self, device: torch.device | None = None) -> None:
        self._open_batch = Batch(is_open=True)

    @profiled("coalesced")
    def end_coalescing(self, device: torch.device | None = None) -> Work | None:
        batch = self._batch()
        batch.is_open = False
        return self._issue(batch, None, in_order=False) if batch.calls else Work(batch)

    _start_coalescing = start_coalescing
    _end_coalescing = end_coalescing

    # Lifecycle

    def split(self, store: c10d.Store, ranks: Sequence[int], opts: Any) -> Backend | None:
        if self._own_rank not in ranks:
            return None
        parent, timeout = self.this_rank, opts._timeout
        place = list(ranks).index(self._own_rank), [parent.global_ranks[rank] for rank in ranks]
        usable = store_of_subgroup(parent, ranks, store, timeout)
        return Backend(Rank.join(usable, *place, timeout, parent.device, parent.comm.device))

    def perform_nocolor_split(self, device: torch.device) -> None:
        """A new group needs nothing from the ranks that are not in it."""

    def shrink(self, excluded: Sequence[int], flags: int = 0, opts: Any = None) -> Backend:
        """`excluded` has ranks of this group. `_recovery` puts the result in this group's place."""
        if flags & _SHRINK_ABORT:
            self.abort_with_subgroups()
        shrunk = self.successor(self.this_rank.shrink(excluded))
        if opts is not None:
            shrunk.set_timeout(opts._timeout)
        return shrunk

    def successor(self, survivor: Rank) -> Backend:
        """Returns a backend of the same kind for the ranks that remain."""
        return Backend(survivor)

    def abort_with_subgroups(self) -> None:
        """Ends every call in which a peer may be waiting for this rank instead of recovering."""
        self.abort()
        if self.this_rank.is_world:
            abort_all_but_default()

    @functools.cached_property
    def options(self) -> Any:
        options: Any = c10d.Backend.Options
        return options(NAME, timedelta(seconds=self.this_rank.timeout))

    def set_timeout(self, timeout: timedelta) -> None:
        self.this_rank.set_timeout(timeout.total_seconds())

    def abort(self) -> None:
        self.this_rank.abort()

    def shutdown(self) -> None:
        self.this_rank.close()

    # Memory

    def supports_tensor_alloc(self, device: torch.device | int) -> bool:
        """DDP passes only the device's index, which is -1 for the CPU."""
        return device < 0 if isinstance(device, int) else device.type == "cpu"

    def allocate_tensor(self, size: int, *, dtype: torch.dtype, device: torch.device) -> Tensor:
        if device.type != "cpu":
            raise invalid_argument("device", f"is {device}, but only host buffers can be allocated")
        return host_buffer(size, dtype=dtype)

    # Queries

    @uncompiled
    def getBackendName(self) -> str:
        return NAME

    def get_error(self) -> Any:
        failure, kinds = self.this_rank.failure(), c10d.ErrorType
        if failure is None:
            return kinds.SUCCESS
        return kinds.TIMEOUT if isinstance(failure, Timeout) else kinds.COMM_ERROR

    @uncompiled
    def _get_sequence_number_for_group(self) -> int:
        return self._issued

    def _set_sequence_number_for_group(self) -> None:
        """Does nothing, since every rank counts from 0."""


if not NEEDS_OWN_GROUP:
    for _name in METHODS:
        setattr(Backend, _name, with_fast_path(_name, getattr(Backend, _name)))


def backend_of(group: Any) -> Backend:
    """Returns our backend in `group`. None means the default group."""
    backend = _backend_in(dist.distributed_c10d._get_default_group() if group is None else group)
    if backend is None:
        problem = f'is not a process group of this rank with the backend "{NAME}"'
        raise invalid_argument("group", problem)
    return backend


def _backend_in(group: Any) -> Backend | None:
    for backend in (group._get_backend(it) for it in getattr(group, "_device_types", ())):
        # TORCH_DISTRIBUTED_DEBUG wraps it.
        backend = getattr(backend, "wrapped_pg", backend)
        if isinstance(backend, Backend):
            return backend
    return None


def abort_all_but_default() -> None:
    for group in list(dist.distributed_c10d._world.pg_names):
        # torch 2.6 cannot abort its own groups.
        if group is not dist.group.WORLD and hasattr(group, "abort"):
            group.abort()


def _only(tensors: Sequence[Tensor] | Tensor) -> Tensor:
    if isinstance(tensors, Tensor):
        return tensors
    if len(tensors) != 1:
        raise invalid_argument("tensors", f"has {len(tensors)} tensors, but a rank passes one")
    return tensors[0]


def _limit(opts: Any) -> float | None:
    """Returns the per-call timeout in seconds, if there is one."""
    timeout: timedelta = getattr(opts, "timeout", _NO_TIMEOUT)
    return timeout.total_seconds() if timeout > _NO_TIMEOUT else None


# A group's methods also accept a bare reduction or root in place of the options.


def _reduce_op(opts: Any) -> Any:
    return dist.ReduceOp.SUM if opts is None else getattr(opts, "reduceOp", opts)


def _root(opts: Any) -> Any:
    return getattr(opts, "rootRank", opts or 0)
