"""Sampled answers of SmolLM2 under JSON schemas: whether they are valid, and what the constraint costs."""

import json
from contextlib import closing
from statistics import median

import graphkiln as gk
from benchmarks.gguf_files import plain_q8_path

ANSWERS, TEMPERATURE, MAX_TOKENS = 20, 0.8, 900  # For each schema.


def _record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def _text(most):
    return {"type": "string", "maxLength": most}


def _whole(least, most):
    return {"type": "integer", "minimum": least, "maximum": most}


def _list(items, least, most):
    return {"type": "array", "items": items, "minItems": least, "maxItems": most}


# Texts and lists have bounds, since a model this small may never end one.
SCHEMAS = {
    "Describe a potter.": _record(name=_text(30), age=_whole(0, 120), retired={"type": "boolean"}),
    "Is 'I love this mug' positive?": _record(label={"enum": ["positive", "negative", "neutral"]}, why=_text(80)),
    "Name some colours.": _list(_text(16), 2, 5),
    "Give an address.": _record(
        street=_text(40), town=_record(name=_text(20), code={"type": "string", "pattern": "^[0-9]{5}$"})
    ),
    "Plan a meeting.": _record(day={"type": "string", "format": "date"}, guests=_list(_text(20), 1, 3)),
    "Write an order.": _record(lines=_list(_record(item=_text(20), count=_whole(1, 99)), 1, 3)),
    "Describe a shape.": {
        "anyOf": [
            _record(kind={"const": "circle"}, radius=_whole(1, 100)),
            _record(kind={"const": "box"}, sides=_list(_whole(1, 100), 2, 2)),
        ]
    },
    "Describe a book.": _record(title=_text(40), subtitle={"type": ["string", "null"], "maxLength": 40})
    | {"required": ["title"]},
    "Describe a journey.": _record(start={"$ref": "#/$defs/place"}, end={"$ref": "#/$defs/place"})
    | {"$defs": {"place": _record(city=_text(20), latitude=_whole(-90, 90))}},
    "Rate a film.": _record(stars={"type": "number", "minimum": 0, "maximum": 5, "multipleOf": 0.5}, review=_text(120)),
}


def typed(threads, rounds, workloads):
    """Each answer takes turns with a free one to the same prompt, which is as long at most. Steps include sampling."""
    import jsonschema

    valid, ratios, totals = 0, [], {True: [0, 0.0], False: [0, 0.0]}
    with closing(gk.LanguageModel(plain_q8_path(), threads=threads, context=1024)) as llm:

        def answer(prompt, seed, count, schema):
            text = "".join(llm.generate(prompt, count, TEMPERATURE, seed=seed, chat=True, schema=schema))
            totals[schema is not None][0] += llm.usage.steps
            totals[schema is not None][1] += llm.usage.step_seconds
            return text, llm.usage

        list(llm.generate("Warm up.", 8, chat=True, schema={"type": "object"}))
        for question, schema in SCHEMAS.items():
            prompt, validator = f"{question} Answer in JSON.", jsonschema.Draft202012Validator(schema)
            for seed in range(ANSWERS):
                text, bound = answer(prompt, seed, MAX_TOKENS, schema)
                valid += bound.finish_reason == "stop" and validator.is_valid(json.loads(text))
                _, free = answer(prompt, seed, bound.tokens, None)
                if free.steps:
                    ratios.append(bound.steps / bound.step_seconds / (free.steps / free.step_seconds))

    count = ANSWERS * len(SCHEMAS)
    yield f"valid answers under {len(SCHEMAS)} schemas", f"{valid} of {count}", "", ""
    bound_rate, free_rate = (steps / seconds for steps, seconds in totals.values())
    ratio = f"{bound_rate / free_rate:.2f}x the rate in all, {median(ratios):.2f}x in the median"
    yield "decoding under a schema", f"{bound_rate:.0f} tokens/s", f"without {free_rate:.0f} tokens/s", ratio


SUITES = {"typed": typed}
