"""What the checks of exports share: temper, llama.cpp's programs, and a reader of GGUF's tensors."""

import json
import math
import re
import struct
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

Claims = Iterator[tuple[bool, str]]

FIXTURES = Path(__file__).resolve().parents[2] / "crates/test-support/fixtures"
MIXED_TEXT = (
    "Hello, world! It's 12345.678 o'clock; we'VE paid  42 € for   3 cafés.\n\n7 naïve Straßen\r\n"
    "Привет, мир! Γειά σου κόσμε. 你好，世界！こんにちは、カタカナ。안녕하세요\n"  # noqa: RUF001
    "مرحبا بالعالم שלום עולם नमस्ते दुनिया สวัสดีชาวโลก ١٢٣ 🙂👩‍🚀🇫🇷\n"
    "\tfn main() {\n        let camelCase = a/b + x[0];  // done\n}\n <|im_start|>user\n ok<|im_end|> end"
)


def run(*words: object) -> "subprocess.CompletedProcess[str]":
    command = [str(word) for word in words]
    done = subprocess.run(
        command, capture_output=True, stdin=subprocess.DEVNULL, errors="replace", check=False
    )
    if done.returncode:
        raise SystemExit(f"error: {' '.join(command)}:\n{done.stderr[-3000:]}")
    return done


@dataclass
class Tools:
    temper: Path
    llama_cpp: Path | None
    scratch: Path
    ollama: Path | None = None

    def folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))

    def text_file(self, text: str) -> Path:
        path = self.folder() / "text"
        path.write_bytes(text.encode())
        return path

    def export(self, *options: object) -> Any:
        words = [self.temper, "export", "--json", "--device", "cpu", "--output-dir", self.folder()]
        return json.loads(run(*words, *options).stdout)

    def gguf(self, *options: object) -> Path:
        """In F16 whatever the family, unless `options` name another type."""
        return Path(self.export("--format", "gguf", "--gguf-type", "f16", *options)["files"][0])

    def loss(self, *options: object) -> float:
        words = [self.temper, "eval", "--json", "--device", "cpu", "--dtype", "f32"]
        return float(json.loads(run(*words, *options).stdout)["loss"])

    def llama(self, program: str, *options: object) -> "subprocess.CompletedProcess[str]":
        return run((self.llama_cpp or Path()) / f"llama-{program}", *options)

    def tokens(self, model: Path, text: str) -> list[int]:
        listed = self.llama(
            "tokenize", "-m", model, "--ids", "--no-escape", "-f", self.text_file(text)
        ).stdout
        return list(json.loads(listed))

    def last_logits(self, model: Path, text: str, *options: object) -> torch.Tensor:
        out = self.folder()
        self.llama("debug", "-m", model, "-p", text, "--save-logits", "--logits-output-dir", out, *options)
        return torch.from_numpy(np.fromfile(out / f"llamacpp-{model.stem}.bin", np.float32))

    def quantize(self, model: Path, kind: str) -> Path:
        out = self.folder() / f"{kind}.gguf"
        self.llama("quantize", "--allow-requantize", model, out, kind)
        return out

    def perplexity(self, model: Path, text: Path, chunks: int) -> float:
        done = self.llama("perplexity", "-m", model, "-f", text, "-c", 512, "-b", 512, "--chunks", chunks)
        return float(re.findall(r"Final estimate: PPL = ([\d.]+)", done.stdout + done.stderr)[0])


class Gguf:
    """Each tensor's ggml type, and its values if they are f32."""

    def __init__(self, path: Path) -> None:
        self.data, self.at = path.read_bytes(), 8
        tensors, settings = self.number("Q"), self.number("Q")
        for _ in range(settings):
            self.text()
            self.skip(self.number("I"))
        self.types: dict[str, int] = {}
        self.places: dict[str, tuple[int, int]] = {}
        for _ in range(tensors):
            name, count = self.text(), math.prod([self.number("Q") for _ in range(self.number("I"))])
            self.types[name], self.places[name] = self.number("I"), (count, self.number("Q"))
        self.at += -self.at % 32

    def number(self, code: str) -> int:
        self.at += struct.calcsize(code)
        return int(struct.unpack_from(f"<{code}", self.data, self.at - struct.calcsize(code))[0])

    def text(self) -> str:
        length = self.number("Q")
        self.at += length
        return self.data[self.at - length : self.at].decode()

    def skip(self, kind: int) -> None:
        if kind == 8:
            self.text()
        elif kind == 9:
            item = self.number("I")
            for _ in range(self.number("Q")):
                self.skip(item)
        else:
            self.number("BbHhIiIB..QqQ"[kind])

    def tensor(self, name: str) -> torch.Tensor:
        count, start = self.places[name]
        return torch.tensor(np.frombuffer(self.data, np.float32, count, self.at + start))

    def values(self) -> torch.Tensor:
        """Those of its weights. A rotary factor may be all but infinite."""
        return torch.cat([self.tensor(name) for name in sorted(self.places) if not name.startswith("rope_")])


def distance(found: torch.Tensor, expected: torch.Tensor) -> float:
    return float((found - expected).norm() / expected.norm())
