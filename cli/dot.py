"""Draws a graph for Graphviz."""

from collections.abc import Mapping, Sequence

from graphkiln.cli.terminal import printable
from graphkiln.ir.graph import Graph, Node
from graphkiln.ir.ops import LEAVES, Op
from graphkiln.ir.text.printer import node_ids
from graphkiln.ir.text.syntax import format_type


def to_dot(graph: Graph, clusters: Mapping[str, Sequence[Node]] | None = None) -> str:
    """Each cluster is a box around its nodes. Constants of one element are written into their readers."""
    ids = node_ids(graph)
    inline = {node for node in graph.nodes if node.op is Op.CONSTANT and node.size == 1 and node not in graph.results}
    lines = [
        f"digraph {_quote(graph.name)} {{",
        '  node [shape=box, style=rounded, fontname="sans-serif", fontsize=10];',
    ]
    for node in (node for node in graph.nodes if node not in inline):
        title = " ".join([node.op.value, *(f"{arg.attrs['value'].flat[0]!s}" for arg in node.args if arg in inline)])
        label = _quote(title, format_type(node.dtype, node.shape), node.attrs.get("name", node.origin))
        style = ", style=dashed" if node.op in LEAVES else ""
        lines.append(f"  {ids[node]} [label={label}{style}];")
        lines += [f"  {ids[arg]} -> {ids[node]};" for arg in node.args if arg not in inline]
    for number, (name, node) in enumerate(graph.outputs.items()):
        lines += [f"  out{number} [label={_quote(name)}, style=bold];", f"  {ids[node]} -> out{number};"]
    lines += [
        f"  {ids[value]} -> {ids[state]} [style=dotted, constraint=false];" for state, value in graph.updates.items()
    ]
    for number, (name, nodes) in enumerate((clusters or {}).items()):
        lines.append(f"  subgraph cluster{number} {{ label={_quote(name)}; {'; '.join(ids[node] for node in nodes)} }}")
    return "\n".join([*lines, "}\n"])


def _quote(*lines: str) -> str:
    escaped = (
        printable(line).replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for line in lines if line
    )
    return '"' + "\\n".join(escaped) + '"'
