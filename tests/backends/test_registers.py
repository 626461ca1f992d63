"""What is compiled for AVX-512, on any machine."""

import re
from dataclasses import replace

import pytest

import graphkiln as gk
from benchmarks.arm import PRODUCTS
from graphkiln.backends.cpu import targets
from graphkiln.engine.devices import Device
from tests.support import sources_of

_FEATURES = ",".join(f"+{name}" for name in ("avx512f", "avx512bw", "avx512vnni", "f16c"))
_ICE_LAKE = Device(replace(targets.AVX512, triple="x86_64-linux-gnu", cpu="icelake-server", features=_FEATURES))
_SELF_LOOP = re.compile(r"^(\.LBB\w+):.*\n((?:\t.*\n)+?\tj\w+\t\1)$", re.M)


@pytest.mark.parametrize(
    ("product", "precision"), [("float32", "float32"), ("float32", "fast"), ("int8", "float32"), ("q6_k", "float32")]
)
def test_inner_loops_keep_their_sums_in_registers(pytestconfig, product, precision):
    if pytestconfig.option.arm:
        pytest.skip("kernels are compiled for the emulator")
    builder = gk.Builder()
    graph = builder.build({"y": PRODUCTS[product][0](builder)})
    backend, sources = sources_of(graph, _ICE_LAKE, precision=precision)
    callees = [called for source in sources for called in source.calls if "max_rows" in called.text]
    loops = [body for _, listing in backend.disassemble(callees) for _, body in _SELF_LOOP.findall(listing.decode())]
    assert max(len(re.findall(r"\t(vfmadd|vpdp)", loop)) for loop in loops) >= 48
    assert not [line for loop in loops for line in loop.splitlines() if "%zmm" in line and "(%rsp)" in line]
