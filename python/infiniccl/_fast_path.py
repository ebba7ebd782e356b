"""Gives `Communicator` methods of the extension, which make plain calls without a Python frame."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from . import _native

_Method = TypeVar("_Method", bound=Callable[..., Any])

_general_methods: list[Callable[..., Any]] = []


def has_fast_path(method: _Method) -> _Method:
    """Marks a method that has the name of an operation, and is bypassed by a plain blocking call.

    Such a call has row-major NumPy arrays, CPU tensors or bytes as `input` and `output`, and needs
    no new array. Of its other arguments, only `op`, `root`, `peer` and `tag` may be given.
    """
    _general_methods.append(method)
    return method


def install_fast_paths(cls: type) -> None:
    """Overrides the marked methods in `cls`, whose instances have the attribute `_fast_comm`."""
    for method in _general_methods:
        _, *parameters = inspect.signature(method).parameters.values()
        names = [it.name for it in parameters]
        positional = sum(it.kind is not it.KEYWORD_ONLY for it in parameters)
        defaults = {it.name: it.default for it in parameters if it.default is not it.empty}
        # This is the form in which `help` and `inspect` look for the signature of a built-in.
        listed = str(inspect.Signature([it.replace(annotation=it.empty) for it in parameters]))
        name, rest = method.__name__, f", {listed[1:]}" if parameters else ")"
        doc = f"{name}($self, /{rest}\n--\n\n{inspect.getdoc(method) or ''}"
        setattr(cls, name, _native.fast_method(cls, name, method, names, positional, defaults, doc))
