"""Turns a kernel's source into a Triton function."""

import linecache
from collections.abc import Sequence
from typing import Any

import triton.language as tl
from triton.language.extra import libdevice

from graphkiln.backends.gpu import library
from graphkiln.ir.dtypes import as_dtype, kind

_HELD_AS = {"bool": "uint8", "bfloat16": "uint16"}
_INTEGERS = {"length": "i64", "length32": "i32"}


def define(name: str, text: str, math: Any = libdevice) -> Any:
    """The Python function. Triton reads a function's source back, so that is registered as if it were a file."""
    filename = f"<graphkiln {name}>"
    linecache.cache[filename] = len(text), None, text.splitlines(keepends=True), filename
    scope = {word: value for word, value in vars(library).items() if not word.startswith("_")}
    scope |= {"__name__": "kernel", "tl": tl, "libdevice": math}
    exec(compile(text, filename, "exec"), scope)
    return scope[name]


def signature(params: Sequence[str]) -> list[str]:
    """Triton's types for a kernel's parameters, with `scratch` and `status`."""

    def pointer(name: str) -> str:
        dtype = as_dtype(_HELD_AS.get(name, name))
        return f"*{kind(dtype) if kind(dtype) in 'iu' else 'fp'}{8 * dtype.itemsize}"

    return [*(_INTEGERS.get(param) or pointer(param) for param in params), "*fp32", "*i64"]
