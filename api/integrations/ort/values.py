"""`OrtValue` and `IOBinding`'s bookkeeping, on the CPU. onnxruntime's own values are taken too."""

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphkiln.base.errors import GraphkilnError
from graphkiln.integrations.ort import peer, settings

Array = NDArray[Any]

_TYPES = (  # ONNX's number, onnxruntime's name and NumPy's.
    (1, "float", "float32"),
    (2, "uint8", "uint8"),
    (3, "int8", "int8"),
    (4, "uint16", "uint16"),
    (5, "int16", "int16"),
    (6, "int32", "int32"),
    (7, "int64", "int64"),
    (9, "bool", "bool"),
    (10, "float16", "float16"),
    (11, "double", "float64"),
    (12, "uint32", "uint32"),
    (13, "uint64", "uint64"),
    (16, "bfloat16", "bfloat16"),
)
DTYPE_NAMES = {f"tensor({name})": dtype for _, name, dtype in _TYPES}
_BY_NUMBER = {number: dtype for number, _, dtype in _TYPES}
_BY_DTYPE = {dtype: (number, f"tensor({name})") for number, name, dtype in _TYPES}


class OrtValue:
    """A tensor on the CPU. It shares the memory of the array that it was made from."""

    def __init__(self, array: Array) -> None:
        if array.dtype.name not in _BY_DTYPE:
            raise GraphkilnError(f"an OrtValue cannot hold {array.dtype}")
        self._array = array

    @classmethod
    def ortvalue_from_numpy(cls, numpy_obj: Array, device_type: str = "cpu", device_id: int = 0) -> "OrtValue":
        require_cpu(device_type)
        return cls(np.asarray(numpy_obj, order="C"))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Array, onnx_element_type: int) -> "OrtValue":
        return cls(data.view(_dtype_of(onnx_element_type)))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0
    ) -> "OrtValue":
        require_cpu(device_type)
        return cls(np.zeros(shape, _dtype_of(element_type)))

    @classmethod
    def from_dlpack(cls, data: Any) -> "OrtValue":
        return cls.ortvalue_from_numpy(np.from_dlpack(data))

    def numpy(self) -> Array:
        return self._array

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def element_type(self) -> int:
        return _BY_DTYPE[self._array.dtype.name][0]

    def data_type(self) -> str:
        return _BY_DTYPE[self._array.dtype.name][1]

    def data_ptr(self) -> int:
        return self._array.ctypes.data

    def tensor_size_in_bytes(self) -> int:
        return self._array.nbytes

    def device_name(self) -> str:
        return "cpu"

    def has_value(self) -> bool:
        return True

    def is_tensor(self) -> bool:
        return True

    def is_sparse_tensor(self) -> bool:
        return False

    def is_tensor_sequence(self) -> bool:
        return False

    def update_inplace(self, data: Any) -> None:
        array = data if isinstance(data, np.ndarray) else data.numpy()
        if (array.size, array.dtype) != (self._array.size, self._array.dtype):
            raise GraphkilnError(f"the OrtValue holds {_type_of(self._array)}, and cannot take {_type_of(array)}")
        self._array[...] = array.reshape(self._array.shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self._array, dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self._array.__dlpack_device__()

    def for_onnxruntime(self) -> Any:
        return peer.real().OrtValue.ortvalue_from_numpy(self._array)


class Bindings:
    """What is bound to a session's inputs and outputs. An input is read at each run, where it lies."""

    def __init__(self) -> None:
        self.feeds: dict[str, Any] = {}
        self.targets: dict[str, Any] = {}  # An OrtValue, or None if each run allocates the output.
        self._results: dict[str, Array] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        self.feeds[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: Any) -> None:
        self.feeds[name] = ortvalue

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        require_cpu(device_type)
        self.feeds[name] = _array_at(buffer_ptr, element_type, shape)

    def bind_ortvalue_output(self, name: str, ortvalue: Any) -> None:
        require_cpu(ortvalue.device_name())
        self.targets[name] = ortvalue

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        require_cpu(device_type)
        if buffer_ptr is None:
            self.targets[name] = None
        elif element_type is None or shape is None:
            raise ValueError("an output that is bound to memory needs an `element_type` and a `shape`")
        else:
            self.targets[name] = OrtValue(_array_at(buffer_ptr, element_type, shape))

    def clear_binding_inputs(self) -> None:
        self.feeds = {}

    def clear_binding_outputs(self) -> None:
        self.targets, self._results = {}, {}

    def synchronize_inputs(self) -> None:
        """The CPU has nothing to wait for."""

    def synchronize_outputs(self) -> None:
        """The CPU has nothing to wait for."""

    def get_outputs(self) -> list[Any]:
        return [target or as_value(self._result(name)) for name, target in self.targets.items()]

    def copy_outputs_to_cpu(self) -> list[Array]:
        return [np.array(target.numpy() if target else self._result(name)) for name, target in self.targets.items()]

    def receive(self, results: Sequence[Array]) -> None:
        """Takes a run's outputs, in the order of `targets`. If one does not fit, none is written."""
        named = dict(zip(self.targets, results, strict=True))
        bound = {name: _array_at(x.data_ptr(), x.element_type(), x.shape()) for name, x in self.targets.items() if x}
        for name, memory in bound.items():
            if _type_of(memory) != _type_of(named[name]):
                raise GraphkilnError(f"output {name!r} is {_type_of(named[name])}, but is bound to {_type_of(memory)}")
        for name, memory in bound.items():
            memory[...] = named.pop(name)
        self._results = named

    def _result(self, name: str) -> Array:
        if name not in self._results:
            raise GraphkilnError(f"output {name!r} has no value yet; call run_with_iobinding first")
        return self._results[name]


def as_value(array: Array) -> Any:
    """An instance of the `OrtValue` that the application has imported."""
    real = peer.real() if settings.current.installed else None
    if real is None:
        return OrtValue(array)
    # It must own its memory: what its `numpy()` returns would not keep `array` alive.
    value = real.OrtValue.ortvalue_from_shape_and_type(array.shape, array.dtype)
    _array_at(value.data_ptr(), array.dtype, array.shape)[...] = array
    return value


def require_cpu(device_type: str) -> None:
    if device_type.lower() != "cpu":
        raise GraphkilnError(f"graphkiln's sessions take values on the CPU, not on {device_type!r}")


def _array_at(address: int, element_type: Any, shape: Sequence[int]) -> Array:
    dtype = _dtype_of(element_type)
    if not (nbytes := math.prod(shape) * dtype.itemsize):
        return np.empty(shape, dtype)
    if not address:
        raise GraphkilnError("a tensor cannot be bound to a null pointer")
    return np.frombuffer(memoryview((ctypes.c_byte * nbytes).from_address(address)), dtype).reshape(shape)


def _dtype_of(element_type: Any) -> np.dtype[Any]:
    """Of one of ONNX's numbers, or of whatever NumPy takes."""
    import ml_dtypes  # noqa: F401 (it gives NumPy the name bfloat16)

    if isinstance(element_type, int) and element_type not in _BY_NUMBER:
        raise GraphkilnError(f"ONNX's element type {element_type} is not supported")
    return np.dtype(_BY_NUMBER[element_type] if isinstance(element_type, int) else element_type)


def _type_of(array: Array) -> str:
    return f"{array.dtype}{list(array.shape)}"
