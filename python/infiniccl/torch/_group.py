"""The process group that wraps our backend before torch 2.16, which needs backends in C++."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from .._autoload import NAME
from ._backend import Backend
from ._boxed_ops import boxed_by_torch
from ._devices import CPU
from ._dynamo import recognise
from ._fast_path import with_fast_path
from ._operators import Operator
from ._ownership import wrap_functions_that_take_works
from ._replacement import create
from ._tensors import PLAIN_CLASSES
from ._tracing import has_dispatch_mode, tensors_in, uncompiled
from ._versions import creator_locals

_C: Any = torch._C
_c10d: Any = c10d

# Each c10d operator, and the names that its method has had. `Backend` uses the first.
_METHODS = {
    "allreduce_": ["allreduce"],
    "allreduce_coalesced_": ["allreduce_coalesced"],
    "reduce_": ["reduce"],
    "broadcast_": ["broadcast"],
    "allgather_": ["allgather"],
    "allgather_coalesced_": ["allgather_coalesced"],
    "_allgather_base_": ["all_gather_single", "_allgather_base"],
    "allgather_into_tensor_coalesced_": [
        "all_gather_single_coalesced",
        "allgather_into_tensor_coalesced",
    ],
    "gather_": ["gather"],
    "gather_into_tensor_": ["gather_single", "gather_into_tensor"],
    "scatter_": ["scatter"],
    "reduce_scatter_": ["reduce_scatter"],
    "_reduce_scatter_base_": ["reduce_scatter_single", "_reduce_scatter_base"],
    "reduce_scatter_tensor_coalesced_": [
        "reduce_scatter_single_coalesced",
        "reduce_scatter_tensor_coalesced",
    ],
    "alltoall_": ["alltoall"],
    "alltoall_base_": ["all_to_all_single", "alltoall_base"],
    "barrier": ["barrier"],
    "send": ["send"],
    "recv_": ["recv"],
    "recv_any_source_": ["recv_anysource"],
}
_OPERATORS = {
    name: Operator(name, methods[0])
    for name, methods in _METHODS.items()
    if hasattr(torch.ops.c10d, name)
}

# Functional collectives call these two from C++, bypassing a group's Python methods.
_CALLED_BY_TORCH = "_allgather_base_", "_reduce_scatter_base_"


class _Thread(threading.local):
    works: list[Any] | None = None
    """Collects our `Work` objects during a call through torch, whose wrappers can only wait."""


_thread = _Thread()


class Group(dist.ProcessGroup):
    """Calls go straight to the backend, unless something in torch's dispatcher has to see them."""

    device_id: torch.device | None = None
    """The user's `device_id`, for subgroups. torch cannot pass it on, as the group is not bound."""

    @staticmethod
    def create(options: Any) -> Group:
        _prepare_torch()
        made = creator_locals()
        torch_group, kinds = made["pg"], list(made["backend_config"].get_device_backend_map())
        has_only_cpu = set(kinds) - {it.type for it in torch_group._device_types} == {"cpu"}
        bound = torch_group.bound_device_id or getattr(dist.group.WORLD, "device_id", None)
        backend = create(options, CPU if has_only_cpu and len(kinds) > 1 else bound)
        group = Group(backend, torch_group, kinds, made["prefix_store"], options.group_id)
        group.device_id = bound
        return group

    def __init__(
        self, backend: Backend, torch_group: Any, kinds: Sequence[str], store: Any, name: str
    ):
        """`torch_group` is the group that torch created, with a mixed string's other backends."""
        super().__init__(backend.rank(), backend.size())  # type: ignore[call-arg]
        self.backend, self._torch_group, self._kinds, self._store = (
            backend,
            torch_group,
            kinds,
            store,
        )
        self.other_devices = {device.type for device in torch_group._device_types}
        self._has_other_accelerator = bool(self.other_devices - {"cpu"})
        self._name, self._description = name, ""
        self._splits = 0
        # The dispatcher needs the other backends here too, and adding one gives it our binding.
        self.bound_device_id = torch_group.bound_device_id
        for device in torch_group._device_types:
            other = torch_group._get_backend(device)
            self._register_backend(device, _type_of(other), other)
        # torch creates a bound group's meshes with `split_group`, which older versions reject for
        # our backend.
        self.bound_device_id = None

    def _run(self, method: str, arguments: Sequence[Any]) -> Any:
        work = getattr(self.backend, method)(*arguments)
        if _thread.works is not None:
            _thread.works.append(work)
        return work

    def _is_for_other(self, arguments: Sequence[Any]) -> bool:
        # A barrier has its device in its options.
        first = next(tensors_in(arguments), arguments[-1])
        return getattr(first, "device", CPU).type in self.other_devices

    def _may_bypass_torch(self, is_cpu: bool) -> bool:
        """Whether a call on plain tensors needs nothing but our backend."""
        return not (
            ("cpu" in self.other_devices if is_cpu else self._has_other_accelerator)
            or _is_transformed()
            or _thread.works is not None
            or _c10d._allow_inflight_collective_as_graph_input()
        )

    def boxed(self) -> Any:
        """Registers our kernels only now that an operator needs them: they slow other backends."""
        _register_kernels(list(_OPERATORS))
        return super().boxed()

    @uncompiled
    def monitored_barrier(self, timeout: Any = None, wait_all_ranks: bool = False) -> None:
        if "cpu" in self.other_devices:
            self._torch_group.monitored_barrier(timeout, wait_all_ranks)
        else:
            self.backend.monitored_barrier(SimpleNamespace(timeout=timeout), wait_all_ranks)

    @uncompiled
    def _start_coalescing(self, device: torch.device) -> None:
        if device.type in self.other_devices:
            self._torch_group._start_coalescing(device)
        else:
            self.backend.start_coalescing()

    @uncompiled
    def _end_coalescing(self, device: torch.device) -> Any:
        if device.type in self.other_devices:
            return self._torch_group._end_coalescing(device)
        return self.backend.end_coalescing()

    # Lifecycle

    def split_group(
        self,
        ranks: list[int],
        timeout: timedelta | None = None,
        opts: Any = None,
        group_name: str | None = None,
        group_desc: str | None = None,
        device_types: Sequence[torch.device] | None = None,
    ) -> Any:
        kinds = self._kinds if device_types is None else [it.type for it in device_types]
        self._splits += 1
        name = group_name or f"{self._name}:split:{self._splits}:{ranks}"
        timeout = timeout or timedelta(seconds=self.backend.this_rank.timeout)
        others, torch_group = [torch.device(it) for it in kinds if it in self.other_devices], None
        if others:
            # torch requires a group's default backend to be among those that it splits.
            self._torch_group._set_default_backend(_type_of(self._get_backend(others[0])))
            torch_group = self._torch_group.split_group(
                ranks, timeout, opts, name, group_desc, others
            )
        if len(others) == len(kinds):
            return torch_group
        store = c10d.PrefixStore(f"{name}/", self._store)
        backend = self.backend.split(store, ranks, SimpleNamespace(_timeout=timeout))
        if backend is None:
            return None
        torch_group = torch_group or dist.ProcessGroup(store, backend.rank(), backend.size())
        group = Group(backend, torch_group, kinds, store, name)
        group.setGroupDesc(group_desc or f"{self._description}:split:{self._splits}")
        return group

    def set_timeout(self, timeout: timedelta) -> None:
        self.backend.set_timeout(timeout)
        self._forward_to_others("set_timeout", timeout)

    def abort(self) -> None:
        self.backend.abort()
        self._forward_to_others("abort")

    def shutdown(self) -> None:
        try:
            self.backend.shutdown()
        finally:
            self._forward_to_others("shutdown")

    def _forward_to_others(self, method: str, *arguments: Any) -> None:
        if self.other_devices and hasattr(self._torch_group, method):
            getattr(self._torch_group, method)(*arguments)

    # Queries

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device(kind) for kind in self._kinds]

    def _get_backend(self, device: torch.device) -> Any:
        return (
            self._torch_group._get_backend(device)
            if device.type in self.other_devices
            else self.backend
        )

    def get_group_store(self) -> Any:
        return self._store

    @uncompiled
    def _get_sequence_number_for_group(self) -> int:
        return self.backend._get_sequence_number_for_group()

    def _set_sequence_number_for_group(self) -> None:
        self.backend._set_sequence_number_for_group()

    @uncompiled
    def getBackendName(self) -> str:
        return NAME

    @uncompiled
    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name
        self._forward_to_others("_set_group_name", name)

    @uncompiled
    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, desc: str) -> None:
        self._description = desc
        self._forward_to_others("_set_group_desc", desc)

    group_name = property(getGroupName)
    group_desc = property(getGroupDesc)
    _set_group_name = setGroupName
    _set_group_desc = setGroupDesc


