"""PyTorch's tensors: their dtypes, their order in memory, and that memory as NumPy arrays."""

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
    if x.device.type != "cpu":
        raise GraphkilnError(
            f"{name} is on the device {x.device}, but graphkiln takes PyTorch's CPU tensors only; for a GPU, export"
            " the model on the CPU and use gk.compile(program, device='cuda')"
        )
    if x.layout != torch.strided or x.is_nested or hasattr(x, "__tensor_flatten__"):
        raise GraphkilnError(f"{name} is sparse, nested or a wrapper of other tensors; pass a plain dense one")


def as_array(x: torch.Tensor) -> Array:
    """The same memory. A complex tensor gains a last axis of 2. `x.numpy()` would stop `x` from ever being resized."""
    if x.is_complex():
        x = torch.view_as_real(x.resolve_conj())
    x = x.detach().resolve_neg()
    if x.dtype is torch.bfloat16:
        return np.from_dlpack(x.view(torch.int16)).view(as_dtype("bfloat16"))
    return np.from_dlpack(x)


def from_array(array: Array, dtype: torch.dtype) -> torch.Tensor:
    """The inverse of `as_array`."""
    if dtype is torch.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(dtype)
    if not dtype.is_complex:
        return torch.from_numpy(array)
    return torch.view_as_complex(torch.from_numpy(array)) if array.size else torch.empty(array.shape[:-1], dtype=dtype)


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
    return range(x.data_ptr(), x.data_ptr() + (last + 1) * x.element_size() * bool(x.numel()))


def _hints(numbers: Any) -> list[int]:
    """A symbol stands at its value in the traced call. That adds no guard."""
    return [optimization_hint(number, fallback=2) for number in numbers]
