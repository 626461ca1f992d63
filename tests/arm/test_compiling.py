"""What is compiled for Arm, on any machine and with no emulator."""

import llvmlite.binding as llvm
import pytest

from benchmarks.arm import CORES, loops_of, multiply_adds, spills
from graphkiln.backends.cpu import targets
from graphkiln.engine.devices import Device
from tests.backends.test_quantized import blocks_of, linear
from tests.support import sources_of

_MAC, _LINUX = "arm64-apple-darwin24.0.0", "aarch64-unknown-linux-gnu"
_KINDS = "float32", "float32 conv", "f16", "int16", "int8", "q4_k", "q6_k"
_SPILLS = {"q6_k, packed": 6}  # As docs/arm.md says. It joins each code from two planes.


@pytest.mark.parametrize(
    ("triple", "cpu", "capabilities", "has_sdot"),
    [
        (_MAC, "apple-m1", 0, True),
        (_MAC, "apple-m4", 0, True),
        (_MAC, "apple-a14", 0, True),
        (_MAC, "apple-a12", 0, False),
        (_LINUX, "neoverse-n1", 0x10119FFF, True),
        (_LINUX, "cortex-a72", 0x8FF, False),
    ],
)
def test_sdot_is_used_though_llvm_does_not_report_it(pytestconfig, monkeypatch, triple, cpu, capabilities, has_sdot):
    if pytestconfig.option.arm:
        pytest.skip("the host's Target is the emulator's")
    with monkeypatch.context() as patch:
        patch.setattr(llvm, "get_process_triple", lambda: triple)
        patch.setattr(llvm, "get_host_cpu_name", lambda: cpu)
        patch.setattr(llvm, "get_host_cpu_features", llvm.FeatureMap)
        patch.setattr(targets, "_hardware_capabilities", lambda: capabilities)
        device = Device(targets.host_target.__wrapped__())
    backend, sources = sources_of(linear(blocks_of("q4_0", 8, 64), "q4_0"), device)
    micro_kernels = [called for source in sources for called in source.calls if "max_rows" in called.text]
    assert {b"\tsdot" in listing for _, listing in backend.disassemble(micro_kernels)} == {has_sdot}


@pytest.mark.parametrize(("product", "core"), [(kind, CORES[n % len(CORES)]) for n, kind in enumerate(_KINDS)])
def test_inner_loops_do_not_spill_or_keep_indices_in_vector_registers(product, core):
    for name, loops in loops_of(product, core).items():
        assert len(multiply_adds(loops[0])) >= 16
        for loop in loops:
            assert len(spills(loop)) <= _SPILLS.get(name, 0)
            assert not [instruction for instruction in loop if instruction.startswith(("fmov", "ld1r"))]