def _type_of(backend: Any) -> Any:
    return dist.Backend.backend_type_map.get(backend.name(), dist.ProcessGroup.BackendType.CUSTOM)


def _method(name: str, operator: Operator) -> Callable[..., Any]:
    arity, has_options, method = operator.arity, operator.has_options, operator.method
    binding = getattr(dist.ProcessGroup, name)

    def call(self: Group, *arguments: Any, **keywords: Any) -> Any:
        if "opts" in keywords and len(keywords) == 1:
            arguments = *arguments, keywords.pop("opts")
        is_full = len(arguments) == arity and (not has_options or hasattr(arguments[-1], "timeout"))
        if keywords or not is_full:
            # torch's binding expands the short forms, and calls this again with the full arguments.
            _register_kernels(list(_OPERATORS))
            with boxed_by_torch([*arguments, *keywords.values()]):
                return _through_torch(binding, self, *arguments, **keywords)
        if self.other_devices and self._is_for_other(arguments):
            return getattr(self._torch_group, name)(*arguments)
        if _is_transformed() or _has_special_tensor(arguments):
            work = _through_torch(operator.call, self, arguments)
        else:
            work = self._run(method, arguments)
        if _c10d._allow_inflight_collective_as_graph_input() and work is not None:
            # A compiled graph then waits for the tensor instead of the work.
            for tensor in tensors_in(arguments[0]):
                _c10d._register_work(tensor, work)
        return work

    return with_fast_path(method, uncompiled(call), Group._may_bypass_torch)


