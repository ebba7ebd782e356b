"""Imports arrays and streams from NumPy, PyTorch, CuPy and similar libraries."""

from __future__ import annotations

import contextlib
import functools
import struct
import sys
from typing import Any, Protocol, Union

from . import _native
from ._errors import Error, invalid_argument

_DLPACK_VERSION = (1, 0)
# DLPack's device types for the CPU, and for CUDA's and ROCm's pinned memory.
_HOST_MEMORY = (1, 3, 11)

NUMBERS = {
    bool: ("bool", "?"),
    int: ("int64", "q"),
    float: ("float64", "d"),
    complex: ("complex128", "dd"),
}
"""The element type of each kind of Python number, and its format for `struct`."""


class _DLPackArray(Protocol):
    def __dlpack__(self, /, *args: Any, **options: Any) -> object: ...


class _Buffer(Protocol):
    def __buffer__(self, flags: int, /) -> memoryview: ...


class _NumpyScalar(Protocol):
    def __array__(self) -> object: ...


Array = Union[_DLPackArray, _Buffer]
"""Any object that supports DLPack or the buffer protocol, such as a tensor or `bytes`."""

Input = Union[Array, complex, _NumpyScalar, tuple[float, int]]
"""An array, a scalar of Python or NumPy, or a value and its index for `maxloc` and `minloc`."""


class _StandardStream(Protocol):
    def __cuda_stream__(self) -> tuple[int, int]: ...


class _TorchStream(Protocol):
    @property
    def cuda_stream(self) -> int: ...


class _CupyStream(Protocol):
    @property
    def ptr(self) -> int: ...


Stream = Union[_StandardStream, _TorchStream, _CupyStream]
"""A PyTorch or CuPy stream, or any object with a `__cuda_stream__` method."""


def stream_handle(stream: Any) -> int:
    """Returns the raw handle. Plain integers are rejected, since a wrong one crashes the driver."""
    if hasattr(stream, "cuda_stream"):
        return int(stream.cuda_stream)
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    if hasattr(stream, "ptr") and hasattr(stream, "wait_event"):
        return int(stream.ptr)
    raise invalid_argument("stream", f"is of type {type(stream).__name__}, which is not a stream")


def number_kind(value: object) -> type | None:
    """Returns the key of `NUMBERS` that `value` is an instance of, if any."""
    return next((kind for kind in NUMBERS if isinstance(value, kind)), None)


def borrow(array: Any, name: str, stream: int | None, is_new: bool = False) -> _native.Array:
    """Returns the memory of `array`, ready for use on `stream` (None if the rank has no device).

    A scalar gives a read-only array of one element. An array of JAX is read-only too, unless it
    `is_new`, which means that the program has yet to see it.
    """
    numpy = sys.modules.get("numpy")
    try:
        if numpy is not None and isinstance(array, (numpy.ndarray, numpy.generic)):
            if array.dtype.hasobject:
                raise invalid_argument(name, f"of dtype {array.dtype} holds Python objects")
            if isinstance(array, numpy.generic):
                array = numpy.array(array)
                array.flags.writeable = False
            return _native.Array.of_buffer(array, name, _type_name(array.dtype))
        if hasattr(array, "__dlpack__"):
            is_jax = isinstance(array, getattr(sys.modules.get("jax"), "Array", ()))
            # Only a versioned capsule of JAX says that it is read-only, and old versions give none.
            capsule = _capsule(array, stream, is_versioned=not is_jax)
            if is_jax and not is_new:
                return _native.Array.immutable(capsule, name)
            return _native.Array(capsule, name)
        if kind := number_kind(array):
            dtype, format = NUMBERS[kind]
            parts = (array.real, array.imag) if kind is complex else (array,)
            return _native.Array.of_buffer(struct.pack(format, *parts), name, dtype)
    except Error:
        raise
    except struct.error:
        raise invalid_argument(name, "is an integer that does not fit int64") from None
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        described = f"of dtype {array.dtype} " if hasattr(array, "dtype") else ""
        raise invalid_argument(name, f"{described}cannot be used: {error}") from error
    return _borrow_buffer(array, name)


def _borrow_buffer(buffer: Any, name: str) -> _native.Array:
    try:
        return _native.Array.of_buffer(buffer, name)
    except Error:
        raise
    except TypeError:
        wanted = "a scalar, or an array that supports DLPack or the buffer protocol"
        problem = f"is of type {type(buffer).__name__}, but must be {wanted}"
        raise invalid_argument(name, problem) from None
    except (BufferError, ValueError) as error:
        raise invalid_argument(name, f"cannot be used: {error}") from error


def _capsule(array: Any, stream: int | None, is_versioned: bool = True) -> object:
    # torch refuses to export a conjugated view, but exports a negated one with the wrong sign.
    if getattr(array, "is_neg", bool)():
        raise BufferError("it is a negated view, so call `resolve_neg` first")
    options = {}
    if stream is not None and array.__dlpack_device__()[0] not in _HOST_MEMORY:
        options["stream"] = stream or None
    if is_versioned:
        with contextlib.suppress(TypeError):
            return array.__dlpack__(max_version=_DLPACK_VERSION, **options)
    return array.__dlpack__(**options)


@functools.lru_cache(maxsize=256)
def _type_name(dtype: Any) -> str:
    """Names a NumPy dtype. Two have the same name only if they read the same bytes alike."""
    if dtype.names is not None:
        fields = ((name, *dtype.fields[name][:2]) for name in dtype.names)
        listed = ", ".join(f"{name!r}: {_type_name(it)} at {offset}" for name, it, offset in fields)
        return f"{{{listed}}} in {dtype.itemsize} bytes"
    if dtype.subdtype is not None:
        return f"{_type_name(dtype.base)}{list(dtype.shape)}"
    if not dtype.isnative:
        return f"byte-swapped {_type_name(dtype.newbyteorder())}"
    # An explicit byte order would be printed, even if it is this machine's.
    return str(dtype.name if dtype.kind in "biufc" else dtype)
