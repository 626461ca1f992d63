"""The exceptions that graphkiln raises."""

import errno
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager


class GraphkilnError(Exception):
    """Something is wrong with a model, an input or a file. The message names it and says what was found."""


class ScopeTakenError(GraphkilnError):
    """A model has one scope at a time."""


class NoMemoryError(GraphkilnError):
    """The same may succeed once something else has been freed."""


class NonFiniteError(GraphkilnError):
    """A fast path met a value that it would spread to outputs that do not read it. The plain program must run."""


def unsupported_ops(framework: str, counts: Mapping[str, int]) -> GraphkilnError:
    listed = ", ".join(f"{name} ({n} {'nodes' if n > 1 else 'node'})" for name, n in sorted(counts.items()))
    return GraphkilnError(f"the model uses {framework} ops that are not supported: {listed}")


class NotCompiledError(Exception):
    """A program is not in the cache, and its caller does not wait for a compile. Nothing is wrong with the call."""

    def __init__(self, case: Hashable) -> None:
        super().__init__(case)
        self.case = case


def out_of_memory(task: str, error: Exception) -> NoMemoryError:
    detail = f" ({error!s:.200})" if str(error) else ""
    return NoMemoryError(f"there is not enough memory to {task}{detail}")


@contextmanager
def needs_memory(task: str) -> Iterator[None]:
    """Every entry point is within this, or decorated with it. `task` completes "not enough memory to"."""
    try:
        yield
    except MemoryError as error:
        raise out_of_memory(task, error) from error
    except (OSError, RuntimeError) as error:  # A mapping or a new process; or a new thread's stack.
        if getattr(error, "errno", None) == errno.ENOMEM or str(error) == "can't start new thread":
            raise out_of_memory(task, error) from error
        raise
