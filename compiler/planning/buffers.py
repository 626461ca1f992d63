"""Which buffer holds each node on each device, and the transfers that keep that true."""

from collections.abc import Callable

from graphkiln.compiler.fusion.groups import Fused
from graphkiln.compiler.fusion.loops import cells, resized_cells
from graphkiln.compiler.fusion.views import base_of
from graphkiln.ir.dims import Dim
from graphkiln.ir.dtypes import UINT8, Array
from graphkiln.ir.graph import Node
from graphkiln.ir.ops import Op
from graphkiln.ir.plan import JOURNAL, Buffer, Place, Room, Step, Transfer

# Is given each weight as soon as it is packed, and returns what the plan should hold: a copy on disk, for instance.
Keep = Callable[[Array], Array]


class Buffers:
    """Inputs, outputs and state live on the model's own device, which is the GPU if `home_is_gpu`."""

    def __init__(self, fused: Fused, home_is_gpu: bool, steps: list[Step], keep: Keep | None) -> None:
        graph = fused.graph
        self.all: list[Buffer] = []
        self.data: dict[int, Array] = {}
        self.rooms: list[Room] = []
        self._home, self._steps, self._keep = home_is_gpu, steps, keep
        self._holding: dict[tuple[Node, bool], int] = {}
        self._reserved: dict[tuple[Node, bool], int] = {}  # Where each result has to end up.
        self._names = {node: name for name, node in graph.names.items()}
        for node in graph.inputs:
            self._holding[node, home_is_gpu] = self._add(node.attrs["name"], node, Place.INPUT, home_is_gpu)
        for node in graph.states:
            number = self._holding[node, home_is_gpu] = self._add(node.attrs["name"], node, Place.STATE, home_is_gpu)
            if "value" in node.attrs and node.attrs["value"].view(f"u{node.dtype.itemsize}").any():
                self.data[number] = node.attrs["value"]
        targets = [(name, Place.KEPT if name.startswith(JOURNAL) else Place.OUTPUT) for name in graph.outputs]
        targets += [(state.attrs["name"], Place.NEXT_STATE) for state in graph.updates]
        targets += [(name, Place.KEPT) for name in graph.lengths]
        for (name, place), result, stored in zip(targets, graph.results, fused.results, strict=True):
            in_place = stored.op is Op.SCATTER and stored.args[0].op is Op.STATE
            number = (
                self._holding[stored.args[0], home_is_gpu] if in_place else self._add(name, result, place, home_is_gpu)
            )
            self._reserved[stored, home_is_gpu] = number
            if stored.op is Op.SCATTER:
                self._reserved[stored.args[0], home_is_gpu] = number
        self._results, self._views = set(fused.results), fused.views
        self._cells, self._resized = cells(graph), resized_cells(graph)

    def to_read(self, node: Node, on_gpu: bool) -> int:
        node = base_of(self._views, node)
        if (node, on_gpu) not in self._holding:
            if node.op is Op.CONSTANT:
                self._holding[node, on_gpu] = self.weight(node, node.attrs["value"], on_gpu)
            else:
                self._steps.append(Transfer((self._holding[node, not on_gpu], self.to_write(node, on_gpu, spent=[]))))
        return self._holding[node, on_gpu]

    def weight(self, node: Node, array: Array, on_gpu: bool) -> int:
        self.data[len(self.all)] = self._keep(array) if self._keep else array
        return self._add(self._name(node), array, Place.WEIGHT, on_gpu)

    def workspace(self, node: Node, nbytes: Dim, on_gpu: bool) -> int:
        """Where the launches that compute a node leave its parts for each other."""
        self.all.append(Buffer(f"{self._name(node)} (parts)", UINT8, (nbytes,), Place.ARENA, on_gpu))
        return len(self.all) - 1

    def to_write(self, node: Node, on_gpu: bool, spent: list[int]) -> int:
        """A result's own buffer, or else one in the arena: a `spent` one, if there is any. A view has its base's."""
        if node in self._views:
            base = self._views[node].base
            return self._holding[base, on_gpu] if (base, on_gpu) in self._holding else self.to_write(base, on_gpu, [])
        number = self._reserved.get((node, on_gpu))
        if node.op is Op.SCATTER and node.args[0].op is Op.STATE:
            number = spent[0]
        if node in self._cells:
            number = self._holding.get((self._cells[node], on_gpu))
        if self._cells.get(node, node) in self._resized:
            number = self._add(self._name(node), node, Place.CELL, on_gpu) if number is None else number
            self.rooms.append(Room(number, len(self._steps), node.size * node.dtype.itemsize))
        if number is None:
            number = next((number for number in spent if self.all[number].place is Place.ARENA), None)
        if number is None:
            number = self._add(self._name(node), node, Place.ARENA, on_gpu)
        self._holding[node, on_gpu] = number
        return number

    def deliver(self, node: Node) -> None:
        """Brings a result home, and a successor to every copy of its cell, if it was computed elsewhere."""
        if node in self._results:
            self.to_read(node, self._home)
        for on_gpu in (False, True) if node in self._cells else ():
            if (self._cells[node], on_gpu) in self._holding:
                self.to_read(node, on_gpu)

    def _name(self, node: Node) -> str:
        return self._names.get(node, node.label)

    def _add(self, name: str, like: Node | Array, place: Place, on_gpu: bool) -> int:
        self.all.append(Buffer(name, like.dtype, like.shape, place, on_gpu))
        return len(self.all) - 1
