"""PyTorch's tensors: their dtypes, their order in memory, and that memory as NumPy arrays."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import optimization_hint

from graphkiln.base.errors import GraphkilnError
from graphkiln.ir.dtypes import Array, DType, as_dtype


def dtype_of(dtype: torch.dtype) -> DType:
    """Of a complex type, that of its parts."""
    return as_dtype(str(dtype.to_real()).removeprefix("torch."))


def check_tensor(name: str, x: torch.Tensor) -> None:
    if x.device.type not in ("cpu", "cuda"):
        raise GraphkilnError(f"{name} is on the device {x.device}, but graphkiln takes CPU and CUDA tensors only")
    if x.layout != torch.strided or x.is_nested or hasattr(x, "__tensor_flatten__"):
        raise GraphkilnError(f"{name} is sparse, nested or a wrapper of other tensors; pass a plain dense one")


def gpu_among(values: Iterable[object]) -> torch.device | None:
    """The GPU that any of the tensors are on."""
    gpus = {x.device for x in values if isinstance(x, torch.Tensor) and x.device.type == "cuda"}
    if len(gpus) > 1:
        raise GraphkilnError(
            f"the graph has tensors on {' and '.join(sorted(map(str, gpus)))}, but a model runs on one GPU; compile"
            " each GPU's part on its own"
        )
    return next(iter(gpus), None)


def as_real(x: torch.Tensor) -> torch.Tensor:
    """One whose memory holds its values as they are. A complex tensor gains a last axis of 2."""
    return (torch.view_as_real(x.resolve_conj()) if x.is_complex() else x).detach().resolve_neg()


def as_array(x: torch.Tensor) -> Array:
    """The memory of `as_real(x)`, or from a GPU a copy. `x.numpy()` would stop `x` from ever being resized."""
    x = as_real(x).cpu()
    if x.dtype is torch.bfloat16:
        return np.from_dlpack(x.view(torch.int16)).view(as_dtype("bfloat16"))
    return np.from_dlpack(x)


def from_array(array: Any, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """The inverse of `as_array`, also for an array on a GPU. It is copied only if `device` is not where it lies."""
    if not isinstance(array, np.ndarray):
        x = torch.from_dlpack(array)
    elif dtype is torch.bfloat16:
        x = torch.from_numpy(array.view(np.int16)).view(dtype)
    else:
        x = torch.from_numpy(array)
    if dtype.is_complex:
        x = torch.view_as_complex(x) if x.numel() else x.new_empty(x.shape[:-1], dtype=dtype)
    return x.to(device)


def memory_order(x: torch.Tensor) -> list[int]:
    """The axes from the outermost in memory to the innermost. Those that take no step keep their places."""
    sizes, strides = _hints(x.shape), _hints(x.stride())
    stepping = [axis for axis in range(x.ndim) if sizes[axis] != 1 and strides[axis]]
    ordered = iter(sorted(stepping, key=lambda axis: -strides[axis]))
    return [next(ordered) if axis in stepping else axis for axis in range(x.ndim)]


def inverse(order: list[int]) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]


def is_dense(x: torch.Tensor) -> bool:
    """Whether its elements fill a stretch of memory, each once."""
    sizes, strides, step = _hints(x.shape), _hints(x.stride()), 1
    for axis in reversed(memory_order(x)):
        if sizes[axis] != 1 and strides[axis] != step:
            return False
        step *= sizes[axis]
    return True


def extent(x: torch.Tensor) -> range:
    """The addresses from its first byte to its last."""
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    nbytes = (last + 1) * x.element_size() if x.numel() else 0
    return range(x.data_ptr(), x.data_ptr() + nbytes)


def _hints(numbers: Any) -> list[int]:
    """A symbol stands at its value in the traced call. That adds no guard."""
    return [optimization_hint(number, fallback=2) for number in numbers]
