"""The `torch.distributed` backend "infiniccl", and expert parallelism with autograd.

torch finds the backend by itself. Import this only for the experts, or if
TORCH_DEVICE_BACKEND_AUTOLOAD=0 keeps torch from looking.
"""

from .._autoload import register as _register
from ._experts import Dispatched, ExpertGroup, Plan

__all__ = ["Dispatched", "ExpertGroup", "Plan"]

_register()
