"""Reads tool calls in each of the syntaxes that models write them in."""

import ast
import json
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

Schema = Mapping[str, Any]
Signatures = Mapping[str, Schema]  # The schema of each tool's arguments, by its name.


class Call(NamedTuple):
    name: str
    arguments: str  # A JSON object.


# Gives the calls that a text starts with, and the rest of it. It raises one of `MALFORMED`, or finds none.
Reader = Callable[[str, Signatures], tuple[list[Call], str]]
MALFORMED = (ValueError, TypeError, SyntaxError, RecursionError, MemoryError)

_JSON = json.JSONDecoder(strict=False)  # Models leave line breaks in strings.
_NEXT_OBJECT = re.compile(r"[\s;,]*(?=\{|\[\s*\{)")
_FUNCTION = re.compile(r"\s*<function=([^\s>]+)>")
_PARAMETER = re.compile(r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
_FUNCTION_END = re.compile(r"\s*</function>")
_STRING_OR_KEY = r'"(?:\\.|[^"\\])*"|([^\s{}\[\],:"<]+)(?=:)'
_TYPES = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object", type(None): "null"}
_CONSTANTS = {"true": True, "false": False, "null": None}
_ANNOTATIONS = {"title", "description", "default", "examples"}


def read_objects(text: str, signatures: Signatures) -> tuple[list[Call], str]:
    """`{"name": "f", "arguments": {"x": 1}}`, several of those, or a list of them."""
    found, end = [], 0
    while start := _NEXT_OBJECT.match(text, end):
        value, end = _JSON.raw_decode(text, start.end())
        for item in value if isinstance(value, list) else [value]:
            match item:
                case {"name": str(name), "arguments": arguments} | {"name": str(name), "parameters": arguments}:
                    found.append(_call(name, _JSON.decode(arguments) if isinstance(arguments, str) else arguments))
                case {"name": str(name)} if len(item) == 1:
                    found.append(_call(name, {}))
                case _:
                    raise ValueError("it is not a call")
    return found, text[end:]


def named_objects(head: str, tail: str = "") -> Reader:
    """A JSON object of arguments between two patterns. The first has the name as its group."""
    before, after = re.compile(rf"\s*{head}\s*"), re.compile(rf"\s*{tail}" if tail else "")

    def read(text: str, signatures: Signatures) -> tuple[list[Call], str]:
        found, end = [], 0
        while start := before.match(text, end):
            arguments, end = _JSON.raw_decode(text, start.end())
            end = _expect(after, text, end)
            found.append(_call(start[1], arguments))
        return found, text[end:]

    return read


def read_tags(text: str, signatures: Signatures) -> tuple[list[Call], str]:
    """`<function=f><parameter=x>1</parameter></function>`. Only the tool's schema says whether 1 is a string."""
    found, end = [], 0
    while function := _FUNCTION.match(text, end):
        signature, arguments, end = signatures.get(function[1], {}), {}, function.end()
        while parameter := _PARAMETER.match(text, end):
            schema = properties_of(signature).get(parameter[1])
            arguments[parameter[1]] = _typed(parameter[2], schema, signature)
            end = parameter.end()
        end = _expect(_FUNCTION_END, text, end)
        found.append(_call(function[1], arguments))
    return found, text[end:]


def read_python(text: str, signatures: Signatures) -> tuple[list[Call], str]:
    """`f(x=1)`, one on each line, or a list of them. Nothing is run."""
    nodes: list[ast.expr] = []
    for statement in ast.parse(text.strip()).body:
        match statement:
            case ast.Expr(ast.List(items)) | ast.Expr(ast.Call(ast.Name("print"), items)):
                nodes += items
            case ast.Expr(node):
                nodes.append(node)
            case _:
                raise ValueError("it is not a call")
    found = []
    for node in nodes:
        match node:
            case ast.Call(ast.Name(name), [], keywords) if all(keyword.arg for keyword in keywords):
                found.append(_call(name, {keyword.arg: _literal(keyword.value) for keyword in keywords}))
            case _:
                raise ValueError("it is not a call with named arguments")
    return found, ""


def escaped_by(quote: str) -> Reader:
    """`call:f{x:<escape>text<escape>}`, which is JSON with another quote, and with none around its keys."""
    parts = re.compile(f"{re.escape(quote)}(.*?){re.escape(quote)}|{_STRING_OR_KEY}", re.DOTALL)

    def quoted(part: re.Match[str]) -> str:
        return json.dumps(part[part.lastindex]) if part.lastindex else part[0]

    def read(text: str, signatures: Signatures) -> tuple[list[Call], str]:
        if not (call := re.fullmatch(r"\s*call:([^\s{]+)(.*)", text, re.DOTALL)):
            return [], text
        return [_call(call[1], _JSON.decode(parts.sub(quoted, call[2])))], ""

    return read


def properties_of(signature: Schema) -> Schema:
    properties = signature.get("properties")
    return properties if isinstance(properties, Mapping) else {}


def is_any_string(schema: object) -> bool:
    return bare_types(schema) == {"string"}


def bare_types(schema: object) -> set[str]:
    """Those of a schema that says nothing but which types a value may have. Any other has none."""
    if not isinstance(schema, Mapping) or len(schema.keys() - _ANNOTATIONS) != 1:
        return set()
    match schema:
        case {"type": str(name)}:
            return {name}
        case {"type": list(names)}:
            return set(map(str, names))
        case {"anyOf": list(options)} if all(found := list(map(bare_types, options))):
            return set().union(*found)
    return set()


def _call(name: str, arguments: object) -> Call:
    if not isinstance(arguments, dict | None):
        raise ValueError("the arguments are not an object")
    text = json.dumps(arguments or {}, ensure_ascii=False, allow_nan=False)
    (name + text).encode()  # An escape may have written half of a surrogate pair.
    return Call(name, text)


def _expect(pattern: re.Pattern[str], text: str, start: int) -> int:
    if not (found := pattern.match(text, start)):
        raise ValueError("the call is not closed")
    return found.end()


def _literal(node: ast.expr) -> Any:
    return _CONSTANTS[node.id] if isinstance(node, ast.Name) and node.id in _CONSTANTS else ast.literal_eval(node)


def _typed(text: str, schema: object, signature: Schema) -> Any:
    """A value that may be a string is one, unless it reads as another type that the schema has."""
    if is_any_string(schema):
        return text
    try:
        value = _JSON.decode(text)
    except MALFORMED:
        try:
            value = ast.literal_eval(text.strip())  # Templates write True and None.
        except MALFORMED:
            return text
    types = _types(schema, signature)
    if "number" in types:
        types.add("integer")
    if isinstance(value, str) or "string" not in types or _TYPES.get(type(value)) in types:
        return value
    return text


def _types(schema: object, signature: Schema) -> set[str]:
    match schema:
        case {"type": str(name)}:
            return {name}
        case {"type": list(names)}:
            return set(names)
        case {"enum": list(values)}:
            return {_TYPES.get(type(value), "string") for value in values}
        case {"anyOf": list(options)} | {"oneOf": list(options)} | {"allOf": list(options)}:
            return {name for option in options for name in _types(option, signature)}
        case {"$ref": str(pointer)}:
            target: Any = signature
            for key in pointer.split("/")[1:]:
                target = target.get(key) if isinstance(target, Mapping) else None
            return _types(target, signature)
    return set()
