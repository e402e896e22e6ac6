"""Running programs for the GPU bundle, and writing what they found without anything private."""

import contextlib
import getpass
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

HERE = Path(__file__).resolve().parent
CORES = len(os.sched_getaffinity(0))
Result = dict[str, Any]
T = TypeVar("T")


class CommandError(Exception):
    """A program failed, or ran out of time."""


def environment() -> dict[str, str]:
    """This one's, without its secrets, so that no message can quote them."""
    secret = re.compile("TOKEN|KEY|SECRET|PASSWORD", re.IGNORECASE)
    variables = {name: value for name, value in os.environ.items() if not secret.search(name)}
    variables.setdefault("TEMPER_KERNEL_CACHE", str(HERE / "cache"))
    # temper looks for NVRTC and cuBLASLt in the environments on the path, and this one has PyTorch's.
    variables["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), variables.get("PATH", "")])
    return variables


def side_by_side(tasks: Iterable[Callable[[], T]]) -> list[T]:
    with ThreadPoolExecutor(max_workers=16) as pool:
        return list(pool.map(lambda task: task(), tasks))


@dataclass
class Output:
    text: str
    # Each line of standard error, after the seconds at which it came.
    messages: list[tuple[float, str]]

    def json(self) -> Any:
        return json.loads(self.text.splitlines()[-1])


@dataclass
class Part:
    """One part's settings, its time limit, and what it has found so far."""

    device: str
    small: bool
    has_peer: bool
    scratch: Path
    deadline: float
    result: Result

    @contextlib.contextmanager
    def start(self, *command: object) -> Iterator[Callable[..., Output]]:
        """Starts a program, and gives a function that sends it its input and waits for its end."""
        words, begun, messages = [str(word) for word in command], time.monotonic(), []
        name = " ".join(Path(word).name for word in words[:2])
        with (
            tempfile.TemporaryFile("w+") as output,
            subprocess.Popen(
                words,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=subprocess.PIPE,
                text=True,
                errors="replace",
                cwd=self.scratch,
                env=environment(),
            ) as process,
        ):

            def listen() -> None:
                for line in process.stderr or ():
                    messages.append((time.monotonic() - begun, line.rstrip()))

            def finish(text: str = "", check: bool = True) -> Output:
                with contextlib.suppress(BrokenPipeError), process.stdin or contextlib.nullcontext() as pipe:
                    if pipe:
                        pipe.write(text)
                listener.join(self.deadline - time.monotonic())
                lines = [line for _, line in messages]
                self.result["warnings"] += [line for line in lines if line.startswith("warning")]
                if listener.is_alive():
                    raise CommandError(f"out of time in `{name}`, after {lines[-1:]}; run this part again")
                status = process.wait()
                output.seek(0)
                done = Output(output.read(), messages)
                if status != 0 and (check or not done.text):
                    raise CommandError(f"`{name}` ended with {status}: " + "\n".join(lines)[-2000:])
                return done

            listener = threading.Thread(target=listen, daemon=True)
            listener.start()
            try:
                yield finish
            finally:
                process.kill()

    def run(self, *command: object, check: bool = True) -> Output:
        with self.start(*command) as finish:
            return finish(check=check)

    def temper(self, command: str, *options: object, check: bool = True) -> Output:
        return self.run(HERE / "temper", command, "--device", self.device, *options, check=check)

    @contextlib.contextmanager
    def peer(self, function: str) -> Iterator[Callable[..., Any]]:
        """A function of `gpu_peer.py`. Its slow imports start now, and it uses no card until it is called."""
        with self.start(sys.executable, HERE / "gpu_peer.py", function) as finish:
            yield lambda **arguments: finish(json.dumps(arguments, default=str)).json()

    def folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))

    def config(self, config: Result) -> Path:
        path = self.folder() / "config.json"
        path.write_text(json.dumps(config))
        return path

    @property
    def torch_device(self) -> str:
        return self.device if self.device.startswith("cuda") else "cpu"

    @property
    def length(self) -> int:
        return 64 if self.small else 2048


def anonymous(value: Any) -> Any:
    """`value`, with each path cut to its last name, and without the user's or the machine's name."""
    if isinstance(value, dict):
        return {key: anonymous(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [anonymous(inner) for inner in value]
    if not isinstance(value, str):
        return value
    # These two may have spaces in them, at which any other path is taken to end.
    for folder in (HERE, Path.home()):
        if folder.name:
            value = value.replace(str(folder), "/folder")
    value = re.sub(r"(?<![\w.])(/[^/\s]+)+(?=/)", "...", value)
    names = [socket.gethostname()]
    with contextlib.suppress(KeyError, OSError):
        names.append(getpass.getuser())
    for name in filter(None, names):
        value = re.sub(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", "NAME", value)
    return value


def write_atomically(path: Path, contents: bytes, mode: int = 0o644) -> None:
    partial_path = path.with_name(f"{path.name}.{os.getpid()}.partial")
    partial_path.write_bytes(contents)
    partial_path.chmod(mode)
    partial_path.replace(path)
