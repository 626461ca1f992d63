"""Runs a kernel in Triton's interpreter, with every address checked. All use of Triton's private API is here.

`TRITON_INTERPRET=1` would switch the whole process for good. This patches Triton for the length of one launch.
"""

import inspect
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from graphkiln.backends.gpu.loading import define, signature
from graphkiln.base.errors import GraphkilnError
from graphkiln.base.forks import fork_safe
from graphkiln.ir.plan.driver import Arguments, Image, Span

_lock = fork_safe(threading.RLock())
_builder = interpreter.interpreter_builder


def _tensor(data: Any, dtype: Any) -> Any:
    """The interpreter holds a scalar as an array of one."""
    block = tl.block_type(dtype, list(data.shape)) if data.ndim else dtype
    return tl.tensor(interpreter.TensorHandle(np.ascontiguousarray(data), dtype), block)


def _data(tensor: Any) -> Any:
    return tensor.handle.data.reshape([int(length) for length in tensor.shape])


def _from_numpy(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        return _tensor(np.asarray(function(*map(_data, args)), args[0].handle.data.dtype), args[0].dtype)

    return call


# The interpreter cannot call libdevice.
_MATH = SimpleNamespace(
    **{name: _from_numpy(getattr(np, name)) for name in ("exp", "log", "tanh", "sin", "cos", "rint", "fmod")},
    pow=_from_numpy(np.float_power),
    sqrt_rn=_from_numpy(np.sqrt),
    erf=_from_numpy(np.vectorize(math.erf, otypes=[np.float64])),
)


@cache
def _rewritten(function: Callable[..., Any]) -> Any:
    return interpreter.InterpretedFunction(function).rewrite()


def _reduce_by_halves(self: Any, inputs: Sequence[Any]) -> list[Any]:
    """In place of a loop that calls the combining function once for each element."""
    (tensor,) = inputs
    data = _data(tensor)
    while data.shape[self.axis] > 1:
        data = _data(self.combine_fn(*(_tensor(half, tensor.dtype) for half in np.split(data, 2, self.axis))))
    return [_tensor(data if self.keep_dims else data.squeeze(self.axis), tensor.dtype)]


def _typing_comparisons(operate: Callable[..., Any]) -> Callable[..., Any]:
    """The interpreter gives a comparison its operands' type, and then broadcasts a scalar one as that."""

    def typed(*args: Any) -> Any:
        result = operate(*args)
        result.dtype = tl.int1 if result.data.dtype == np.bool_ else result.dtype
        return result

    return typed


def _widening_bfloat16(dot: Callable[..., Any]) -> Callable[..., Any]:
    """The interpreter would multiply a bfloat16's bits, as an integer."""

    def widened(x: Any) -> Any:
        if x.dtype.scalar != tl.bfloat16:
            return x
        return interpreter.TensorHandle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    return lambda a, b, *rest: dot(widened(a), widened(b), *rest)


def _checking(method: str, pointer_at: int, mask_at: int, name: str, spans: Sequence[Span]) -> Any:
    original = getattr(_builder, method)

    def access(*args: Any, **kwargs: Any) -> Any:
        addresses, mask = np.broadcast_arrays(args[pointer_at].data, args[mask_at].data)
        width = args[pointer_at].get_element_ty().primitive_bitwidth // 8
        if (touched := addresses[mask.astype(bool)]).size:  # One access is to one buffer.
            low, high = int(touched.min()), int(touched.max()) + width
            if not any(start <= low and high <= start + nbytes for start, nbytes in spans):
                verb = "reads" if "load" in method else "writes"
                raise GraphkilnError(
                    f"kernel {name} {verb} {low:#x} to {high:#x}, outside its buffers; please report this"
                )
        return original(*args, **kwargs)

    return patch.object(_builder, method, access)


@contextmanager
def _interpreting(function: Callable[..., Any], arguments: Arguments) -> Iterator[None]:
    name, writable = function.__name__, [arguments.out, arguments.scratch, arguments.status]
    with _lock, ExitStack() as patches, np.errstate(all="ignore"):
        for patcher in (
            patch.object(JITFunction, "__call__", lambda self, *args, **kwargs: _rewritten(self.fn)(*args, **kwargs)),
            patch.object(interpreter.ReduceOps, "generic_reduce", _reduce_by_halves),
            patch.object(_builder, "binary_op", _typing_comparisons(_builder.binary_op)),
            patch.object(_builder, "options", replace(_builder.options, sanitize_overflow=False)),
            patch.object(_builder, "create_dot", _widening_bfloat16(_builder.create_dot)),
            _checking("create_masked_load", 0, 1, name, [*arguments.inputs, *writable]),
            _checking("create_masked_store", 0, 2, name, writable),
            _checking("create_atomic_rmw", 1, 3, name, writable),
        ):
            patches.enter_context(patcher)
        for user in (function, tl.sum.fn):  # Triton patches the modules that a function's globals hold.
            patches.callback(interpreter._patch_lang(user).restore)
        # 3.6 calls int() on an array of one, which NumPy 2.4 refuses.
        patches.enter_context(patch.object(tl.tensor, "__index__", lambda self: int(self.handle.data.item())))
        yield


class Interpreted:
    def __init__(self, image: Image) -> None:
        self._function = define(image.name, image.code.decode(), _MATH)
        self._body = interpreter.FunctionRewriter(self._function).rewrite_ast()
        self._types = [tl.str_to_ty(name, None) for name in signature(image.params)]

    def run(self, programs: int, arguments: Arguments) -> None:
        *words, _, _ = arguments.words()
        assert len(words) == len(inspect.signature(self._function).parameters)
        with _interpreting(self._function, arguments):
            pairs = zip(words, self._types, strict=True)
            args = [_tensor(np.array(word, interpreter._get_np_dtype(type_)), type_) for word, type_ in pairs]
            _builder.set_grid_dim(programs, 1, 1)
            for program in range(programs):
                _builder.set_grid_idx(program, 0, 0)
                self._body(*args)
