"""Writes what an answer may be as a grammar, in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from graphkiln.base.errors import GraphkilnError
from graphkiln.llm.answers import Thinking
from graphkiln.llm.calls import Schema, bare_types, properties_of
from graphkiln.llm.formats import CallFormat, Dialect

# A model that may write any number of blanks often writes nothing else.
_COMPACT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_LENIENT = {"lenient": True, "coerce_one_of": True}
_COMMON = (r"TEXT: /(?s:.*)/", r"BLANKS: /[ \n]{1,4}/", r'value[lazy]: TEXT "</parameter>"')
# Templates write these as Python does, or as JSON does.
_CONSTANTS = {"boolean": ("True", "False", "true", "false"), "null": ("None", "null")}
_FIELDS = re.compile(r"(NAME|ARGUMENTS|PARAMETERS|\bCALLS\b|\s+)")


class Tool(NamedTuple):
    name: str
    parameters: Schema
    strict: bool  # If not, the keywords of its schema that cannot be enforced are left out.


class Calling(NamedTuple):
    tools: Sequence[Tool]
    required: bool
    several: bool


def answer_grammar(dialect: Dialect, thinking: Thinking, schema: Schema | None, calling: Calling | None = None) -> str:
    """Any reasoning is free. Then come calls, or else JSON that fits `schema`, or any text if there is none."""
    rules, answers = list(_COMMON), []
    opener, closer = map(_quoted, dialect.thoughts)
    if thinking is Thinking.BEGUN:
        start = "(thought BLANKS?)"
        rules.append(f"thought[lazy]: TEXT {closer}")
    elif thinking is Thinking.POSSIBLE and dialect.reasons:
        start = '(thought BLANKS? | " ")?'
        rules.append(f"thought[lazy]: BLANKS? {opener} TEXT {closer}")
    else:
        start = '" "?'

    required = calling is not None and calling.required
    if schema is not None and not required:
        lead = f"{_quoted(dialect.calls.lead)}? " if dialect.calls.lead else ""
        answers.append(lead + _json(schema))
    if calling:
        form = dialect.calls
        rules += _call_rules(form, calling)
        opener = _quoted(form.opener)
        answers.append(f"{opener}? calls" if form.bare else f"{opener} calls")
        if schema is None and not required:
            answers += ["PROSE", "preamble calls"]
            unlike_a_call = f" & ~(/\\s*/ ({' | '.join(map(_quoted, form.bare))}) TEXT)" if form.bare else ""
            rules += [f"PROSE: TEXT{unlike_a_call}", f"preamble[lazy]: PROSE {opener}"]
    return "\n".join([f"start: {start} answer", f"answer: {' | '.join(answers)}", *rules])


def _call_rules(form: CallFormat, calling: Calling) -> list[str]:
    """`calls` is all that follows the opener."""
    calls = f"call ({_spelled(form.between)} call)*" if calling.several and form.between else "call"
    options = []
    for tool in calling.tools:
        fields = {"NAME": _quoted(tool.name)}
        if "PARAMETERS" in form.call:
            fields["PARAMETERS"] = _tagged(tool)
        else:
            fields["ARGUMENTS"] = _json(_closed(tool.parameters), tool.strict)
        options.append(_spelled(form.call, **fields))
    return [f"calls: {_spelled(form.body + form.closer, CALLS=calls)}", "call: " + "\n    | ".join(options)]


def _spelled(layout: str, **fields: str) -> str:
    """The layout's own blanks are optional."""
    pieces = filter(None, _FIELDS.split(layout))
    return " ".join("BLANKS?" if piece.isspace() else fields.get(piece, _quoted(piece)) for piece in pieces)


def _closed(parameters: Schema) -> Schema:
    """A tool takes only the arguments that it lists, unless it says otherwise."""
    if parameters.keys() <= {"type", "title", "description"} or "properties" in parameters:
        return {"type": "object", "additionalProperties": False, **parameters}
    return {"type": "object", **parameters}


def _tagged(tool: Tool) -> str:
    """Strings go without quotes where any will do, or one of a list. All else but a constant is JSON."""
    definitions = {key: tool.parameters[key] for key in ("$defs", "definitions") if key in tool.parameters}
    required, tags = tool.parameters.get("required"), []
    if tool.strict and (others := tool.parameters.keys() & {"$ref", "allOf", "anyOf", "oneOf"}):
        raise GraphkilnError(f"this model writes each argument by itself, so {min(others)} cannot be enforced on them")
    for name, schema in properties_of(tool.parameters).items():
        types = bare_types(schema)
        match schema:
            case {"type": "string", "enum": [_, *_] as words} if all(map(_is_word, words)):
                value = f'({" | ".join(map(_quoted, words))}) "\\n</parameter>"'
            case _ if "string" in types and types <= {"string", *_CONSTANTS}:
                value = "value"
            case _ if types and types <= _CONSTANTS.keys():
                constants = [word for kind in sorted(types) for word in _CONSTANTS[kind]]
                value = f'({" | ".join(map(_quoted, constants))}) "\\n</parameter>"'
            case _:
                own = schema if isinstance(schema, Mapping) else {"allOf": [schema]}
                value = _json({**definitions, **own}, tool.strict) + ' "\\n</parameter>"'
        opening = _quoted(f"<parameter={name}>\n")
        tag = f"({opening} {value} BLANKS?)"
        tags.append(tag if isinstance(required, list) and name in required else f"{tag}?")
    return " ".join(tags)


def _is_word(value: object) -> bool:
    return isinstance(value, str) and value[:1].isalpha() and "<" not in value


def _json(schema: Any, strict: bool = True) -> str:
    if not isinstance(schema, Mapping):
        raise GraphkilnError(f"a schema is a dict in the form of JSON Schema, not {schema!r:.60}")
    options = _COMPACT if strict else _COMPACT | _LENIENT
    try:
        return "%json " + json.dumps({**schema, "x-guidance": options}, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise GraphkilnError(f"the schema is not JSON: {error}") from None


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
