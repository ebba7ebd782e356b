"""The `torch.distributed` backend "infiniccl", recovery, host buffers, and expert parallelism.

torch loads the backend automatically. Import this module only for its own functions and classes,
or if TORCH_DEVICE_BACKEND_AUTOLOAD=0 disables automatic loading.
"""

from .._autoload import register as _register
from ._experts import Dispatched, ExpertGroup, Plan
from ._host_buffer import host_buffer, host_buffer_hook
from ._recovery import Recovery, completed, recover

__all__ = [
    "Dispatched",
    "ExpertGroup",
    "Plan",
    "Recovery",
    "completed",
    "host_buffer",
    "host_buffer_hook",
    "recover",
]

_register()
