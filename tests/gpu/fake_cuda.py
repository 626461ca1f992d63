"""A fake libcuda.so.1, so that the real driver class can run without a GPU.

It records every call, holds each to the driver API's rules, and runs launches in the simulator. A launch's parameters
are read as the driver would read them: as many, and as wide, as the kernel's PTX declares.
"""

import ctypes
import inspect
import re
import subprocess
import traceback
from ctypes import c_char_p, c_float, c_int, c_uint32, c_uint64, c_void_p
from pathlib import Path

from graphkiln.backends.gpu.simulator import Simulator
from graphkiln.ir.plan.driver import Arguments, Image, Span

SHIM = """
void *(*resolve)(const char *);
int cuGetProcAddress_v2(const char *name, void **function, int version, long flags, int *status) {
    *function = resolve(name);
    return 0;
}
"""
NO_DEVICE, INVALID_VALUE, OUT_OF_MEMORY, UNKNOWN = 100, 1, 2, 999
DECLARED = {"length": ("u64", ""), "length32": ("u32", "")}
NEED_NO_CONTEXT = re.compile("cuInit|cuDevice|cuCtxPush")


def put(address, value, kind=c_uint64):
    kind.from_address(address).value = value


class FakeCuda:
    """Each method named for a driver function takes its arguments as words; those annotated `int` are 32 bits wide."""

    def __init__(self, folder, gpus=2):
        library = Path(folder, "libcuda.so.1")
        subprocess.run(
            ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", library, "-xc", "-"],
            input=SHIM.encode(),
            check=True,
        )
        self.gpus, self.device, self.calls, self.complaints = gpus, Simulator(capacity=1 << 30), [], []
        self.kernels, self.live, self.capturing, self.depth = {}, {}, {}, 0
        self._callbacks = {name: self._callback(name) for name in dir(self) if name.startswith("cu")}
        self._resolve = ctypes.CFUNCTYPE(c_void_p, c_char_p)(
            lambda name: ctypes.cast(self._callbacks.get(name.decode()), c_void_p).value
        )
        c_void_p.in_dll(ctypes.CDLL(library), "resolve").value = ctypes.cast(self._resolve, c_void_p).value

    def teach(self, source, ptx):
        self.kernels[source.name] = source, ptx

    def _callback(self, name):
        method = getattr(self, name)
        types = [c_int if p.annotation is int else c_uint64 for p in inspect.signature(method).parameters.values()]

        def call(*args):
            self.calls.append(name)
            try:
                assert self.depth or NEED_NO_CONTEXT.match(name), "no context is current"
                return method(*args) or 0
            except Exception:
                self.complaints.append(f"{name}: {traceback.format_exc()}")
                return UNKNOWN

        return ctypes.CFUNCTYPE(c_int, *types)(call)

    def _create(self, out, kind, value=None):
        handle = 0x1000 + 16 * len(self.calls)
        self.live[handle] = kind, value
        put(out, handle)

    def _get(self, handle, kind, destroy=False):
        if kind == "stream" and handle == 0:
            return None
        found, value = self.live.pop(handle) if destroy else self.live[handle]
        assert found == kind
        return value

    def cuInit(self, flags: int):
        return 0 if self.gpus else NO_DEVICE

    def cuDeviceGetCount(self, out):
        put(out, self.gpus, c_int)

    def cuDeviceGet(self, out, ordinal: int):
        put(out, ordinal, c_int)

    def cuDeviceGetAttribute(self, out, attribute: int, device: int):
        put(out, {75: 9 if device == 0 else 7, 76: 0, 16: 132}[attribute], c_int)

    def cuDevicePrimaryCtxRetain(self, out, device: int):
        put(out, 0xC0)

    def cuCtxPushCurrent(self, context):
        assert context == 0xC0
        self.depth += 1

    def cuCtxPopCurrent(self, out):
        self.depth -= 1
        put(out, 0xC0)

    def cuCtxSynchronize(self):
        pass

    def cuMemGetInfo(self, free, total):
        put(free, self.device.free_bytes())
        put(total, 1 << 30)

    def cuMemAlloc(self, out, nbytes):
        assert nbytes
        if (address := self.device.allocate(nbytes)) is None:
            return OUT_OF_MEMORY
        put(out, address)
        return 0

    def cuMemFree(self, address):
        self.device.free(address)

    def cuPointerGetAttribute(self, out, attribute: int, address):
        assert attribute == 9
        put(out, 0, c_int)
        return 0 if self.device.owns(address) else INVALID_VALUE

    def cuMemcpyHtoDAsync(self, target, source, nbytes, stream):
        self.device.upload(target, source, nbytes, self._get(stream, "stream"))

    def cuMemcpyDtoHAsync(self, target, source, nbytes, stream):
        self.device.download(target, source, nbytes, self._get(stream, "stream"))

    def cuMemcpyDtoDAsync(self, target, source, nbytes, stream):
        self.device.copy(target, source, nbytes, self._get(stream, "stream"))

    def cuMemsetD8Async(self, target, value: int, nbytes, stream):
        assert value & 0xFF == 0
        self.device.clear(target, nbytes, self._get(stream, "stream"))

    def cuStreamCreate(self, out, flags: int):
        self._create(out, "stream")

    def cuStreamDestroy(self, stream):
        assert stream not in self.capturing
        self._get(stream, "stream", destroy=True)

    def cuStreamSynchronize(self, stream):
        self._get(stream, "stream")

    def cuModuleLoadData(self, out, image):
        assert ctypes.string_at(image, 4) == b"\x7fELF"
        self._create(out, "module")

    def cuModuleUnload(self, module):
        self._get(module, "module", destroy=True)
        self.live = {
            h: (kind, value)
            for h, (kind, value) in self.live.items()
            if kind != "function" or value["module"] != module
        }

    def cuModuleGetFunction(self, out, module, name):
        self._get(module, "module")
        source, ptx = self.kernels[ctypes.string_at(name).decode()]
        body = self.device.load(Image(source.name, source.params, 0, 0, source.text.encode()))
        self._create(
            out, "function", {"module": module, "source": source, "ptx": ptx, "body": body, "shared": 48 << 10}
        )

    def cuFuncSetAttribute(self, function, attribute: int, value: int):
        assert attribute == 8
        self._get(function, "function")["shared"] = value

    def cuLaunchKernel(
        self, handle, gx: int, gy: int, gz: int, bx: int, by: int, bz: int, shared: int, stream, params, extra
    ):
        function = self._get(handle, "function")
        ptx, source = function["ptx"], function["source"]
        assert (gx > 0, gy, gz, by, bz, extra) == (True, 1, 1, 1, 1, 0)
        assert bx == int(re.search(r"\.reqntid (\d+)", ptx)[1])
        assert int(re.search(r"(\d+) bytes of shared", ptx)[1]) == shared <= function["shared"]
        declared = re.findall(r"\.param \.(\w+)( \.ptr)?", ptx.partition(".entry")[2].partition(")")[0])
        places = zip(declared, (c_uint64 * len(declared)).from_address(params), strict=True)
        words = [{"u32": c_uint32, "u64": c_uint64}[width].from_address(place).value for (width, _), place in places]
        assert declared == [DECLARED.get(param, ("u64", " .ptr")) for param in source.params] + [("u64", " .ptr")] * 4
        assert words[-2:] == [0, 0]
        spans = [self._rest_of_block(word) for word, (_, pointer) in zip(words[:-2], declared, strict=False) if pointer]
        lengths = [word for word, (_, pointer) in zip(words, declared, strict=True) if not pointer]
        launch = function["body"], gx, Arguments(spans[:-3], spans[-3], lengths, *spans[-2:])
        if stream in self.capturing:
            self.capturing[stream].append(launch)
        else:
            self.device.launch(*launch, self._get(stream, "stream"))

    def _rest_of_block(self, address):
        ends = (start + block.nbytes for start, block in self.device._blocks.items() if start <= address)
        return Span(address, max(max(ends) - address, 0))

    def cuStreamBeginCapture(self, stream, mode: int):
        assert stream, "the default stream cannot be captured"
        self.capturing[stream] = []

    def cuStreamEndCapture(self, stream, out):
        self._create(out, "graph", self.capturing.pop(stream))

    def cuGraphInstantiateWithFlags(self, out, graph, flags):
        self._create(out, "executable graph", self._get(graph, "graph"))

    def cuGraphDestroy(self, graph):
        self._get(graph, "graph", destroy=True)

    def cuGraphExecDestroy(self, graph):
        self._get(graph, "executable graph", destroy=True)

    def cuGraphLaunch(self, graph, stream):
        self.device.replay(self._get(graph, "executable graph"), self._get(stream, "stream"))

    def cuEventCreate(self, out, flags: int):
        self._create(out, "event", [])

    def cuEventRecord(self, event, stream):
        self._get(event, "event").append(self.device.record(self._get(stream, "stream")))

    def cuEventSynchronize(self, event):
        assert self._get(event, "event")

    def cuEventElapsedTime(self, out, start, end):
        put(out, self.device.elapsed_ms(*self._get(start, "event"), *self._get(end, "event")), c_float)

    def cuEventDestroy(self, event):
        self._get(event, "event", destroy=True)
