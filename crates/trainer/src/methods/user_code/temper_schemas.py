"""A tool's JSON schema, from its type hints and its Google-style docstring, as chat templates expect it."""

from __future__ import annotations

import inspect
import json
import re
import types
import typing
from typing import Any

SIMPLE = {int: "integer", float: "number", str: "string", bool: "boolean", type(None): "null"}
UNIONS = (typing.Union, getattr(types, "UnionType", typing.Union))


def of_union(choices: tuple[Any, ...]) -> dict[str, Any]:
    schemas = [of_type(choice) for choice in choices if choice is not type(None)]
    if len(schemas) == 1:
        schema = schemas[0]
    elif all(list(one) == ["type"] for one in schemas):
        schema = {"type": sorted(one["type"] for one in schemas)}
    else:
        schema = {"anyOf": schemas}
    return schema | {"nullable": True} if type(None) in choices else schema


def of_type(hint: Any) -> dict[str, Any]:
    origin, inner = typing.get_origin(hint), typing.get_args(hint)
    if origin in UNIONS:
        return of_union(inner)
    if origin is typing.Literal:
        kinds = list(dict.fromkeys(SIMPLE.get(type(value), "object") for value in inner))
        return {"type": kinds[0] if len(kinds) == 1 else kinds, "enum": list(inner)}
    if origin is tuple and inner and ... not in inner:
        return {"type": "array", "prefixItems": [of_type(item) for item in inner]}
    if (origin or hint) in (list, tuple):
        return {"type": "array"} | ({"items": of_type(inner[0])} if inner else {})
    if origin is dict and inner:
        return {"type": "object", "additionalProperties": of_type(inner[1])}
    return {} if hint is Any else {"type": SIMPLE.get(hint, "object")}


def sections(docstring: str) -> dict[str, str]:
    """The text under each heading. What comes before the first is under the empty name."""
    parts = re.split(r"^\s*(Args|Returns|Raises):", docstring, flags=re.MULTILINE)
    return dict(zip(["", *parts[1::2]], parts[::2]))  # noqa: B905 (Python 3.9 has no `strict`)


def described(arguments: str) -> dict[str, str]:
    """Each argument's description, on one line."""
    found: dict[str, list[str]] = {}
    lines: list[str] = []
    for line in arguments.splitlines():
        if start := re.match(r"\s*(\w+)(?:\s*\([^)]*\))?:(.*)", line):
            lines = found[start[1]] = []
        lines.append((start[2] if start else line).strip())
    return {name: " ".join(filter(None, lines)) for name, lines in found.items()}


def of_function(function: Any) -> dict[str, Any]:
    name, docstring = function.__name__, inspect.getdoc(function)
    if not docstring:
        raise ValueError(
            f"the tool `{name}` has no docstring; write one, or start its name with an underscore"
        )
    text, hints = sections(docstring), typing.get_type_hints(function)
    descriptions, properties, required = described(text.get("Args", "")), {}, []
    for argument, parameter in inspect.signature(function).parameters.items():
        if argument not in hints or argument not in descriptions:
            raise ValueError(f"`{argument}` of the tool `{name}` needs a type hint, and a line under `Args:`")
        schema, description = of_type(hints[argument]), descriptions[argument]
        if choices := re.search(r"\(choices:\s*(\[.*\])\)$", description, re.IGNORECASE):
            schema["enum"], description = json.loads(choices[1]), description[: choices.start()].strip()
        properties[argument] = schema | {"description": description}
        if parameter.default is parameter.empty:
            required.append(argument)
    parameters = {"type": "object", "properties": properties} | ({"required": required} if required else {})
    schema = {"name": name, "description": text[""].strip(), "parameters": parameters}
    if "return" in hints:
        returns = {"description": text["Returns"].strip()} if "Returns" in text else {}
        schema["return"] = of_type(hints["return"]) | returns
    return {"type": "function", "function": schema}
