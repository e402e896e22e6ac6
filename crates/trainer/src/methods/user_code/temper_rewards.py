"""Reward functions, called as TRL's `GRPOTrainer` calls them."""

from __future__ import annotations

import inspect
import json
import math
import types
from collections.abc import Awaitable
from typing import Any

import temper_sources
import temper_tools

functions: list[Any] = []


def takes_anything(function: Any) -> bool:
    return any(one.kind is one.VAR_KEYWORD for one in inspect.signature(function).parameters.values())


def keywords(function: Any) -> list[inspect.Parameter]:
    parameters = inspect.signature(function).parameters.values()
    return [one for one in parameters if one.kind in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY)]


def of_file(module: types.ModuleType, source: str) -> Any:
    if isinstance(listed := getattr(module, "reward_funcs", None), (list, tuple)):
        return listed
    found = list(filter(temper_sources.takes_completions, temper_sources.public_functions(module)))
    if not found:
        raise ValueError(f"no function in {source} takes `completions`; name one, as {source}:NAME")
    # TRL can call only those with **kwargs, so any others beside them are their helpers.
    return list(filter(takes_anything, found)) or found


def add(function: Any, name: str) -> dict[str, Any]:
    functions.append(function)
    needs = [one.name for one in keywords(function) if one.default is one.empty]
    return {"index": len(functions) - 1, "name": name, "needs": needs}


def load(sources: list[str]) -> list[dict[str, Any]]:
    """Returns each function's name, and the arguments that it cannot do without."""
    loaded = []
    for source in sources:
        found = temper_sources.find(source, "trl.rewards")
        if isinstance(found, types.ModuleType):
            found = of_file(found, source)
        elif inspect.isfunction(found) and found.__name__.startswith("get_") and not takes_anything(found):
            found = found if temper_sources.takes_completions(found) else found()
        for function in temper_sources.as_list(found, source):
            named = getattr(function, "func", function)
            loaded.append(add(function, getattr(named, "__name__", type(named).__name__)))
    return loaded


def load_environment() -> list[dict[str, Any]]:
    """The environment's own reward, if it has one."""

    def at_once(environments: list[Any]) -> list[Any]:
        return [one.get_reward() for one in environments]

    async def awaited(environments: list[Any]) -> list[Any]:
        return [await one.get_reward() for one in environments]

    first = temper_tools.environments[0]
    if not hasattr(first, "get_reward"):
        return []
    return [add(awaited if inspect.iscoroutinefunction(first.get_reward) else at_once, type(first).__name__)]


def number(score: Any) -> float | None:
    try:
        value = math.nan if score is None else float(score)
    except (TypeError, ValueError):
        value = math.inf
    if math.isinf(value) or isinstance(score, str):
        raise ValueError(f"it gave {score!r}; a score must be a finite number or None")
    return None if math.isnan(value) else value


def verdict(scores: Any, metrics: list[Any], extras: dict[str, list[Any]]) -> dict[str, Any]:
    if not hasattr(scores, "__iter__"):
        raise ValueError(f"it returned {scores!r}; it must return a list, with a score for each completion")
    return {
        "scores": [number(score) for score in scores],
        "metrics": [(name, value) for name, value in metrics if math.isfinite(value)],
        "extras": json.loads(json.dumps(extras, default=str), parse_constant=lambda _: None),
    }


async def verdict_later(scores: Awaitable[Any], *logged: Any) -> dict[str, Any]:
    return verdict(await scores, *logged)


def score(index: int, arguments: dict[str, Any], state: dict[str, Any], episodes: list[int]) -> Any:
    function = functions[index]
    metrics: list[tuple[str, float]] = []
    extras: dict[str, list[Any]] = {}
    arguments["trainer_state"] = types.SimpleNamespace(**state)
    arguments["log_metric"] = lambda name, value: metrics.append((str(name), float(value)))
    arguments["log_extra"] = lambda column, values: extras.setdefault(str(column), []).extend(values)
    if temper_tools.environments:
        arguments["environments"] = [temper_tools.environments[episode] for episode in episodes]
    if not takes_anything(function):
        arguments = {one.name: arguments[one.name] for one in keywords(function) if one.name in arguments}
    scores = function(**arguments)
    return (verdict_later if inspect.isawaitable(scores) else verdict)(scores, metrics, extras)
