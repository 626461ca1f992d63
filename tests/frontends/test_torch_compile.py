"""`torch.compile(..., backend="graphkiln")`."""

import copy
import gc
import tomllib
import weakref
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import graphkiln as gk
from graphkiln.engine.runner import Runner
from graphkiln.integrations import torch_backend
from graphkiln.runtime.memory import address
from tests.frontends import torch_support
from tests.frontends.torch_support import inference  # noqa: F401
from tests.support import python
from tests.test_docs import blocks

built = torch_support.built


def kiln(function, **options):
    return torch.compile(function, backend="graphkiln", **options)


def check(function, *calls, **options):
    """The results, their strides, and what is left in the arguments."""
    compiled = kiln(function, **options)
    for args in calls:
        ours, theirs = copy.deepcopy(args), copy.deepcopy(args)
        assert_close((compiled(*ours), ours), (function(*theirs), theirs), check_stride=True)


def test_the_entry_point_names_the_back_end():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    value = project["entry-points"]["torch_dynamo_backends"]["graphkiln"]
    assert EntryPoint("graphkiln", value, "torch_dynamo_backends").load() is torch_backend.backend


@pytest.mark.skipif(not entry_points(group="torch_dynamo_backends", name="graphkiln"), reason="it is not installed")
def test_pytorch_finds_the_back_end_without_an_import():
    assert (
        python("import torch; print(torch.compile(lambda x: -x, backend='graphkiln')(torch.ones(1)).item())") == "-1.0"
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_inputs_and_outputs_are_shared(dtype, monkeypatch):
    seen, run = [], Runner.run

    def spy(runner, feeds):
        outputs = run(runner, feeds)
        seen.extend(map(address, [*feeds.values(), *outputs.values()]))
        return outputs

    monkeypatch.setattr(Runner, "run", spy)
    compiled, images = kiln(lambda x: x * 2), torch.randn(2, 3, 4, 5, dtype=dtype)
    for x in (images, images.to(memory_format=torch.channels_last)):
        y = compiled(x)
        assert seen[-2:] == [x.data_ptr(), y.data_ptr()]
        assert_close(y, x * 2, check_stride=True)
    images.resize_(1000)


def test_the_example_in_the_docs():
    exec(blocks("docs/pytorch.md", "python")[0], scope := {})
    assert_close([scope["y"], torch.from_numpy(scope["z"])], [scope["module"](scope["x"])] * 2)


def test_strided_inputs():
    x, compiled = torch.randn(4, 6), kiln(lambda x: x * 2, dynamic=False)
    for view in (x[::2, 1:4], x[0].expand(3, 6), x.t(), x[1, 2], x[:0]):
        assert_close(compiled(view), view * 2)


def test_numbers_as_arguments_and_results(built):
    def function(x, n, factor):
        return x * factor + n, x[: n + 4].sum(), x.shape[0] * 2, None

    check(function, *((torch.randn(size), n, n / 8) for size, n in ((9, 2), (12, 5), (11, 3))), dynamic=True)
    assert len(built) == 1


def test_dynamic_shapes_leave_the_shape_of_a_filter_fixed(built):
    sizes = (9, 3), (12, 3), (12, 5)
    calls = ((torch.randn(1, 2, length), torch.randn(4, 2, taps)) for length, taps in sizes)
    check(lambda x, w: torch.conv1d(x, w), *calls, dynamic=True)
    assert len(built) == 2


def test_mutation_and_aliasing():
    def function(x, y):
        x[1:].mul_(2)
        z = x + y
        return x[1], y.view(-1), z, z.t()[0], y.clone()

    check(function, (torch.randn(3, 2), torch.randn(3, 2)))
    x, y = torch.randn(3, 2), torch.randn(3, 2)
    row, flat, z, column, clone = kiln(function)(x, y)
    assert [row.data_ptr(), flat.data_ptr(), column.data_ptr()] == [x[1].data_ptr(), y.data_ptr(), z.data_ptr()]
    assert clone.data_ptr() != y.data_ptr()
    both, before = torch.ones(4, 2), torch.ones(4, 2)
    with pytest.raises(gk.GraphkilnError, match="shares memory"):
        kiln(function)(both[:3], both[1:])
    assert_close(both, before)


def test_graph_breaks_and_a_graph_of_views_alone(built):
    def function(x):
        y = (x + 1).t()
        if y.sum() > 0:
            y = y.t().view(-1)
        return y[1:]

    check(function, (torch.ones(2, 3),), (-2 * torch.ones(2, 3),))
    assert len(built) == 1


def fused_step(module):
    module.weight.grad = torch.ones_like(module.weight)
    torch.optim.Adam([module.weight], lr=0.5, fused=True).step()


def step(module):
    module.weight.grad = torch.ones_like(module.weight)
    torch.optim.SGD([module.weight], lr=0.5).step()


CHANGES = {
    "one element": lambda module: module.weight[1, 3].add_(1),
    "load_state_dict": lambda module: module.load_state_dict(nn.Linear(32, 32).state_dict()),
    "optimizer": step,
    "fused optimizer": fused_step,
    "new data": lambda module: setattr(module.weight, "data", torch.randn(32, 32)),
    "through data": lambda module: module.weight.data.mul_(2),
    "one element through data": lambda module: module.weight.data[5, 7].add_(9),
    "through NumPy": lambda module: module.weight.detach().numpy()[5, 7:8].fill(9),
    "other strides": lambda module: setattr(module.weight, "data", module.weight.data.t()),
    "new parameter": lambda module: setattr(module, "weight", nn.Parameter(torch.randn(32, 32))),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_to_a_parameter_is_noticed(change, built):
    module, x = nn.Linear(32, 32), torch.randn(2, 32)
    compiled = kiln(module)
    for _ in range(4):
        assert_close(compiled(x), module(x))
        change(module)
    assert len(built) == (2 if change is CHANGES["other strides"] else 1)


def test_a_conv_and_its_batch_norm_follow_their_weights(built):
    module = nn.Sequential(nn.Conv2d(16, 32, 3, padding=1), nn.BatchNorm2d(32), nn.Conv2d(32, 32, 3, groups=32)).eval()
    compiled, x = kiln(module), torch.randn(2, 16, 9, 9)
    for tensor in (module[0].weight, module[1].running_var, module[2].weight, x):
        assert_close(compiled(x), module(x))
        tensor.data[5:6] += 1
    assert len(built) == 1


@pytest.mark.parametrize(("options", "inputs"), [(None, [3]), ({"freeze": True}, [1, 1])])
def test_instances_that_share_a_graph_keep_their_own_weights(options, inputs, built):
    modules, x = [nn.Linear(32, 32) for _ in range(2)], torch.randn(2, 32)
    compiled = [kiln(module, options=options) for module in modules]
    for number in [0, 1] * 3:
        assert_close(compiled[number](x), modules[number](x))
    assert [len(model.inputs) for model in built] == inputs


@pytest.mark.parametrize("name", ["load_state_dict", "new data", "new parameter"])
def test_frozen_weights_are_packed_again_after_a_change_that_pytorch_notes(name):
    module, x = nn.Linear(32, 32), torch.randn(2, 32)
    compiled = kiln(module, options={"freeze": True})
    compiled(x)
    CHANGES[name](module)
    assert_close(compiled(x), module(x))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, s: x * s + (1 - s),
        lambda x, s: torch.add(x, x, alpha=s).clamp(max=s),
        lambda x, s: nn.functional.leaky_relu(x / s, s),
        lambda x, s: x * s if s > 0 else -x,
    ],
)
def test_a_float_that_changes_is_a_run_time_value(function, built):
    check(function, *((torch.randn(4), n / 7) for n in range(1, 6)))
    assert len(built) <= 2


