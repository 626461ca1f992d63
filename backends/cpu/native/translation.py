"""Translates a function's syntax tree to Numba's IR.

The language is a structured subset of Python. A name is visible from its first assignment to the end of that block.
Operators and subscripts are calls like any other, and a call of a plain function is inlined.
"""

import ast
import inspect
import itertools
import operator
from collections import ChainMap, Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from numba.core import ir
from numba.core.bytecode import FunctionIdentity

from graphkiln.backends.cpu.native.primitives import Primitive

_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod, ast.LShift: operator.lshift, ast.RShift: operator.rshift,
    ast.BitAnd: operator.and_, ast.BitOr: operator.or_, ast.BitXor: operator.xor, ast.USub: operator.neg,
    ast.Invert: operator.invert, ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Lt: operator.lt,
    ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge,
}  # fmt: skip
_NOWHERE = ir.Loc("kernel", 1)


def translate(tree: ast.FunctionDef, names: Mapping[object, Any]) -> tuple[Any, set[str]]:
    """The FunctionIR, and its variables that are assigned only once. `names` has the globals and the operators."""
    translator, parameters = _Translator(names), [arg.arg for arg in tree.args.args]
    arguments = [translator.temporary(ir.Arg(name, number, _NOWHERE)) for number, name in enumerate(parameters)]
    translator.function(tree, arguments)
    if not isinstance(tree.body[-1], ast.Return):
        translator.statement(ast.Return(ast.Constant(0)))
    identity = FunctionIdentity.from_function(translate)
    blocks = translator.blocks_in_order()
    return ir.FunctionIR(blocks, False, identity, _NOWHERE, {}, len(parameters), parameters), translator.temporaries


