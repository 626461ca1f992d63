"""`graphkiln.ort` beside onnxruntime itself, call for call."""

import os
import signal
import threading

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx.helper import make_node
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument, InvalidProtobuf, NoSuchFile

import graphkiln as gk
from graphkiln import ort
from graphkiln.base.log import log
from graphkiln.integrations.ort import content, reports, settings
from tests.ort_models import TABLE, feeds, refused, scaled, write
from tests.support import onnx_model, parsed, python

CPU, AZURE, CUDA = (f"{name}ExecutionProvider" for name in ("CPU", "Azure", "CUDA"))
LARGE = np.tile(TABLE, (30_000, 1))  # Its file is not kept in memory.


@pytest.fixture(autouse=True)
def unreported(monkeypatch):
    monkeypatch.setattr(reports, "_reported", set())


@pytest.fixture
def strict(monkeypatch):
    """So graphkiln is what answers."""
    monkeypatch.setattr(settings, "current", settings.Settings(strict=True))


@pytest.fixture
def path(tmp_path):
    return write(tmp_path / "m.onnx", scaled())


def plain(value):
    """In a form that compares by content."""
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tolist(), value.flags.writeable
    if hasattr(value, "data_ptr"):
        return value.data_type(), value.element_type(), value.shape(), value.device_name(), plain(value.numpy())
    if hasattr(value, "graph_name"):
        return [getattr(value, name) for name in ort.ModelMetadata._fields]
    return (value.name, value.type, value.shape) if hasattr(value, "shape") else value


def values_of(module):
    return {name: module.OrtValue.ortvalue_from_numpy(x) for name, x in feeds().items()}


def bound_to_arrays(session, module):
    binding, inputs = session.io_binding(), feeds()
    for name, x in inputs.items():
        binding.bind_cpu_input(name, x)
    binding.bind_output("rows")
    binding.bind_output("scaled", "cpu")
    inputs["scale"] += 1
    session.run_with_iobinding(binding)
    return binding.copy_outputs_to_cpu(), plain(binding.get_outputs())


def bound_to_memory(session, module):
    binding, (ids, scale), out = module.IOBinding(session), feeds().values(), np.zeros((2, 3), np.float32)
    rows = module.OrtValue.ortvalue_from_shape_and_type([2, 3], np.float32)
    value = module.OrtValue.ortvalue_from_numpy(scale)
    binding.bind_input("ids", "cpu", 0, np.int64, ids.shape, ids.ctypes.data)
    binding.bind_ortvalue_input("scale", value)
    binding.bind_output("scaled", "cpu", 0, onnx.TensorProto.FLOAT, out.shape, out.ctypes.data)
    binding.bind_ortvalue_output("rows", rows)
    session.run_with_iobinding(binding)
    first = out.copy()
    ids[0] = 3
    value.update_inplace(scale * 5)
    session.run_with_iobinding(binding)
    return first, out, rows


def in_the_background(session, module):
    done, results = threading.Event(), []
    session.run_async(["rows"], inputs := feeds(), lambda *given: (results.extend(given), done.set()), "mine")
    assert done.wait(60) and inputs
    return results


CALLS = {
    "all outputs": lambda s, _: s.run(None, feeds()),
    "no names": lambda s, _: s.run([], feeds()),
    "some outputs": lambda s, _: s.run(output_names=("rows", "scaled", "rows"), input_feed=feeds()),
    "an empty batch": lambda s, _: s.run(None, feeds(0)),
    "lists": lambda s, _: s.run(None, {"ids": [3.0, 1], "scale": [[1], [0.1]]}),
    "a feed of None": lambda s, _: s.run(None, feeds() | {"absent": None}),
    "strided feeds": lambda s, _: s.run(None, {name: x[::-2] for name, x in feeds(4).items()}),
    "one name for two lengths": lambda s, _: s.run(None, feeds(3) | {"scale": feeds(1)["scale"]}),
    "its own values": lambda s, module: s.run(None, values_of(module), module.RunOptions()),
    "onnxruntime's values": lambda s, _: s.run(None, values_of(onnxruntime), onnxruntime.RunOptions()),
    "values out": lambda s, module: s.run_with_ort_values(["rows"], values_of(module)),
    "bound to arrays": bound_to_arrays,
    "bound to memory": bound_to_memory,
    "async": in_the_background,
    "the interface": lambda s, _: (s.get_inputs(), s.get_outputs(), s.get_overridable_initializers()),
    "metadata": lambda s, _: (s.get_modelmeta(), s._model_path, s._model_bytes, s.end_profiling()),
    "providers": lambda s, _: (s.set_providers([AZURE, CPU]), s.get_providers(), s.get_provider_options()),
    "what libraries read": lambda s, _: (s._providers, s._provider_options),
    "options": lambda s, _: s.get_session_options().intra_op_num_threads,
}


