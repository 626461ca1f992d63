"""The Driver protocol over NVIDIA's driver, through `cuda-bindings`."""

import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from graphkiln.base.errors import GraphkilnError
from graphkiln.ir.plan.driver import Arguments, Image
from graphkiln.ir.plan.target import SHARED_KB
from graphkiln.runtime.memory import address

_DLPACK_CUDA = 2
_DEFAULT_SHARED_BYTES = 48 << 10  # A kernel must ask for more than this.


class _OutOfMemoryError(GraphkilnError):
    pass


def _call(name: str, *args: Any) -> Any:
    try:
        status, *results = getattr(cu, name)(*args)
    except RuntimeError as error:
        if name == "cuInit":
            raise
        raise GraphkilnError(f"the NVIDIA driver lacks {name} ({error}); update it") from None
    if status != cu.CUresult.CUDA_SUCCESS:
        kind = _OutOfMemoryError if status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY else GraphkilnError
        raise kind(f"the NVIDIA driver's {name} failed with {status.name}")
    return results[0] if len(results) == 1 else results


@dataclass(frozen=True)
class _LoadedKernel:
    module: Any
    handle: Any
    threads: int
    shared_bytes: int


class CudaDriver:
    def __init__(self, ordinal: int) -> None:
        advice = "use device='cpu', or 'cuda-sim' to run the GPU plan without one"
        try:
            _call("cuInit", 0)
            count = _call("cuDeviceGetCount")
        except GraphkilnError as error:
            raise GraphkilnError(f"no NVIDIA GPU is available ({error}); check `nvidia-smi`, or {advice}") from None
        except (RuntimeError, OSError):
            raise GraphkilnError(
                f"no NVIDIA driver is installed, so there is no GPU; install one, or {advice}"
            ) from None
        if ordinal >= count:
            raise GraphkilnError(f"there is no GPU {ordinal}: this process can see {count}")
        device = _call("cuDeviceGet", ordinal)
        major, minor, self.multiprocessors = (
            _call("cuDeviceGetAttribute", getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), device)
            for name in ("COMPUTE_CAPABILITY_MAJOR", "COMPUTE_CAPABILITY_MINOR", "MULTIPROCESSOR_COUNT")
        )
        self.arch: int = 10 * major + minor
        self.dlpack_device = _DLPACK_CUDA, ordinal
        self._capturing = threading.Lock()  # Synchronising the context would fail, and spoil the capture.
        self._context = _call("cuDevicePrimaryCtxRetain", device)  # The one that PyTorch and CuPy use.

    @contextmanager
    def active(self) -> Iterator[None]:
        _call("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            _call("cuCtxPopCurrent")

    def free_bytes(self) -> int:
        return int(_call("cuMemGetInfo")[0])

    def allocate(self, nbytes: int) -> int | None:
        try:
            return int(_call("cuMemAlloc", nbytes)) if nbytes <= sys.maxsize else None
        except _OutOfMemoryError:
            return None

    def free(self, address: int) -> None:
        _call("cuMemFree", address)

    def owns(self, address: int) -> bool:
        status, ordinal = cu.cuPointerGetAttribute(cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address)
        return bool(status == cu.CUresult.CUDA_SUCCESS and ordinal == self.dlpack_device[1])

    def create_stream(self) -> int:
        """It is ordered with the default stream, on which other libraries make and use most arrays."""
        return int(_call("cuStreamCreate", int(cu.CUstream_flags.CU_STREAM_DEFAULT)))

    def destroy_stream(self, stream: int) -> None:
        _call("cuStreamDestroy", stream)

    def synchronize(self, stream: int | None) -> None:
        if stream is not None:
            _call("cuStreamSynchronize", stream)
            return
        with self._capturing:
            _call("cuCtxSynchronize")

    def upload(self, target: int, source: int, nbytes: int, stream: int) -> None:
        _call("cuMemcpyHtoDAsync", target, source, nbytes, stream)  # It stages pageable memory before it returns.

    def download(self, target: int, source: int, nbytes: int, stream: int) -> None:
        _call("cuMemcpyDtoHAsync", target, source, nbytes, stream)

    def copy(self, target: int, source: int, nbytes: int, stream: int) -> None:
        _call("cuMemcpyDtoDAsync", target, source, nbytes, stream)

    def clear(self, target: int, nbytes: int, stream: int) -> None:
        _call("cuMemsetD8Async", target, 0, nbytes, stream)

    def load(self, image: Image) -> _LoadedKernel:
        if image.shared_bytes > 1024 * SHARED_KB[self.arch]:
            raise GraphkilnError(
                f"kernel {image.name} needs {image.shared_bytes} bytes of shared memory, too many for this GPU"
            )
        try:
            module = _call("cuModuleLoadData", image.code)
        except GraphkilnError as error:
            advice = "the driver may be older than this Triton's CUDA toolkit; update it, or install triton 3.6"
            raise GraphkilnError(f"{error}: {advice}") from None
        handle = _call("cuModuleGetFunction", module, image.name.encode())
        if image.shared_bytes > _DEFAULT_SHARED_BYTES:
            limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            _call("cuFuncSetAttribute", handle, limit, image.shared_bytes)
        return _LoadedKernel(module, handle, image.threads, image.shared_bytes)

    def unload(self, function: _LoadedKernel) -> None:
        _call("cuModuleUnload", function.module)

    def launch(self, function: _LoadedKernel, programs: int, arguments: Arguments, stream: int) -> None:
        words = np.array(arguments.words(), np.int64)
        pointers = address(words) + 8 * np.arange(len(words), dtype=np.int64)
        grid, block = (programs, 1, 1), (function.threads, 1, 1)
        _call("cuLaunchKernel", function.handle, *grid, *block, function.shared_bytes, stream, address(pointers), 0)

    def capture(self, launches: Sequence[tuple[_LoadedKernel, int, Arguments]]) -> Any:
        """On a stream of its own, and in the relaxed mode, so that other threads can go on launching."""
        stream = int(_call("cuStreamCreate", int(cu.CUstream_flags.CU_STREAM_NON_BLOCKING)))
        self._capturing.acquire()
        try:
            _call("cuStreamBeginCapture", stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
            try:
                for launch in launches:
                    self.launch(*launch, stream)
            finally:
                graph = _call("cuStreamEndCapture", stream)
        finally:
            self._capturing.release()
            self.destroy_stream(stream)
        try:
            return _call("cuGraphInstantiate", graph, 0)
        finally:
            _call("cuGraphDestroy", graph)

    def replay(self, graph: Any, stream: int) -> None:
        _call("cuGraphLaunch", graph, stream)

    def destroy_graph(self, graph: Any) -> None:
        _call("cuGraphExecDestroy", graph)

    def record(self, stream: int) -> Any:
        event = _call("cuEventCreate", 0)
        _call("cuEventRecord", event, stream)
        return event

    def elapsed_ms(self, start: Any, end: Any) -> float:
        _call("cuEventSynchronize", end)
        elapsed = float(_call("cuEventElapsedTime", start, end))
        for event in (start, end):
            _call("cuEventDestroy", event)
        return elapsed
