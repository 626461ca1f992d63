"""The snapshot of its graph that a program with a fast path keeps.

The plain program is compiled only when the fast path first gives way. By then the model's source may be gone.
"""

from dataclasses import replace

import numpy as np

from graphkiln.ir.dtypes import Array
from graphkiln.ir.graph import Graph
from graphkiln.ir.text.parser import from_text
from graphkiln.ir.text.printer import to_text
from graphkiln.runtime.storage.archive import Archive, Packer


def take_snapshot(graph: Graph) -> Array:
    packer = Packer()
    text = to_text(graph, lambda array: repr(packer.add(array)))
    manifest = {"graph": packer.add(text.encode()), "source_ops": dict(graph.source_ops)}
    return np.frombuffer(b"".join(packer.chunks(manifest)), np.uint8)


def graph_in(snapshot: Array) -> Graph:
    archive = Archive.in_memory(snapshot)
    graph = from_text(archive.read(archive.manifest["graph"]).decode(), lambda part: archive.view(part).data)
    return replace(graph, source_ops=archive.manifest["source_ops"])