@pytest.mark.parametrize("call", CALLS)
def test_a_call_gives_what_onnxruntime_gives(call, path, strict):
    def made_by(module):
        options = module.SessionOptions()
        options.intra_op_num_threads = 2
        return plain(CALLS[call](module.InferenceSession(path, options, providers=[CPU]), module))

    assert made_by(ort) == made_by(onnxruntime)


@pytest.mark.parametrize("ir_version", [3, 10])
def test_the_interface_has_the_files_own_names(ir_version, strict):
    inputs = {"x": ("float16", [-1, "two words", None, "?"]), "w": ("float16", [1]), "flag": ("bool", [])}
    model = onnx_model([make_node("Add", ["x", "w"], ["y"])], inputs, ["y"], {"w": np.float16([1])}, opset=8)
    model.ir_version, model.model_version = ir_version, 7

    def described_by(module):
        options = module.SessionOptions()
        options.add_free_dimension_override_by_name("?", 5)
        session = module.InferenceSession(model.SerializeToString(), options)
        session.get_inputs()[0].shape[0] = 1
        return plain([CALLS[name](session, module) for name in ("the interface", "metadata")])

    assert described_by(ort) == described_by(onnxruntime)


def test_an_initializer_is_overridden(strict):
    inputs, x = {"x": ("float32", [2]), "w": ("float32", [2])}, np.float32([1, 2])
    model = onnx_model([make_node("Add", ["x", "w"], ["y"])], inputs, ["y"], {"w": 10 * x}).SerializeToString()
    for given in ({"x": x}, {"x": x, "w": -x}, {"x": x, "w": None}):
        ours, theirs = (module.InferenceSession(model).run(None, given) for module in (ort, onnxruntime))
        assert plain(ours) == plain(theirs)


BAD_CALLS = [
    (None, {"ids": np.arange(2)}, ValueError, "'scale'. are missing"),
    (["table"], feeds(), InvalidArgument, "unknown output 'table'"),
    (None, feeds() | {"idz": np.arange(2)}, InvalidArgument, "unknown input 'idz'"),
    (None, feeds() | {"ids": np.int32([0, 1])}, InvalidArgument, "has dtype int32"),
    (None, feeds() | {"ids": np.array([0, 9])}, InvalidArgument, "index 9 is out of range"),
]


@pytest.mark.parametrize(("names", "inputs", "theirs", "ours"), BAD_CALLS)
def test_a_bad_call_raises_onnxruntimes_error(names, inputs, theirs, ours, path, capfd, monkeypatch):
    with pytest.raises(theirs):
        ort.InferenceSession(path).run(names, inputs)
    assert "graphkiln:" not in capfd.readouterr().err
    monkeypatch.setattr(settings, "current", settings.Settings(installed=True, strict=True))
    with pytest.raises(gk.GraphkilnError, match=ours) as raised:
        ort.InferenceSession(path).run(names, inputs)
    assert isinstance(raised.value, theirs)


def test_a_bad_file_raises_onnxruntimes_error(tmp_path, capsys):
    with pytest.raises(NoSuchFile):
        ort.InferenceSession(tmp_path / "absent.onnx")
    with pytest.raises(InvalidProtobuf):
        ort.InferenceSession(b"no model")
    assert not capsys.readouterr().err


