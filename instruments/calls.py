"""Runs a model for an instrument, on a copy of its state, and notes which of its programs serve."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from graphkiln.base.errors import GraphkilnError, NonFiniteError
from graphkiln.engine.cases import Case
from graphkiln.engine.pieces import in_pieces
from graphkiln.engine.programs import Compiled, Programs, View
from graphkiln.engine.runner import Runner
from graphkiln.engine.session import Session
from graphkiln.ir.dtypes import Array
from graphkiln.ir.plan.options import Part
from graphkiln.ir.signature import SharedLengthError
from graphkiln.runtime.executor import Executable, Executor, Feeds
from graphkiln.runtime.held import held_in

_PIECE = 8192  # Positions, as by default in `Model.iterate`.


@dataclass(frozen=True)
class Call:
    """One run of one program."""

    program: Compiled
    feeds: Feeds
    state: Mapping[str, Array]

    def executor(self, executable: Executable | None = None) -> Executor:
        """One that is ready for this run, by default on the program's own plan."""
        executor = (executable or self.program.executable).executor()
        executor.start_from(held_in(self.program.recipe.device.memory, self.state), self.feeds)
        return executor


class _Recorder(Runner):
    def __init__(self, programs: Programs) -> None:
        super().__init__(programs, view=View())
        self.calls: dict[Case, Call] = {}  # The last that each program has served.

    def attempt(self, program: Compiled, feeds: Feeds, ends: bool) -> dict[str, Any]:
        if not ends or program.case not in self.calls:
            self.calls[program.case] = Call(program, feeds, self.state())
        try:
            return super().attempt(program, feeds, ends)
        except (NonFiniteError, SharedLengthError):
            del self.calls[program.case]
            raise


def call_of(session: Session, feeds: Feeds) -> Call:
    """The one that `session.run` would make next. It may be one that fails."""
    recorder = _Recorder(session.programs)
    recorder.set_state(session.state())
    try:
        recorder.run(feeds)
    except GraphkilnError:
        if not recorder.calls:
            raise
    return recorder.calls.popitem()[1]


def calls_of(session: Session, cases: Sequence[Feeds]) -> list[Call]:
    """One for each program that these feeds use."""
    recorder = _Recorder(session.programs)
    recorder.set_state(session.state())
    for _ in exercise(recorder, cases):
        pass
    return list(recorder.calls.values())


def exercise(runner: Runner, cases: Sequence[Feeds]) -> Iterator[list[dict[str, Any]]]:
    """Runs the cases in order, in every way that the model can, and yields each result as a list of its pieces."""
    programs = runner.programs
    if programs.streams_inputs:
        yield [*map(runner.run, cases), runner.flush()]
        return
    for feeds in cases:
        yield [runner.run(feeds)]
        if programs.streams_outputs:
            with runner.lock:
                head, values = runner.serve(programs.program(Case(part=Part.HEAD)), feeds)
            yield list(in_pieces(runner, head, values, _PIECE))