for _key, _operator in _OPERATORS.items():
    for _name in _METHODS[_key]:
        if hasattr(dist.ProcessGroup, _name):
            setattr(Group, _name, _method(_name, _operator))


def _is_transformed() -> bool:
    """Whether a dispatch mode, functorch or the JIT's tracer must see this thread's operators."""
    return bool(has_dispatch_mode() or _C._are_functorch_transforms_active() or _C._is_tracing())


def _has_special_tensor(values: Sequence[Any]) -> bool:
    for value in values:
        kind = type(value)
        if kind is list:
            if _has_special_tensor(value):
                return True
        elif value.is_meta if kind in PLAIN_CLASSES else issubclass(kind, Tensor):
            return True
    return False


def _through_torch(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """Calls `function`. Returns our `Work` if it created exactly one, and otherwise its result."""
    outer, works = _thread.works, list[Any]()
    _thread.works = works
    try:
        result = function(*arguments, **keywords)
    finally:
        _thread.works = outer
    if outer is not None:
        outer += works
    return works[0] if len(works) == 1 else result


@functools.cache
def _prepare_torch() -> None:
    wrap_functions_that_take_works()
    if torch.__version__ < "2.13":
        recognise(Group)
    _register_kernels(_CALLED_BY_TORCH)


def _register_kernels(operators: Sequence[str]) -> None:
    for name in operators:
        _OPERATORS[name].register(_runner_for)


def _runner_for(group: Any, tensor: Tensor | None) -> Any:
    if not isinstance(group, Group):
        return None
    return None if tensor is not None and group._is_for_other([tensor]) else group._run