def test_a_deleted_module_frees_its_frozen_model(monkeypatch):
    runners, run = [], Runner.run
    monkeypatch.setattr(Runner, "run", lambda runner, feeds: runners.append(weakref.ref(runner)) or run(runner, feeds))
    kiln(nn.Linear(32, 32), options={"freeze": True})(torch.randn(2, 32))
    gc.collect()
    assert [runner() for runner in runners] == [None]


def test_a_deleted_module_frees_its_weights():
    module = nn.Linear(32, 32)
    storage = weakref.ref(module.weight.untyped_storage())
    kiln(module)(torch.randn(2, 32))
    del module
    gc.collect()
    assert storage() is None


def test_buffers_that_change_on_every_call(built):
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.written, self.replaced = nn.Buffer(torch.zeros(2)), nn.Buffer(torch.ones(2))

        def forward(self, x):
            self.written += x
            self.replaced = self.replaced * 2
            return self.written + self.replaced

    eager, compiled, x = Counter(), kiln(Counter()), torch.ones(2)
    for _ in range(6):
        assert_close(compiled(x), eager(x))
    before = len(built)
    for _ in range(4):
        assert_close(compiled(x), eager(x))
    assert len(built) == before <= 2


def test_tensors_without_versions_or_with_a_static_address():
    x, cache = torch.randn(2, 32), torch.zeros(2, 32)
    torch._dynamo.mark_static_address(cache, guard=True)
    normal = nn.Linear(32, 32)
    with torch.inference_mode():
        for module in (normal, nn.Linear(32, 32)):
            compiled = kiln(module)
            for _ in range(2):
                assert_close(compiled(x), module(x))
                module.weight[1, 3] += 1
    accumulate = kiln(lambda x: cache.add_(x) * 1)
    assert_close([accumulate(x), accumulate(x), cache], [x, 2 * x, 2 * x])


def test_a_call_that_needs_gradients_is_refused():
    def guarded(x):
        with torch.no_grad():
            return module(x)

    module, x = nn.Linear(32, 32), torch.randn(2, 32)
    with torch.enable_grad():
        for function in (module, lambda x: x.mul_(module.bias).shape):
            with pytest.raises(gk.GraphkilnError, match=r"needs gradients.*no_grad"):
                kiln(function)(x.clone())
        assert_close(kiln(guarded)(x), guarded(x))
        assert torch.is_grad_enabled()
        assert_close(kiln(module.requires_grad_(False))(x), module(x))


def test_autocast():
    module, x = nn.Linear(32, 32), torch.randn(2, 32)
    with torch.autocast("cpu"):
        assert_close(kiln(module)(x), module(x), rtol=0.02, atol=0.02)


def test_the_seed_decides_the_random_numbers():
    draw = kiln(lambda: torch.rand(4))
    first, second = draw(), draw()
    torch.manual_seed(0)
    assert draw().equal(first) and not first.equal(second)


def test_threads(built):
    for options in ({"threads": 3}, None):
        kiln(lambda x: -x, options=options)(torch.ones(1))
    assert built[0].session.recipe.threads == 3 and built[1].session.recipe.threads <= torch.get_num_threads()


@pytest.mark.parametrize(
    ("function", "x", "options", "message"),
    [
        (lambda x: x.erfinv(), torch.ones(2), None, r"not supported: \S*erf_?inv \(1 node\)"),
        (lambda x: -x, torch.ones(2, device="meta"), None, "on the device meta"),
        (lambda x: -x, torch.ones(2), {"thread": 2}, "no option 'thread'"),
    ],
)
def test_refusals(function, x, options, message):
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match=message) as caught:
        kiln(function, options=options)(x)
    assert isinstance(caught.value.inner_exception, gk.GraphkilnError)
