"""Tools and environments, as TRL's `tools` and `environment_factory` have them."""

from __future__ import annotations

import asyncio
import contextlib
import inspect
import random
import signal
import types
from collections.abc import Awaitable, Iterator
from typing import Any

import temper_schemas
import temper_sources

tools: dict[str, Any] = {}
factory: Any = None
methods: list[str] = []
# Made once and reset often. A completion has the one at its own place in the rollout.
environments: list[Any] = []


class OutOfTime(BaseException):
    """Not an `Exception`, which a tool may catch."""


def add(function: Any, name: str) -> dict[str, Any]:
    if name in tools or name in methods:
        raise ValueError(f"two tools are called `{name}`; rename one")
    return temper_schemas.of_function(function)


def load(sources: list[str]) -> list[dict[str, Any]]:
    """Returns their schemas."""
    schemas = []
    for source in sources:
        found = temper_sources.find(source)
        if isinstance(found, types.ModuleType):
            functions, listed = temper_sources.public_functions(found), getattr(found, "tools", None)
            own = [function for function in functions if not temper_sources.takes_completions(function)]
            found = listed if isinstance(listed, (list, tuple)) else own
        for function in temper_sources.as_list(found, source):
            schemas.append(add(function, function.__name__))
            tools[function.__name__] = function
    return schemas


def load_environment(source: str) -> list[dict[str, Any]]:
    """Returns the schemas of its public methods."""
    global factory
    factory = temper_sources.find(source)
    if not callable(factory):
        raise ValueError("name one class, or a function that makes an environment, as FILE.py:NAME")
    environments.append(first := factory())
    if not callable(getattr(first, "reset", None)):
        raise ValueError(f"`{type(first).__name__}` has no `reset` method; add one that takes **kwargs")
    schemas = []
    for name, _ in inspect.getmembers(type(first), inspect.isfunction):
        if name not in ("reset", "get_reward") and not name.startswith("_"):
            schemas.append(add(getattr(first, name), name))
            methods.append(name)
    return schemas


def observed(observation: Any) -> str | None:
    if observation is None or isinstance(observation, str):
        return observation
    raise ValueError(f"`reset` returned a {type(observation).__name__}; it must return text or None")


async def observed_later(observation: Awaitable[Any]) -> str | None:
    return observed(await observation)


def reset(episode: int, row: dict[str, Any], seed: int) -> Any:
    while len(environments) <= episode:
        environments.append(factory())
    # So that a resumed run meets the same tasks.
    random.seed(seed)
    observation = environments[episode].reset(**row)
    return observed_later(observation) if inspect.isawaitable(observation) else observed(observation)


@contextlib.contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    def interrupt(*_: Any) -> None:
        raise OutOfTime

    if not hasattr(signal, "setitimer"):
        yield
        return
    before = signal.signal(signal.SIGALRM, interrupt)
    # It goes on ringing, for a tool that catches everything.
    signal.setitimer(signal.ITIMER_REAL, seconds, 1.0)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


def output(result: Any, characters: int, failed: bool = False) -> dict[str, Any]:
    blocks = result if isinstance(result, list) else []
    if blocks and all(isinstance(block, dict) and block.get("type") == "text" for block in blocks):
        result = "".join(block["text"] for block in blocks)
    return {"text": str(result)[:characters], "failed": failed}


def failure(error: BaseException, seconds: float, characters: int) -> dict[str, Any]:
    cause = f"The tool took more than {seconds:g} seconds." if isinstance(error, OutOfTime) else str(error)
    return output({"error": cause}, characters, failed=True)


async def output_later(result: Awaitable[Any], seconds: float, characters: int) -> dict[str, Any]:
    task = asyncio.ensure_future(result)
    await asyncio.wait([task], timeout=seconds)
    if task.cancel():
        return failure(OutOfTime(), seconds, characters)
    try:
        return output(task.result(), characters)
    except Exception as error:
        return failure(error, seconds, characters)


def call(episode: int, name: str, arguments: dict[str, Any], seconds: float, characters: int) -> Any:
    """`name` is one of the tools. The model's arguments reach it as data, and nothing here evaluates them."""
    tool = getattr(environments[episode], name) if name in methods else tools[name]
    try:
        with time_limit(seconds):
            result = tool(**arguments)
            if not inspect.isawaitable(result):
                return output(result, characters)
    except (Exception, OutOfTime, SystemExit) as error:
        return failure(error, seconds, characters)
    return output_later(result, seconds, characters)
