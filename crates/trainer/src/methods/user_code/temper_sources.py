"""Finds what an option names: `FILE.py`, `FILE.py:NAME` or `module.NAME`, perhaps with `(arguments)`."""

from __future__ import annotations

import ast
import difflib
import functools
import importlib
import inspect
import re
import sys
import types
from pathlib import Path
from typing import Any

FILE = re.compile(r"(?P<path>.+?\.py)(?::(?P<name>.+))?", re.DOTALL)


def importable_from(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))


@functools.cache
def load_file(path: Path) -> types.ModuleType:
    """Runs a file once, however many options name it, so that its rewards and tools share its state."""
    if not path.is_file():
        raise ValueError(f"there is no file {path}")
    importable_from(Path.cwd())
    importable_from(path.parent)
    name = path.stem
    if name in sys.modules:
        if getattr(sys.modules[name], "__file__", None) == str(path):
            return sys.modules[name]
        name += f"_{len(sys.modules)}"
    module = sys.modules[name] = types.ModuleType(name)
    module.__file__ = str(path)
    exec(compile(path.read_bytes(), str(path), "exec", dont_inherit=True), vars(module))
    return module


def member(module: types.ModuleType, expression: str) -> Any:
    """The module's member of that name, or what it returns for the literal arguments that follow the name."""
    name, bracket, _ = expression.partition("(")
    if not hasattr(module, name):
        near = "".join(f"; did you mean `{it}`?" for it in difflib.get_close_matches(name, dir(module), 1))
        raise ValueError(f"{getattr(module, '__file__', module.__name__)} has no `{name}`{near}")
    if not bracket:
        return getattr(module, name)
    try:
        call: Any = ast.parse(expression, mode="eval").body
        values = [ast.literal_eval(value) for value in call.args]
        named = {word.arg: ast.literal_eval(word.value) for word in call.keywords}
    except (AttributeError, SyntaxError, ValueError):
        raise ValueError(f"the arguments in `{expression}` must be Python literals") from None
    return getattr(module, name)(*values, **named)


def find(source: str, usual_module: str | None = None) -> Any:
    """What `source` names: for a bare file, its module. A bare name is looked for in `usual_module`."""
    if file := FILE.fullmatch(source):
        module = load_file(Path(file["path"]).resolve())
        return member(module, file["name"]) if file["name"] else module
    package = source.partition("(")[0].rpartition(".")[0]
    module_name = package or usual_module
    if not module_name:
        raise ValueError(f"write `{source}` as FILE.py:NAME, or as module.NAME")
    importable_from(Path.cwd())
    return member(importlib.import_module(module_name), source[len(package) :].lstrip("."))


def public_functions(module: types.ModuleType) -> list[Any]:
    """Those that the module itself defines, in its order."""
    members = [value for name, value in vars(module).items() if not name.startswith("_")]
    functions = [value for value in members if callable(value) and inspect.isfunction(inspect.unwrap(value))]
    return [function for function in dict.fromkeys(functions) if function.__module__ == module.__name__]


def as_list(found: Any, source: str) -> list[Any]:
    functions = list(found) if isinstance(found, (list, tuple)) else [found]
    if not functions or not all(map(callable, functions)):
        raise ValueError(f"`{source}` is neither a function nor a list of functions")
    return functions


def takes_completions(function: Any) -> bool:
    names = {"completions", "completion_ids", "environments"}
    return not names.isdisjoint(inspect.signature(function).parameters)
