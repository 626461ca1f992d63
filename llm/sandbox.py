"""Jinja's sandbox, which keeps a template from Python's objects, with limits on its work as well."""

from collections.abc import Iterable, Iterator, Mapping, Sized
from types import CodeType
from typing import Any, TypeVar

from jinja2 import nodes
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

T = TypeVar("T")

_MAX_SOURCE = 1 << 18  # Characters. The longest real templates have about 20,000.
_MAX_STEPS = 1 << 20  # Calls, and turns of loops.
_MAX_LENGTH = 1 << 25  # Of a text or a list.
_MAX_BITS = 1 << 12


class Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("+", "*", "**"))
    _steps = 0

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.filters |= {"_counted": self._counted, "_bounded": _bounded}

    def metered(self, template: str) -> CodeType:
        """Any sandbox with the same options can render the result, and counts the steps for itself."""
        _limit(len(template), _MAX_SOURCE, "characters of source")
        return self.compile(_Metering().visit(self.parse(template)).set_environment(self))

    def render(self, code: CodeType, values: Mapping[str, Any]) -> str:
        pieces, length = [], 0
        for piece in self.template_class.from_code(self, code, self.globals).generate(values):
            length += len(piece)
            _limit(length, _MAX_LENGTH, "characters of output")
            pieces.append(piece)
        return "".join(pieces)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._step()
        return _bounded(super().call(context, function, *args, **kwargs))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        """Products and powers are sized before they are computed."""
        match operator, left, right:
            case "**", int(), int():
                _limit(left.bit_length() * right, _MAX_BITS, "bits in a number")
            case "*", int(), int():
                _limit(left.bit_length() + right.bit_length(), _MAX_BITS, "bits in a number")
            case ("*", Sized() as items, int(times)) | ("*", int(times), Sized() as items):
                _limit(len(items) * times, _MAX_LENGTH, "items in a value")
        return _bounded(super().call_binop(context, operator, left, right))

    def _counted(self, items: Iterable[T]) -> Iterator[T]:
        for item in items:
            self._step()
            yield item

    def _step(self) -> None:
        self._steps += 1
        _limit(self._steps, _MAX_STEPS, "steps")


class _Metering(NodeTransformer):
    """Passes loops and `~`, for which the sandbox has no hooks, through our filters."""

    def visit_For(self, node: nodes.For) -> nodes.Node:
        self.generic_visit(node)
        node.iter = _through("_counted", node.iter)
        return node

    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:
        return _through("_bounded", self.generic_visit(node))


def _through(name: str, node: nodes.Node) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


def _bounded(value: T) -> T:
    if isinstance(value, str | list | tuple):
        _limit(len(value), _MAX_LENGTH, "items in a value")
    return value


def _limit(count: int, most: int, things: str) -> None:
    if count > most:
        raise ValueError(f"it needs more than {most} {things}")
