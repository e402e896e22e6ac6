"""Python's end of the bridge: calls the functions that temper asks for, and writes back what they return.

Plain functions run on the main thread, where they may use signals. A coroutine that one returns is awaited on
another thread, beside any others.
"""

from __future__ import annotations

import asyncio
import inspect
import json
import os
import re
import sys
import threading
import traceback
import types
from collections.abc import Awaitable
from typing import Any


def install(name: str, source: str) -> None:
    """Makes a module of a script that temper carries."""
    module = sys.modules[name] = types.ModuleType(name)
    exec(compile(source, "<temper>", "exec"), vars(module))


def describe(error: BaseException) -> str:
    """The traceback from the user's first frame on. temper's own refusals have none."""
    frames = error.__traceback__
    while frames and re.search(r"^<temper>|\bimportlib\b", frames.tb_frame.f_code.co_filename):
        frames = frames.tb_next
    if frames is None and type(error) is ValueError:
        return str(error)
    text = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
    if isinstance(error, ImportError):
        text += f"\nThis is {sys.executable}; install the package there, or name another with --python"
    return text


class Bridge:
    def __init__(self) -> None:
        # The pipes move to descriptors of their own, so that nothing else reads or prints to them.
        self.requests = os.fdopen(os.dup(0), "rb")
        self.replies = os.fdopen(os.dup(1), "wb")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        self.replies.write(b"\n")
        self.lock = threading.Lock()
        self.loop: asyncio.AbstractEventLoop | None = None

    def reply(self, **fields: Any) -> None:
        line = json.dumps(fields, ensure_ascii=False, allow_nan=False) + "\n"
        with self.lock:
            self.replies.write(line.encode(errors="replace"))
            self.replies.flush()

    async def reply_later(self, number: int, result: Awaitable[Any]) -> None:
        try:
            self.reply(id=number, result=await result)
        except BaseException as error:
            self.reply(id=number, error=describe(error))

    def answer(self, number: int, call: str, arguments: dict[str, Any]) -> None:
        module, _, function = call.rpartition(".")
        try:
            result = getattr(sys.modules[module], function)(**arguments)
            if not inspect.isawaitable(result):
                return self.reply(id=number, result=result)
        except BaseException as error:
            return self.reply(id=number, error=describe(error))
        if self.loop is None:
            self.loop = asyncio.new_event_loop()
            threading.Thread(target=self.loop.run_forever, daemon=True).start()
        asyncio.run_coroutine_threadsafe(self.reply_later(number, result), self.loop)

    def serve(self) -> None:
        for line in self.requests:
            request = json.loads(line)
            self.answer(request["id"], request["call"], request["arguments"])


if __name__ == "__main__":
    Bridge().serve()
