"""Each kernel's time appears once, under the node that the model's author wrote."""

import numpy as np
import pytest
from onnx.helper import make_node

import graphkiln as gk
from graphkiln.ir.plan import Launch
from tests.support import onnx_model, random

X = random(1, 16, 64)


def network():
    nodes = [
        make_node("LeakyRelu", ["x"], ["a"], "/up/act"),
        make_node("Conv", ["a", "w"], ["b"], "/up/conv", pads=[1, 1]),
        make_node("Identity", ["b"], ["c"], "/up/same"),
        make_node("Add", ["c", "x"], ["d"], "/up/add"),
        make_node("AveragePool", ["d"], ["e"], "/down/pool", kernel_shape=[3], strides=[2]),
        make_node("Softmax", ["e"], ["y"], "/down/softmax"),
    ]
    return gk.compile(onnx_model(nodes, {"x": X}, ["y"], {"w": random(16, 16, 3)}))


@pytest.mark.parametrize("mode", ["values", "kernels"])
def test_every_step_is_counted_once_and_a_conv_under_the_conv(mode):
    with (model := network()).scope(mode=mode) as scope:
        model(X)
        steps = scope._waiting[0].trace.plan.steps
        work = [n for n, step in enumerate(steps) if isinstance(step, Launch) and step.about.op != "watch"]
        copies = sum(steps[n].about.origin == "" for n in work)  # Of the input, for its statistics.
        owned = [step for entry in scope._waiting[0].of.entries for step in entry.steps]
        assert len(owned) == len(set(owned)) >= len(work) - copies
        timed = [node for node in scope.next_frame()["nodes"] if node.get("node") == "/up/conv" and node["ms"]]
    assert [node["op"] for node in timed] == ["Conv"]
    assert mode == "values" or {"/up/conv", "/up/add"} <= set(timed[0]["fused"])


def test_a_filter_blames_no_other_node_for_what_it_hides():
    with (model := network()).scope("^d$") as scope:
        model(X)
        plan = scope._waiting[0].trace.plan
        assert "conv" not in [
            plan.steps[step].about.op for entry in scope._waiting[0].of.entries for step in entry.steps
        ]


def test_inputs_and_weights_have_statistics():
    with (model := network()).scope() as scope:
        model(X)
        leaves = {node["name"]: node["leaf_stats"] for node in scope.next_frame()["nodes"] if "leaf" in node}
    for name, value in ("x", X), ("w", random(16, 16, 3)):
        assert (leaves[name]["n"], leaves[name]["max"]) == (value.size, value.max())
        assert leaves[name]["rms"] == pytest.approx(np.sqrt(np.mean(value**2)))


def test_the_profiler_names_steps_as_the_model_does():
    named = {step.name: step.op for step in network().profile({"x": X}).steps}
    assert named.items() >= {"/up/conv": "conv", "/down/softmax": "Softmax"}.items()
    assert not {"div", "min", "reduce"} & set(named.values())
