"""The classes behind `graphkiln.onnx_backend`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from graphkiln.base.errors import GraphkilnError
from graphkiln.compiling import compile
from graphkiln.engine.devices import open_device
from graphkiln.frontends.onnx.importer import import_model
from graphkiln.ir.undecided import UndecidedError
from graphkiln.model import Model


class BackendRep(base.BackendRep):
    def __init__(self, model: Model) -> None:
        self.model = model

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """`inputs` is a dict, a list in the order of the model's inputs, or one array. Results also index by name."""
        if not isinstance(inputs, Mapping):
            values = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(values) != len(names := self.model.session.input_names):
                raise GraphkilnError(f"the model takes {names}, but got {len(values)} inputs")
            inputs = dict(zip(names, values, strict=True))
        outputs = self.model.run(inputs)
        return base.namedtupledict("Outputs", list(outputs))(*outputs.values())


class Backend(base.Backend):
    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> BackendRep:
        """Of `kwargs`, those that are options of `gk.compile` go to it. Test runners pass others."""
        options = {
            name: value for name, value in kwargs.items() if name in ("threads", *(compile.__kwdefaults__ or ()))
        }
        return BackendRep(compile(model, device.lower(), **options))

    @classmethod
    def run_model(cls, model: onnx.ModelProto, inputs: Any, device: str = "CPU", **kwargs: Any) -> tuple[Any, ...]:
        return cls.prepare(model, device, **kwargs).run(inputs)

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[Any] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """`opset_version` chooses an opset other than the newest."""
        given = inputs if isinstance(inputs, Mapping) else dict(zip(filter(None, node.input), inputs, strict=False))
        feeds = {name: np.asarray(value) for name, value in given.items()}
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feeds.items()
        ]
        graph = helper.make_graph(
            [node], node.op_type, declared, [onnx.ValueInfoProto(name=n) for n in node.output if n]
        )
        opsets = {node.domain: 1, "": kwargs.get("opset_version", onnx.defs.onnx_opset_version())}
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid(*entry) for entry in opsets.items()])
        return cls.run_model(model, feeds, device, **kwargs)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        try:
            open_device(device.lower())
        except GraphkilnError:
            return False
        return True

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        """Whether the model imports. It compiles nothing."""
        try:
            import_model(model)
        except GraphkilnError as error:
            return isinstance(error, UndecidedError) and cls.supports_device(device)
        return cls.supports_device(device)
