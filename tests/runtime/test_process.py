"""Forks, Ctrl-C and exit. Each test has a process of its own, and an alarm ends one that hangs."""

import textwrap

from tests.support import python

PRELUDE = """
import os, signal, sys, threading, time, numpy as np, graphkiln as gk
from graphkiln.backends import workers
from graphkiln.ir.plan import abi

signal.alarm(120)
signal.signal(signal.SIGINT, signal.default_int_handler)
builder = gk.Builder()
x, runs = builder.input("x", "float32", ["n", "n"]), builder.state("runs", np.int64(0))
builder.update(runs, runs + 1)
model = gk.compile(builder.build({"y": x @ x @ x @ x, "runs": runs}), threads=3)
model(np.ones((1, 1), "f"))
model.session.shared.reset()
(executor,), BIG = model.session.shared._executors.values(), np.zeros((6000, 6000), "f")

def count():
    y, runs = model(np.ones((200, 200), "f"))
    assert (y == 200**3).all()
    return int(runs)

def chain(length):
    builder = gk.Builder()
    x = builder.input("x", "float32", ["n"])
    return builder.build({f"y{step}": sum([x[: x.shape[0] // (step + 2)]] * (step + 1), 1) for step in range(length)})

def when(condition, action=lambda: None):
    while not condition():
        time.sleep(0.001)
    action()

def in_a_run():
    return executor._words[abi.POSTED] and executor._frame.sizes.symbols == {"n": 6000}

def start(target, *args):
    threading.Thread(target=target, args=args, daemon=True).start()

def interrupt():
    os.kill(os.getpid(), signal.SIGINT)

def in_a_child(action):
    if (child := os.fork()) == 0:
        signal.alarm(100)
        print(action(), end=" ", flush=True)
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0
"""


def run(script):
    return python(PRELUDE + textwrap.dedent(script))


def test_a_forked_child_runs_with_threads_of_its_own():
    script = """
    count()
    for _ in range(2):
        in_a_child(lambda: (count(), count(), sum(t.name.startswith("graphkiln") for t in threading.enumerate())))
    print(count())
    """
    assert run(script) == "(1, 2, 2) (1, 2, 2) 1"


def test_a_fork_in_another_threads_run_and_an_exit_in_it():
    """The child has the state from before that run. The parent's exit does not wait for it."""
    script = """
    count()
    start(lambda: [model(BIG), print("the run has ended")])
    when(in_a_run)
    in_a_child(lambda: (count(), count(), model.close()))
    """
    assert run(script) == "(1, 2, None)"


def test_a_fork_while_another_thread_holds_every_lock():
    script = """
    from graphkiln.ir.text import syntax
    from graphkiln.ir.graph import Graph
    scope, held = model.scope(mode="kernels"), threading.Event()
    def hold():
        of_a_property = getattr(Graph.nodes, "lock", threading.Lock())
        own = model.session.programs.lock, model.session.shared.lock
        with own[0], own[1], scope._changed, workers._pool.lock, syntax._parsing, of_a_property:
            held.set()
            threading.Event().wait()
    start(hold)
    held.wait()
    in_a_child(lambda: (count(), scope.next_frame()["seq"], gk.compile(chain(1))([1, 2]), model.runner().reset()))
    os._exit(0)
    """
    assert run(script) == "(0, 0, array([2.], dtype=float32), None)"


def test_a_fork_while_other_threads_open_and_close_a_scope():
    """The one is compiling, and the other waits for the runner, as it would for a long run."""
    script = """
    from graphkiln.instruments import scoping
    runner, waiting, forked = model.session.shared, threading.Event(), threading.Event()
    def pausing(function):
        def paused(*args):
            if threading.current_thread() is not threading.main_thread():
                waiting.set()
                forked.wait()
            return function(*args)
        return paused
    def watched():
        with model.scope(mode="kernels") as scope:
            return count(), scope.next_frame()["seq"]
    scoping.instrument, runner.release, scopes = pausing(scoping.instrument), pausing(runner.release), []
    for action in (lambda: scopes.append(model.scope(mode="kernels")), lambda: scopes[0].close()):
        waiting.clear(), forked.clear()
        (thread := threading.Thread(target=action)).start()
        waiting.wait()
        in_a_child(watched)
        forked.set()
        thread.join()
    """
    assert run(script) == "(0, 0) (0, 0)"