def test_an_output_that_does_not_fit_its_binding_writes_nothing(path, strict):
    session = ort.InferenceSession(path)
    binding, rows = session.io_binding(), np.zeros((2, 3), np.float32)
    for name, x in feeds().items():
        binding.bind_cpu_input(name, x)
    binding.bind_ortvalue_output("rows", ort.OrtValue.ortvalue_from_numpy(rows))
    binding.bind_ortvalue_output("scaled", ort.OrtValue.ortvalue_from_shape_and_type([1, 3], np.float32))
    with pytest.raises(gk.GraphkilnError, match=r"'scaled' is float32\[2, 3\], but is bound to float32\[1, 3\]"):
        session.run_with_iobinding(binding)
    assert not rows.any()


def test_a_refused_model_runs_on_onnxruntime_and_is_named_once(tmp_path, capsys, monkeypatch):
    path = write(tmp_path / "words.onnx", refused())
    for _ in range(2):
        assert ort.InferenceSession(path).run(None, {"x": np.array(["clay"])})[0].tolist() == ["clay"]
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith(f"graphkiln: onnxruntime runs {path}: ") and "STRING" in line
    monkeypatch.setattr(settings, "current", settings.Settings(strict=True))
    with pytest.raises(gk.GraphkilnError, match=r"words\.onnx: .*STRING"):
        ort.InferenceSession(path)


@pytest.mark.parametrize("module", [ort, onnxruntime])
def test_weights_in_the_options_are_heeded(module, path, capsys):
    options, table = module.SessionOptions(), module.OrtValue.ortvalue_from_numpy(-TABLE)
    options.add_initializer("table", table)
    options.graph_optimization_level = module.GraphOptimizationLevel.ORT_ENABLE_BASIC
    assert ort.InferenceSession(path, options).run(["rows"], feeds())[0].tolist() == (-TABLE[:2]).tolist()
    assert capsys.readouterr().err.endswith("m.onnx: the session asks for weights from its options\n")


@pytest.mark.filterwarnings("ignore:Specified provider")
@pytest.mark.parametrize(("providers", "ours"), [([CUDA, (CPU, {})], True), ([CUDA], False), ([AZURE], True)])
def test_another_provider_is_onnxruntimes(providers, ours, path, capsys):
    session = ort.InferenceSession(path, providers=providers)
    assert session.get_providers() == onnxruntime.InferenceSession(path, providers=providers).get_providers()
    assert isinstance(session.io_binding(), ort.IOBinding) == ours
    assert (f"asks for {providers[0]}" in capsys.readouterr().err) != ours


def test_a_refused_call_runs_on_onnxruntime_though_the_file_has_gone(tmp_path, capsys, monkeypatch):
    session = ort.InferenceSession(path := write(tmp_path / "m.onnx", scaled(LARGE)))
    path.unlink()
    with monkeypatch.context() as broken:
        broken.setattr("graphkiln.engine.session.Session.run", lambda *_: 1 / 0)
        assert [session.run(["rows"], feeds())[0].tolist() for _ in range(2)] == [TABLE[:2].tolist()] * 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "runs some calls of" in line and "ZeroDivisionError" in line


@pytest.mark.parametrize(
    "during", ["graphkiln.engine.session.Session.run", "graphkiln.integrations.ort.content.FileIO"]
)
def test_what_a_signal_handler_raises_reaches_the_application(during, path, capsys, monkeypatch):
    def time_out(*_):
        raise TimeoutError("the task's own")

    before = signal.signal(signal.SIGUSR1, time_out)
    try:
        with monkeypatch.context() as interrupted, pytest.raises(TimeoutError, match="the task's own"):
            interrupted.setattr(during, lambda *_: signal.raise_signal(signal.SIGUSR1))
            ort.InferenceSession(path).run(None, feeds())
        try:
            signal.raise_signal(signal.SIGUSR1)
        except TimeoutError:  # One that is being handled is not raised again.
            with pytest.raises(InvalidArgument):
                ort.InferenceSession(path).run(["absent"], feeds())
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert ort.InferenceSession(path).onnxruntime_session() is None
    assert "graphkiln:" not in capsys.readouterr().err


