"""A model's external data may be behind links, but a downloaded model cannot read files outside its folder."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import graphkiln as gk
from tests.support import assert_close, onnx_model, random

W, X = random(16), random(16, seed=1)


def external(location):
    tensor = numpy_helper.from_array(W, "w")
    onnx.external_data_helper.set_external_data(tensor, location)
    tensor.ClearField("raw_data")
    return tensor


def adder(location):
    model = onnx_model([helper.make_node("Add", ["x", "w"], ["y"])], {"x": X}, ["y"])
    model.graph.initializer.append(external(location))
    return model


def lay_out(root, layout, model):
    """`layout` has each file's content, `"MODEL"` or `"DATA"`, or else where it links to."""
    for name, content in layout.items():
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        if content in ("MODEL", "DATA"):
            path.write_bytes(model.SerializeToString() if content == "MODEL" else W.tobytes())
        else:
            path.symlink_to(content.format(root=root))
    return root / "a/m.onnx"


REFUSED = {
    "a file": {"a/m.onnx": "MODEL", "a/d/w": "../../private", "private": "DATA"},
    "an absolute link": {"a/m.onnx": "MODEL", "a/d/w": "{root}/private", "private": "DATA"},
    "a folder": {"a/m.onnx": "MODEL", "a/d": "../private", "private/w": "DATA"},
    "a chain": {"a/m.onnx": "MODEL", "a/d/w": "../next", "a/next": "../private", "private": "DATA"},
    "a folder whose name starts alike": {"a/m.onnx": "MODEL", "a/d": "../ab", "ab/w": "DATA"},
    "a link to the parent": {"a/m.onnx": "MODEL", "a/up": "..", "a/d/w": "../up/private", "private": "DATA"},
    "two other folders": {"a/m.onnx": "../blobs/1", "blobs/1": "MODEL", "a/d/w": "../../private", "private": "DATA"},
}
ALLOWED = {
    "inside": {"a/m.onnx": "MODEL", "a/d/w": "../w", "a/w": "DATA"},
    "a hub's cache": {"a/m.onnx": "../blobs/1", "a/d/w": "../../blobs/2", "blobs/1": "MODEL", "blobs/2": "DATA"},
    "a linked folder": {"b/m.onnx": "MODEL", "b/d/w": "DATA", "a": "b"},
    "a linked model": {"a/m.onnx": "../b/m.onnx", "b/m.onnx": "MODEL", "a/d/w": "DATA"},
}


@pytest.mark.parametrize("layout", ALLOWED.values(), ids=ALLOWED)
def test_links_that_stay_with_the_model_are_followed(tmp_path, layout):
    path = lay_out(tmp_path, layout, adder("d/w"))
    for _ in range(2):
        assert_close(gk.compile(path)(X), X + W)


@pytest.mark.parametrize("start", ["cold", "warm"])
@pytest.mark.parametrize("layout", REFUSED.values(), ids=REFUSED)
def test_links_out_of_the_folder_are_refused(tmp_path, layout, start):
    (model := adder("d/w")).doc_string = start
    if start == "warm":
        gk.compile(lay_out(tmp_path / "honest", ALLOWED["inside"], model))
    with pytest.raises(gk.GraphkilnError, match="'d/w' links out of the model's folder"):
        gk.compile(lay_out(tmp_path, layout, model))


def test_the_default_of_a_functions_attribute_is_held_to_the_same(tmp_path):
    constant = helper.make_node("Constant", [], ["w"])
    constant.attribute.append(helper.make_attribute_ref("value", onnx.AttributeProto.TENSOR))
    constant.attribute[0].ref_attr_name = "value"
    model = onnx_model([helper.make_node("Weight", [], ["y"], domain="own")], {}, ["y"])
    defaults = [helper.make_attribute("value", external("d/w"))]
    function = helper.make_function("own", "Weight", [], ["w"], [constant], model.opset_import, None, defaults)
    model.functions.append(function)
    model.opset_import.append(helper.make_opsetid("own", 1))
    np.testing.assert_array_equal(gk.compile(lay_out(tmp_path / "honest", ALLOWED["inside"], model))(), W)
    with pytest.raises(gk.GraphkilnError, match="links out of the model's folder"):
        gk.compile(lay_out(tmp_path, REFUSED["a file"], model))
