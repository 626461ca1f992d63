"""Plans to JSON and back, driven by the annotations of their dataclasses."""

from collections.abc import Callable
from dataclasses import fields, is_dataclass
from enum import Enum
from functools import cache
from types import UnionType
from typing import Any, get_args, get_origin

import numpy as np

from graphkiln.ir.dims import Dim, Poly
from graphkiln.ir.dtypes import as_dtype
from graphkiln.ir.plan import Plan
from graphkiln.ir.text.syntax import parse_dim


def to_json(value: Any) -> Any:
    if isinstance(value, Poly | np.dtype):
        return str(value)
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, tuple):
        return [to_json(item) for item in value]
    return (
        {field.name: to_json(getattr(value, field.name)) for field in fields(value)} if is_dataclass(value) else value
    )


def plan_from_json(data: Any) -> Plan:
    formula, dtype = cache(parse_dim), cache(as_dtype)  # A plan repeats a few of each many times.

    def reader(annotation: Any) -> Callable[[Any], Any]:
        if annotation == Dim:
            return lambda value: formula(value) if isinstance(value, str) else value
        if isinstance(annotation, UnionType):  # Of dataclasses, which differ in how many fields they have.
            options = {len(fields(option)): reader(option) for option in get_args(annotation)}
            return lambda values: options[len(values)](values)
        if get_origin(annotation) is np.dtype:
            return dtype
        if get_origin(annotation) is tuple:
            item = reader(get_args(annotation)[0])
            return lambda values: tuple(map(item, values))
        if isinstance(annotation, type) and is_dataclass(annotation):
            parts = {field.name: reader(field.type) for field in fields(annotation)}
            return lambda values: annotation(**{name: read(values[name]) for name, read in parts.items()})
        constructor: Callable[[Any], Any] = annotation
        return constructor

    plan: Plan = reader(Plan)(data)
    return plan