def test_a_child_compiles_while_its_parent_does(tmp_path):
    script = f"""
    os.environ["GRAPHKILN_CACHE_DIR"] = {str(tmp_path)!r}
    import contextlib
    from graphkiln.engine import loading
    begun, forked, models = threading.Event(), threading.Event(), []
    def pause(done, total):
        if done == 1:
            begun.set()
            forked.wait()
    usual, loading.shown_if_slow = loading.shown_if_slow, lambda: contextlib.nullcontext(pause)
    start(lambda: models.append(gk.compile(chain(3))))
    begun.wait()
    loading.shown_if_slow = usual
    in_a_child(lambda: [len(y) for y in gk.compile(chain(4))(np.zeros(60, "f"))])
    forked.set()
    when(lambda: models)
    print([len(y) for y in models[0](np.zeros(60, "f"))])
    """
    assert run(script) == "[30, 20, 15, 12] [30, 20, 15]"


def test_ctrl_c_stops_a_run_and_the_model_carries_on():
    """The second time, it is pressed again while the first is being handled."""
    script = """
    dispatcher = executor._frame.code.dispatcher
    def impatient(frame, walk=dispatcher.walk, presses=[KeyboardInterrupt]):
        if executor._words[abi.STATUS] == abi.CANCELLED and presses:
            raise presses.pop()
        return walk(frame)
    for dispatcher.walk in (dispatcher.walk, impatient):
        start(when, in_a_run, interrupt)
        try:
            model(BIG)
        except KeyboardInterrupt:
            print(executor._words[abi.STEP] < len(executor.plan.steps) - 1, executor._words[abi.POSTED], count())
    """
    assert run(script) == "True 0 0\nTrue 0 1"


def test_ctrl_c_stops_a_compile_and_leaves_nothing_behind(tmp_path):
    script = f"""
    os.environ["GRAPHKILN_CACHE_DIR"] = {str(tmp_path)!r}
    from graphkiln.runtime.storage.cache import Cache
    def kernels():
        return len(list(Cache().entries("kernels")))
    start(when, lambda: kernels() > 1, interrupt)
    try:
        gk.compile(chain(60))
    except KeyboardInterrupt:
        print(kernels() < 50, count(), gk.compile(chain(1))([1, 2]).size)
    workers._pool.stop_idle()
    try:
        os.waitpid(-1, os.WNOHANG)
    except ChildProcessError:
        print("no process is left")
    """
    assert run(script) == "True 0 1\nno process is left"
    assert not list(tmp_path.rglob("*.part"))


def test_exit_waits_for_no_thread_and_ends_the_compile_processes():
    script = """
    import atexit
    workers.warm_up("graphkiln.backends.cpu.native.codegen", 1)
    processes, scope = [worker.process for worker in workers._pool.idle], model.scope(mode="kernels")
    count()
    print([thread.name for thread in threading.enumerate() if not thread.daemon])
    atexit._run_exitfuncs()
    print({process.poll() is not None for process in processes})
    """
    assert run(script) == "['MainThread']\n{True}"


def test_a_signals_handler_may_close_the_model_that_it_interrupted():
    script = """
    def handler(*_):
        for call in (count, model.close, count):
            try:
                call()
            except gk.GraphkilnError as error:
                print(error)
        sys.exit()
    signal.signal(signal.SIGINT, handler)
    start(when, in_a_run, interrupt)
    model(BIG)
    """
    first, second = run(script).splitlines()
    assert ("has interrupted a run" in first, second) == (True, "the model is closed")
