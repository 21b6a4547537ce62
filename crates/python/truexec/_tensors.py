"""Passes tensors between truexec and NumPy, PyTorch or CuPy. It never imports the last two."""

import sys
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from truexec import _native

_DLPACK_CUDA = (2, 13)


def is_on_gpu(tensor: Any) -> bool:
    return hasattr(tensor, "__dlpack_device__") and tensor.__dlpack_device__()[0] in _DLPACK_CUDA


def _library(tensor: Any) -> str:
    roots = [kind.__module__.partition(".")[0] for kind in type(tensor).__mro__]
    return next((root for root in roots if root in ("torch", "cupy")), roots[0])


def _gpu_of(tensor: Any) -> AbstractContextManager[object]:
    """Makes the tensor's GPU its library's current one. PyTorch exports tensors from no other."""
    match _library(tensor):
        case "torch":
            return sys.modules["torch"].cuda.device(tensor.device)
        case "cupy":
            return tensor.device
        case _:
            return nullcontext()


def _capsule(tensor: Any) -> object:
    if _library(tensor) == "torch":
        tensor = tensor.detach() if tensor.is_cuda else tensor.detach().contiguous()
    elif isinstance(tensor, np.ndarray) or not hasattr(tensor, "__dlpack__"):
        array = np.asarray(tensor)
        # This copies only what DLPack cannot describe.
        tensor = np.require(array, array.dtype.newbyteorder("="), ["C", "ALIGNED", "WRITEABLE"])
    if not is_on_gpu(tensor):
        return tensor.__dlpack__()
    with _gpu_of(tensor):
        # The inference is queued on the caller's own stream, so the producer has nothing to wait for.
        return tensor.__dlpack__(stream=-1)


def borrow(tensors: Mapping[str, Any] | None) -> list[_native.Borrowed]:
    if not isinstance(tensors, Mapping | None):
        raise TypeError(f"tensors are given by name, as in {{'x': array}}, not as {type(tensors).__name__}")
    borrowed = []
    for name, tensor in (tensors or {}).items():
        try:
            borrowed.append(_native.Borrowed(name, _capsule(tensor)))
        except BufferError as error:
            raise TypeError(f"`{name}` is not a tensor of numbers: {error}") from error
    return borrowed


def to_numpy(arrays: Iterable[tuple[str, str, list[int], bytearray]]) -> dict[str, Any]:
    return {name: np.frombuffer(data, dtype).reshape(shape) for name, dtype, shape, data in arrays}


def empty_beside(example: Any, dtype: str, shape: list[int]) -> Any:
    """A new tensor of the same library as `example`, on the same GPU."""
    match _library(example):
        case "torch":
            return example.new_empty(shape, dtype=getattr(sys.modules["torch"], dtype))
        case "cupy":
            with example.device:
                return sys.modules["cupy"].empty(shape, dtype)
        case other:
            raise TypeError(f"truexec cannot make tensors of {other}; pass them in `outputs`")


def to_host(tensor: Any) -> Any:
    match _library(tensor) if is_on_gpu(tensor) else None:
        case None:
            return tensor
        case "torch":
            return tensor.detach().cpu()
        case "cupy":
            return tensor.get()
        case other:
            raise TypeError(
                f"this model needs its inputs on the host, and truexec cannot copy tensors of {other}"
            )


def copy_beside(example: Any, array: Any) -> Any:
    """`array` as a tensor of PyTorch or CuPy, like `example`, on the same GPU."""
    if _library(example) == "torch":
        return sys.modules["torch"].as_tensor(array, device=example.device)
    with example.device:
        return sys.modules["cupy"].asarray(array)


def current_stream(example: Any) -> int:
    """The stream that the library of `example` queues its work on."""
    match _library(example):
        case "torch":
            return int(sys.modules["torch"].cuda.current_stream(example.device).cuda_stream)
        case "cupy":
            with example.device:
                return int(sys.modules["cupy"].cuda.get_current_stream().ptr)
        case _:
            return 0
