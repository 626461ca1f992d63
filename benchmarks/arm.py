"""The inner loops of products on Arm cores, as llvm-mca models them. Nothing is run, so no figure here is measured.

`python -m benchmarks.arm` prints the table of docs/arm.md.
"""

import json
import re
import subprocess
from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np

import graphkiln as gk
from graphkiln import ops
from graphkiln.backends.cpu import micro_kernels, targets
from graphkiln.engine.building import plan_for
from graphkiln.engine.devices import Device
from graphkiln.ir.ops import Op
from graphkiln.ir.plan.options import Options
from graphkiln.ir.quantized import FORMATS
from tests.arm import tools

CORES = "neoverse-n1", "neoverse-v2", "apple-m1"
_TRIPLE = "aarch64-linux-gnu"
_MCA = "llvm-mca-19"
_SIDE, _TURNS = 256, 200
_MULTIPLY_ADD = re.compile(r"(fmla|sdot|smlal)")
_SELF_LOOP = re.compile(r"^(\.LBB\w+):.*\n((?:\t.*\n)+?\t(?:b\.\w+|cbn?z|tbn?z)\t(?:.*, )?\1)$", re.M)


def _floats(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def _matmul(builder):
    return builder.input("x", "float32", ["rows", _SIDE]) @ _floats(_SIDE, _SIDE)


def _conv(builder):
    return ops.conv(builder.input("x", "float32", [1, 32, 56, 56]), _floats(64, 32, 3, 3), stride=2)


def _attention(builder):
    return ops.attention(*(builder.input(name, "float32", [4, "length", 64]) for name in "qkv"))


def _byte_matmul(builder):
    x, weights = builder.input("x", "uint8", ["rows", _SIDE]), builder.constant(np.ones((_SIDE, _SIDE), np.int8))
    return builder.make(Op.MATMUL, x, weights, sums="int32")


def _block_matmul(name, builder):
    blocks = builder.constant(np.ones((64, 2 * _SIDE // FORMATS[name].values * FORMATS[name].nbytes), np.uint8))
    return builder.input("x", "float32", ["rows", 2 * _SIDE]) @ ops.dequantize(blocks, name).transpose()


# What makes each product's graph, and the rows of the table of micro-kernels that it is denied.
PRODUCTS = {
    "float32": (_matmul, ()),
    "float32 conv": (_conv, ()),
    "float32 attention": (_attention, ()),
    "f16": (partial(_block_matmul, "f16"), ()),
    "int16": (_byte_matmul, ("SDOT",)),
    "int8": (_byte_matmul, ()),
    **{name: (partial(_block_matmul, name), ()) for name, form in FORMATS.items() if form.fields},
}


def loops_of(product, core):
    """By name, the loops for each height of tile. A block format has more, for few rows, that read it packed."""
    make, denied = PRODUCTS[product]
    builder = gk.Builder()
    graph = builder.build({"y": make(builder)})
    device = Device(replace(targets.NEON, triple=_TRIPLE, cpu=core, features="+neon,+dotprod"))
    with mock.patch.object(micro_kernels, "TABLE", [row for row in micro_kernels.TABLE if row.name not in denied]):
        ((backend, sources),) = plan_for(graph, device, Options().settled()).sources.items()
    callees = {called: None for source in sources for called in source.calls if "max_rows" in called.text}
    listings = {}
    for micro_kernel, listing in backend.disassemble(list(callees)):
        name = f"{product}, packed" if "packed_dot" in micro_kernel.name else product
        listings[name] = listings.get(name, "") + listing.decode()
    return {name: _multiplying_loops(listings[name]) for name in sorted(listings)}


def _multiplying_loops(listing):
    """Each is its instructions. The one that multiplies most, which is a full tile's, comes first."""
    listing = re.sub(r"^\s*//.*\n|[ \t]*//.*", "", listing, flags=re.M)
    loops = [body.strip().split("\n\t") for _, body in _SELF_LOOP.findall(listing)]
    return sorted(filter(multiply_adds, loops), key=lambda loop: -len(multiply_adds(loop)))


def multiply_adds(loop):
    return list(filter(_MULTIPLY_ADD.match, loop))


def spills(loop):
    """Nothing else in a kernel is on the stack."""
    return [instruction for instruction in loop if "[sp" in instruction]


def modelled(instructions, core):
    """The cycles of one turn, and for how many of them the busiest pipe is at work."""
    command = [*tools.command(_MCA), f"-mtriple={_TRIPLE}", f"-mcpu={core}", f"-iterations={_TURNS}", "-json"]
    printed = subprocess.run(command, input="\n".join(instructions), stdout=subprocess.PIPE, text=True, check=True)
    (region,) = json.loads(printed.stdout)["CodeRegions"]
    usage = (each["ResourceUsage"] for each in region["ResourcePressureView"]["ResourcePressureInfo"])
    return region["SummaryView"]["TotalCycles"] / _TURNS, max(usage)


def _figures(product, core):
    """For each loop: its cycles, the multiply pipes' bound, the busiest pipe's work, and its accesses to the stack."""
    for name, (loop, *_) in loops_of(product, core).items():
        cycles, busiest = modelled(loop, core)
        yield name, (cycles, modelled(multiply_adds(loop), core)[1], busiest, len(spills(loop)))


def main():
    print(f"| loop, modelled | {' | '.join(CORES)} |\n|{'---|' * (1 + len(CORES))}")
    for product in PRODUCTS:
        columns = [dict(_figures(product, core)) for core in CORES]
        for name in columns[0]:
            cells = (
                f"{cycles:.1f} / {busiest:.1f} / {bound:.1f}" + f", {spilled} spills" * (spilled > 0)
                for cycles, bound, busiest, spilled in (column[name] for column in columns)
            )
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