def test_an_asynchronous_run_takes_the_feeds_of_its_call(path, strict, monkeypatch):
    session, inputs, results, threads = ort.InferenceSession(path), feeds(), [], []
    monkeypatch.setattr(threading.Thread, "start", lambda thread: threads.append(thread))
    session.run_async(["rows"], inputs, lambda outputs, *_: results.extend(outputs), None)
    inputs["ids"] = np.array([3, 3])
    threads[0].run()
    assert results[0].tolist() == TABLE[:2].tolist()


@pytest.mark.parametrize(
    ("again", "total", "ours"),
    [("Less (i, two)", 3, False), ("Identity (c)", 9, True), ("Constant <value = bool {1}> ()", 9, True)],
)
def test_a_body_ends_a_loop_without_a_condition_as_in_onnxruntime(again, total, ours):
    model = parsed(f"""g (int64 count, int64 x) => (int64 y) <int64 one = {{1}}, int64 two = {{2}}> {{
      y = Loop (count, "", x) <body = b (int64 i, bool c, int64 v) => (bool again, int64 w) {{
        w = Add (v, one)  again = {again}
      }}> }}""")
    session = ort.InferenceSession(model.SerializeToString())
    assert session.run(None, {"count": np.array(9), "x": np.array(0)}) == [total]
    assert (session.onnxruntime_session() is None) == ours


def test_an_application_is_warned_once(monkeypatch, caplog):
    monkeypatch.setattr(settings, "current", settings.Settings(installed=True))
    monkeypatch.setattr(reports, "_warned", set())
    for model in "aab":
        log.warning("skip_padding saves no work in %r", model)
    assert caplog.messages == [f"skip_padding saves no work in {model!r}" for model in "ab"]


def test_a_second_session_reads_nothing(tmp_path, strict, monkeypatch):
    monkeypatch.setattr(content, "_SETTLED_SECONDS", -1)
    ort.InferenceSession(path := write(tmp_path / "m.onnx", scaled(LARGE)))
    monkeypatch.setattr(content, "digest_file", None)
    monkeypatch.setattr("graphkiln.engine.programs.Programs", None)
    assert ort.InferenceSession(path).run(["rows"], feeds())[0].tolist() == TABLE[:2].tolist()


@pytest.mark.parametrize("external", [False, True])
def test_a_new_session_sees_a_new_file(external, tmp_path, strict):
    options = {"save_as_external_data": external, "location": "weights", "size_threshold": 0}
    sessions = []
    for table in (TABLE, -TABLE):
        (tmp_path / "weights").unlink(missing_ok=True)
        sessions.append(ort.InferenceSession(write(tmp_path / "m.onnx", scaled(table), **options)))
    assert [each.run(["rows"], feeds())[0][1, 0] for each in sessions] == [3, -3]


def test_a_subclass_may_use_any_names(path, strict):
    class Mine(ort.InferenceSession):
        def __init__(self, name):
            super().__init__(os.fspath(name), providers=[CPU])
            self._router = self._session = self.model = None

    assert Mine(path).run(["rows"], feeds())[0].tolist() == TABLE[:2].tolist()
    assert not hasattr(Mine(path), "absent")


def test_it_works_without_onnxruntime(path):
    script = """
    import sys
    from importlib.machinery import PathFinder

    find = PathFinder.find_spec
    PathFinder.find_spec = lambda name, *rest: None if name == "onnxruntime" else find(name, *rest)
    from graphkiln import ort

    inputs = {"ids": [1], "scale": [[2]]}
    print(ort.InferenceSession(sys.argv[1]).run(["scaled"], inputs)[0], "onnxruntime" in sys.modules)
    ort.install()
    import onnxruntime

    print(onnxruntime.InferenceSession(sys.argv[1], onnxruntime.SessionOptions()).run(["rows"], inputs)[0])
    """
    assert python(script, path) == "[[ 6.  8. 10.]] False\n[[3. 4. 5.]]"


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"precision": "half"}, "precision must be"),
        ({"state": "auto"}, "no option 'state'"),
        ({"threads": 0}, "threads"),
    ],
)
def test_install_refuses_bad_options_at_once(options, complaint):
    with pytest.raises(gk.GraphkilnError, match=complaint):
        ort.install(**options)
    assert not settings.current.installed