class _Translator:
    def __init__(self, names: Mapping[object, Any]) -> None:
        self.globals, self.scope, self.numbers = names, ir.Scope(None, _NOWHERE), itertools.count()
        self.temporaries: set[str] = set()
        self.locals: ChainMap[str, Any] = ChainMap()
        self.values: ChainMap[tuple[object, ...], Any] = ChainMap()  # Pure operations that are already computed here.
        self.constants: dict[tuple[type, str], Any] = {}
        self.known: dict[str, Any] = {}  # The value of each constant's variable.
        self.reassigned: set[str] = set()
        self.loops: list[tuple[Any, Any]] = []  # Where `continue` and `break` go.
        self.prologue, self.block = self.new_block(), self.new_block()
        self.blocks = [self.prologue, self.block]  # Each after those that dominate it.

    # Blocks

    def new_block(self) -> Any:
        return ir.Block(self.scope, _NOWHERE)

    def start(self, block: Any) -> None:
        self.jump(block)
        self.blocks.append(block)
        self.block = block

    def end(self, terminator: Any) -> None:
        if not self.block.is_terminated:
            self.block.append(terminator)

    def jump(self, block: Any) -> None:
        self.end(ir.Jump(block, _NOWHERE))

    def blocks_in_order(self) -> dict[int, Any]:
        """Until now, a jump has held its block in place of a label."""
        self.prologue.append(ir.Jump(self.blocks[1], _NOWHERE))
        labels = {id(block): label for label, block in enumerate(self.blocks)}
        for last in (block.body[-1] for block in self.blocks):
            for field in vars(last).keys() & {"target", "truebr", "falsebr"}:
                setattr(last, field, labels[id(getattr(last, field))])
        return dict(enumerate(self.blocks))

    @contextmanager
    def nested(self) -> Iterator[None]:
        outer = self.locals, self.values
        self.locals, self.values = self.locals.new_child(), self.values.new_child()
        yield
        self.locals, self.values = outer

    # Values

    def variable(self) -> Any:
        return ir.Var(self.scope, f"${next(self.numbers)}", _NOWHERE)

    def assign(self, target: Any, value: Any, block: Any = None) -> Any:
        (block or self.block).append(ir.Assign(value, target, _NOWHERE))
        return target

    def temporary(self, value: Any, block: Any = None) -> Any:
        target = self.variable()
        self.temporaries.add(target.name)
        return self.assign(target, value, block)

    def constant(self, value: Any) -> Any:
        key = type(value), repr(value)
        if key not in self.constants:
            held = ir.Global(key[1], value, _NOWHERE) if isinstance(value, Primitive) else ir.Const(value, _NOWHERE)
            self.constants[key] = found = self.temporary(held, self.prologue)
            self.known[found.name] = value
        return self.constants[key]

    def call(self, primitive: Primitive, args: Sequence[Any]) -> Any:
        key = primitive, *(arg.name for arg in args)
        if not (primitive.pure and key in self.values):
            self.values[key] = self.temporary(ir.Expr.call(self.constant(primitive), args, (), _NOWHERE))
        return self.values[key]

    def operate(self, function: Callable[..., Any], *args: Any) -> Any:
        if all(arg.name in self.known for arg in args):
            return self.constant(function(*(self.known[arg.name] for arg in args)))
        return self.call(self.globals[function], args)

    def value(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value):
                return self.constant(value)
            case ast.Name(name) if name in self.locals:
                found = self.locals[name]
                return found if found.name in self.temporaries else self.temporary(found)
            case ast.Name(name):
                return self.constant(self.globals[name])
            case ast.Attribute(ast.Name(module), name):
                return self.constant(getattr(self.globals[module], name))
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                return self.operate(_OPERATORS[type(op)], self.value(left), self.value(right))
            case ast.UnaryOp(op, operand):
                return self.operate(_OPERATORS[type(op)], self.value(operand))
            case ast.Subscript(pointer, index):
                return self.operate(operator.getitem, self.value(pointer), self.value(index))
            case ast.Tuple(items):
                return self.temporary(ir.Expr.build_tuple(list(map(self.value, items)), _NOWHERE))
            case ast.IfExp(test, usual, otherwise):
                result = self.variable()
                self.choose(test, *(lambda x=x: self.assign(result, self.value(x)) for x in (usual, otherwise)))
                return self.temporary(result)
            case ast.Call(ast.Name(name), positional, keywords):
                callee, args = self.globals[name], list(map(self.value, positional))
                if not isinstance(callee, Primitive):
                    return self.inline(callee, args)
                named = {str(keyword.arg): self.value(keyword.value) for keyword in keywords}
                return self.call(callee, callee.arrange(args, named, self.constant))
        raise SyntaxError(f"a kernel cannot compute `{ast.unparse(node)}`")

    def test(self, node: ast.expr, true: Any, false: Any) -> None:
        """Ends the block with a jump to one of two others. What only some paths compute is not kept."""
        match node:
            case ast.UnaryOp(ast.Not(), operand):
                self.test(operand, false, true)
            case ast.Compare(left, [first, second], [middle, right]):
                halves: list[ast.expr] = [ast.Compare(left, [first], [middle]), ast.Compare(middle, [second], [right])]
                self.test(ast.BoolOp(ast.And(), halves), true, false)
            case ast.BoolOp(op, [first, *rest]) if rest:
                further = self.new_block()
                self.test(first, *((further, false) if isinstance(op, ast.And) else (true, further)))
                self.start(further)
                with self.nested():
                    self.test(ast.BoolOp(op, rest) if rest[1:] else rest[0], true, false)
            case _:
                self.end(ir.Branch(self.value(node), true, false, _NOWHERE))

    # Statements

    def inline(self, callee: Any, args: Sequence[Any]) -> None:
        outer, self.globals = self.globals, {**self.globals, **callee.__globals__}
        self.function(syntax_tree(callee), args)
        self.globals = outer

    def function(self, tree: ast.FunctionDef, args: Sequence[Any]) -> None:
        stores = Counter(n.id for n in ast.walk(tree) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store))
        outer = self.locals, self.reassigned
        self.locals = ChainMap(dict(zip((arg.arg for arg in tree.args.args), args, strict=True)))
        self.reassigned = {name for name, count in stores.items() if count > 1}
        self.statements(tree.body)
        self.locals, self.reassigned = outer

    def statements(self, body: Sequence[ast.stmt]) -> None:
        for statement in body:
            self.statement(statement)

    def statement(self, node: ast.stmt) -> None:
        match node:
            case ast.Expr(ast.Constant()):  # A docstring.
                pass
            case ast.Expr(value):
                self.value(value)
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)):
                for target, found in zip(targets, list(map(self.value, values)), strict=True):
                    self.store(target, found)
            case ast.Assign(targets, value):
                found = self.value(value)
                for target in targets:
                    self.store(target, found)
            case ast.AugAssign(target, op, value):
                self.store(target, self.value(ast.BinOp(target, op, value)))
            case ast.If(test, body, otherwise):
                self.choose(test, lambda: self.statements(body), lambda: self.statements(otherwise))
            case ast.While(test, body, []):
                self.loop(lambda true, false: self.test(test, true, false), lambda: self.statements(body), lambda: None)
            case ast.For(ast.Name(name), ast.Call(ast.Name("range"), bounds), body, []):
                self.count(name, list(map(self.value, bounds)), body)
            case ast.For(ast.Name(name), ast.Tuple(items), body, []):  # Unrolled.
                for item in items:
                    with self.nested():
                        self.locals[name] = self.value(item)
                        self.statements(body)
            case ast.Continue() | ast.Break():
                latch, after = self.loops[-1]
                self.jump(after if isinstance(node, ast.Break) else latch)
            case ast.Return(ast.expr() as value):
                self.end(ir.Return(self.temporary(ir.Expr.cast(self.value(value), _NOWHERE)), _NOWHERE))
            case _:
                raise SyntaxError(f"a kernel cannot do `{ast.unparse(node)}`")

    def store(self, target: ast.expr, value: Any) -> None:
        match target:
            case ast.Subscript(pointer, index):
                self.operate(operator.setitem, self.value(pointer), self.value(index), value)
            case ast.Name(name) if name in self.locals.parents and name not in self.locals.maps[0]:
                assert self.locals[name].name not in self.temporaries, f"{name} is a parameter or a loop's counter"
                self.assign(self.locals[name], value)
            case ast.Name(name):
                self.locals[name] = self.assign(self.variable(), value) if name in self.reassigned else value
            case _:
                raise SyntaxError(f"a kernel cannot assign to `{ast.unparse(target)}`")

    def choose(self, test: ast.expr, *sides: Callable[[], object]) -> None:
        true, false, after = self.new_block(), self.new_block(), self.new_block()
        self.test(test, true, false)
        for block, side in zip((true, false), sides, strict=True):
            self.start(block)
            with self.nested():
                side()
            self.jump(after)
        self.start(after)

    def loop(self, test: Callable[[Any, Any], None], body: Callable[[], None], advance: Callable[[], object]) -> None:
        head, inside, latch, after = (self.new_block() for _ in range(4))
        self.start(head)
        with self.nested():
            test(inside, after)
            self.start(inside)
            self.loops.append((latch, after))
            with self.nested():
                body()
            self.loops.pop()
            self.start(latch)
            advance()
            self.jump(head)
        self.start(after)

    def count(self, name: str, bounds: list[Any], body: Sequence[ast.stmt]) -> None:
        """A loop over a range, whose step must be positive."""
        zero, one = self.constant(0), self.constant(1)
        start, stop, step, *_ = (zero, *bounds, one) if len(bounds) == 1 else (*bounds, one)
        counter = self.assign(self.variable(), start)

        def test(inside: Any, after: Any) -> None:
            self.locals[name] = self.temporary(counter)
            self.end(ir.Branch(self.operate(operator.lt, self.locals[name], stop), inside, after, _NOWHERE))

        self.loop(
            test,
            lambda: self.statements(body),
            lambda: self.assign(counter, self.operate(operator.add, self.locals[name], step)),
        )


def syntax_tree(function: Callable[..., Any] | str) -> ast.FunctionDef:
    (tree,) = ast.parse(function if isinstance(function, str) else inspect.getsource(function)).body
    assert isinstance(tree, ast.FunctionDef)
    return tree
