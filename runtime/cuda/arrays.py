"""Arrays on the device: ours going out and other libraries' coming in, by DLPack or `__cuda_array_interface__`."""

import ctypes
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from graphkiln.base.errors import GraphkilnError
from graphkiln.ir.dtypes import Array, DType, as_dtype
from graphkiln.ir.plan.driver import Driver
from graphkiln.ir.signature import TensorSpec, check_dtype
from graphkiln.ir.text.syntax import format_type
from graphkiln.runtime.cuda.resources import Block
from graphkiln.runtime.memory import address

_DLPACK_ON_GPU = (2, 13)  # CUDA memory, and managed memory.
_DLPACK_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 6: "bool"}
_DEFAULT_STREAMS = (None, 0, 1)  # Ours are ordered with it.
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )

    @classmethod
    def inside(cls, capsule: object) -> "_DLTensor":
        return cls.from_address(_capsule_pointer(capsule, b"dltensor"))


@dataclass
class Lease:
    """A block that an output lives in. It is used again once the output and all views of it are gone."""

    block: Block
    on_other_stream: bool = False  # Then work that reads it may still be waiting there.


class DeviceArray:
    """An output that stayed on the GPU. Pass it to another model, or to a library's `from_dlpack` or `asarray`."""

    def __init__(self, driver: Driver, lease: Lease, shape: tuple[int, ...], dtype: DType) -> None:
        self._driver, self._lease = driver, lease
        self.shape, self.dtype, self.address = shape, dtype, lease.block.address

    def numpy(self) -> Array:
        """A copy on the host."""
        array = np.empty(self.shape, self.dtype)
        with self._driver.active():
            self._driver.download(address(array), self.address, array.nbytes, 0)
            self._driver.synchronize(0)
        return array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        raise TypeError("this array is on the GPU; use its numpy() for a copy on the host")

    def __copy__(self) -> "DeviceArray":
        return self  # Its memory is recycled when this object dies, so there must be no second one.

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        self._lease.on_other_stream = True  # This protocol does not say where the array will be used.
        return {**self._interface(self.dtype), "strides": None, "stream": None}

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._driver.dlpack_device

    def __dlpack__(
        self, *, stream: int | None = None, dl_device: Any = None, copy: bool | None = None, **_: Any
    ) -> Any:
        """NumPy makes the capsule, and keeps this array alive for it. It never reads the memory."""
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("a graphkiln array is exported only in place; use its numpy() for a copy on the host")
        self._lease.on_other_stream |= stream not in _DEFAULT_STREAMS
        interface = self._interface(np.dtype(f"u{self.dtype.itemsize}"))
        interface["data"] = self.address, False  # Even if it is empty, or NumPy would allocate.
        capsule = np.asarray(SimpleNamespace(__array_interface__=interface, owner=self)).__dlpack__()
        tensor = _DLTensor.inside(capsule)
        tensor.device_type, tensor.device_id = self.__dlpack_device__()
        tensor.code = next(code for code, kind in _DLPACK_KINDS.items() if self.dtype.name.startswith(kind))
        return capsule

    def __repr__(self) -> str:
        return f"<DeviceArray {format_type(self.dtype, self.shape)}>"

    def _interface(self, dtype: DType) -> dict[str, Any]:
        start = self.address if math.prod(self.shape) else 0
        return {"version": 3, "shape": self.shape, "typestr": dtype.str, "data": (start, False)}


class DeviceMemory:
    """State on a GPU."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver

    def zeros(self, name: str, shape: tuple[int, ...], dtype: DType) -> DeviceArray:
        with self._driver.active():
            block = Block(self._driver, math.prod(shape) * dtype.itemsize, f"state {name!r}")
            if block.nbytes:
                self._driver.clear(block.address, block.nbytes, 0)
                self._driver.synchronize(0)
        return DeviceArray(self._driver, Lease(block), shape, dtype)

    def pool(self, name: str, shape: tuple[int, ...], dtype: DType, bands: int) -> DeviceArray:
        return self.zeros(name, shape, dtype)

    def check_room(self, nbytes: int) -> None:
        """What a GPU allocates, it has."""

    def copy_rows(self, target: DeviceArray, to: int, source: DeviceArray, start: int, bands: int, count: int) -> None:
        row = math.prod(target.shape[2:]) * target.dtype.itemsize
        with self._driver.active():
            for band in range(bands if count else 0):
                into, out_of = (x.address + (band * x.shape[1] + at) * row for x, at in ((target, to), (source, start)))
                self._driver.copy(into, out_of, count * row, 0)
            self._driver.synchronize(0)

    def copy_of(self, name: str, array: Array) -> DeviceArray:
        copy = self.zeros(name, array.shape, array.dtype)
        self._upload(copy, np.ascontiguousarray(array))
        return copy

    def on_host(self, array: DeviceArray) -> Array:
        return array.numpy()

    @contextmanager
    def editing(self, array: DeviceArray) -> Iterator[Array]:
        copy = array.numpy()
        yield copy
        self._upload(array, copy)

    def _upload(self, target: DeviceArray, source: Array) -> None:
        with self._driver.active():
            self._driver.upload(target.address, address(source), source.nbytes, 0)
            self._driver.synchronize(0)


@dataclass(frozen=True)
class Borrowed:
    """An input that is already on the device."""

    address: int
    shape: tuple[int, ...]
    owner: object  # Keeps the memory alive.


def borrow(driver: Driver, spec: TensorSpec, value: Any, stream: int) -> Borrowed | None:
    """None if `value` is not on a GPU. Work on `stream` will see whatever its producer has queued for it."""
    if isinstance(value, np.ndarray):
        return None
    try:
        if isinstance(value, DeviceArray):
            found, dtype, strides = Borrowed(value.address, value.shape, value), value.dtype, None
        elif hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] in _DLPACK_ON_GPU:
            found, dtype, strides = _from_dlpack(value.__dlpack__(stream=stream))
        elif hasattr(value, "__cuda_array_interface__"):
            found, dtype, strides = _from_interface(driver, value)
        else:
            return None
    except (BufferError, RuntimeError, TypeError, ValueError, KeyError, GraphkilnError) as error:
        raise GraphkilnError(f"input {spec.name!r} cannot be shared: {error}") from None
    check_dtype(spec, dtype)
    if math.prod(found.shape):
        dense = [math.prod(found.shape[axis + 1 :]) * dtype.itemsize for axis in range(len(found.shape))]
        if any(n > 1 and a != b for n, a, b in zip(found.shape, strides or dense, dense, strict=True)):
            raise GraphkilnError(f"input {spec.name!r} is on the GPU but is not contiguous; make a contiguous copy")
        if not driver.owns(found.address):
            raise GraphkilnError(f"input {spec.name!r} is on another device than the model; move it first")
    return found


def _from_dlpack(capsule: object) -> tuple[Borrowed, DType, list[int] | None]:
    """The capsule is left unconsumed, so dropping it releases the producer's array."""
    tensor = _DLTensor.inside(capsule)
    kind = _DLPACK_KINDS.get(tensor.code, "unknown")
    dtype = as_dtype(kind if kind == "bool" else f"{kind}{tensor.bits}")
    strides = [step * dtype.itemsize for step in tensor.strides[: tensor.ndim]] if tensor.strides else None
    return Borrowed(tensor.data + tensor.byte_offset, tuple(tensor.shape[: tensor.ndim]), capsule), dtype, strides


def _from_interface(driver: Driver, value: Any) -> tuple[Borrowed, DType, list[int] | None]:
    interface = value.__cuda_array_interface__
    if interface.get("stream") not in _DEFAULT_STREAMS:
        driver.synchronize(interface["stream"])
    shape, strides = tuple(interface["shape"]), interface.get("strides")
    if not np.dtype(interface["typestr"]).isnative or (strides is not None and len(strides) != len(shape)):
        raise ValueError("its bytes are swapped, or its strides do not match its shape")
    return Borrowed(interface["data"][0], shape, value), as_dtype(interface["typestr"]), strides
