"""Checks and measures temper on this machine's GPU, beside PyTorch and PEFT.

    python3 run.py                      # every part
    python3 run.py matmul bench-1.7b    # some of them
    python3 run.py --device cpu --small # a trial of this script

Each part writes `results/PART.json`, and is stopped before ten minutes are up. Compiled kernels are
kept, so a part that was stopped gets further when it is run again.
"""

import argparse
import gzip
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
PART_SECONDS = 570
Result = dict[str, Any]


def shape(kind: str, layers: int, hidden: int, width: int, heads: tuple[int, int], vocabulary: int) -> Result:
    return {
        "model_type": kind,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": width,
        "num_attention_heads": heads[0],
        "num_key_value_heads": heads[1],
        "head_dim": hidden // heads[0],
        "vocab_size": vocabulary,
        "tie_word_embeddings": kind == "qwen3",
    }


QWEN3_1_7B = shape("qwen3", 28, 2048, 6144, (16, 8), 151_936)
QWEN2_5_7B = shape("qwen2", 28, 3584, 18_944, (28, 4), 152_064)
PARITY = shape("qwen3", 2, 512, 1024, (4, 2), 512)
SMALL = shape("qwen3", 2, 128, 256, (2, 1), 512)


class CommandError(Exception):
    """A program failed, or ran out of time."""


@dataclass
class Part:
    """One part's settings, its time limit, and what it has found so far."""

    device: str
    small: bool
    scratch: Path
    deadline: float
    result: Result

    def run(self, *command: object, check: bool = True) -> str:
        words = [str(word) for word in command]
        try:
            done = subprocess.run(
                words, capture_output=True, text=True, timeout=self.deadline - time.monotonic()
            )
        except subprocess.TimeoutExpired:
            raise CommandError(f"out of time in `{' '.join(words[:3])}`; run this part again") from None
        self.result.setdefault("warnings", []).extend(
            w for w in done.stderr.splitlines() if w.startswith("warning")
        )
        if done.returncode != 0 and (check or not done.stdout):
            raise CommandError(f"`{' '.join(words[:3])}` failed: {done.stderr[-2000:]}")
        return done.stdout

    def temper(self, command: str, *options: object, check: bool = True) -> str:
        return self.run(HERE / "temper", command, "--device", self.device, *options, check=check)

    def peer(self, function: str, **arguments: object) -> Any:
        output = self.run(sys.executable, HERE / "gpu_peer.py", function, json.dumps(arguments, default=str))
        return json.loads(output.splitlines()[-1])

    @property
    def torch_device(self) -> str:
        return self.device if self.device.startswith("cuda") else "cpu"

    @property
    def length(self) -> int:
        return 64 if self.small else 2048

    def temper_bench(self, config: Result, batch: int, *options: object) -> Any:
        path = self.scratch / "config.json"
        path.write_text(json.dumps(config))
        sizes = ("--max-length", self.length, "--per-device-train-batch-size", batch)
        return json.loads(
            self.temper(
                "bench", "--model", path, *sizes, "--gradient-checkpointing", "false", "--json", *options
            )
        )


def check(part: Part) -> bool:
    """Every kernel against its reference, in the device's best type."""
    part.result["versions"] = part.peer("versions")
    found = part.result["doctor"] = json.loads(
        part.temper("doctor", "--json", "--quick", part.small, check=False)
    )
    return found["fault"] is None and not any(kernel["failures"] for kernel in found["kernels"])


def matmul(part: Part) -> bool:
    """burn's products beside PyTorch's, at a layer's shapes."""
    ours = part.temper_bench(
        {**(SMALL if part.small else QWEN3_1_7B), "num_hidden_layers": 1}, 4, "--max-steps", 1
    )
    rates = part.result["matmuls"] = ours["matmuls"]
    shapes = [[rate["rows"], rate["inputs"], rate["outputs"]] for rate in rates]
    theirs = part.peer("matmuls", shapes=shapes, device=part.torch_device, dtype=ours["dtype"])
    for rate, their in zip(rates, theirs, strict=True):
        rate.update(torch_tflops=their, ratio=rate["tflops"] / their)
    return True


def parity(part: Part) -> bool:
    """Ten steps beside PEFT's in f32. NF4, which needs bitsandbytes there, is held to temper on the CPU."""
    model, data, steps, batch, rate = part.scratch / "model", HERE / "chats.jsonl", 10, 2, 2e-4
    part.peer(
        "make_model", config=SMALL if part.small else PARITY, tokenizer=HERE / "tokenizer", folder=model
    )

    def train(options: str) -> list[Result]:
        out = Path(tempfile.mkdtemp(dir=part.scratch)) / "run"
        paths = ("--model", model, "--adapter", model / "adapter", "--dataset", data, "--output-dir", out)
        options += f" --max-steps {steps} --per-device-train-batch-size {batch} --learning-rate {rate}"
        options += " --lr-scheduler-type constant --shuffle false --loss-on last-assistant"
        part.temper("train", *paths, *options.split())
        return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]

    def compare(name: str, found: list[Result], expected: list[Result], limit: float) -> bool:
        pairs = [
            (a[key], b[key]) for a, b in zip(found, expected, strict=False) for key in ("loss", "grad_norm")
        ]
        worst = max(abs(a - b) / abs(b) for a, b in pairs)
        losses = {"losses": [step["loss"] for step in found], "expected": [step["loss"] for step in expected]}
        part.result[name] = {"worst_relative_difference": worst, "limit": limit, **losses}
        return len(found) == steps and bool(worst <= limit)

    peft = part.peer(
        "train", folder=model, dataset=data, steps=steps, batch=batch, rate=rate, device=part.torch_device
    )
    verdicts = [
        compare("f32_against_peft", train("--quantization none --dtype f32"), peft, 1e-4),
        compare("half_against_peft", train("--quantization none"), peft, 2e-2),
        compare(
            "nf4_against_cpu",
            train("--quantization nf4"),
            train("--quantization nf4 --dtype f32 --device cpu"),
            2e-2,
        ),
    ]
    return all(verdicts)


def bench(config: Result, part: Part) -> bool:
    """temper in NF4 beside PEFT unquantised, each with the largest batch that fits."""
    config, steps = SMALL if part.small else config, 8

    def largest(measure: Callable[[int], Any]) -> Any:
        for batch in (4, 2):
            try:
                return {"batch": batch, **measure(batch)}
            except CommandError as error:
                if "out of memory" not in str(error):
                    raise
        return {"batch": 1, **measure(1)}

    ours = part.result["temper"] = largest(
        lambda batch: part.temper_bench(config, batch, "--max-steps", steps)
    )
    settings = {
        "config": config,
        "length": part.length,
        "steps": steps,
        "device": part.torch_device,
        "dtype": ours["dtype"],
    }
    theirs = part.result["peft"] = largest(lambda batch: part.peer("bench", batch=batch, **settings))
    part.result["ratio"] = ours["tokens_per_s"] / theirs["tokens_per_s"]
    return True


def methods(part: Part) -> bool:
    """A DPO step, and a GRPO step with its generation, at the smaller model's shape."""
    config, completion = SMALL if part.small else QWEN3_1_7B, part.length // 8
    part.result["dpo"] = part.temper_bench(config, 2, "--method", "dpo", "--max-steps", 4)
    grpo = ("--method", "grpo", "--max-completion-length", completion, "--max-steps", 2)
    part.result["grpo"] = part.temper_bench(config, 16, *grpo)
    return True


PARTS: dict[str, Callable[[Part], bool]] = {
    "check": check,
    "matmul": matmul,
    "parity": parity,
    "bench-1.7b": partial(bench, QWEN3_1_7B),
    "bench-7b": partial(bench, QWEN2_5_7B),
    "methods": methods,
}


def write_atomically(path: Path, contents: bytes, mode: int = 0o644) -> None:
    partial_path = path.with_name(path.name + ".partial")
    partial_path.write_bytes(contents)
    partial_path.chmod(mode)
    partial_path.replace(path)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--device", default="cuda", help="cuda, cuda:N, wgpu or cpu")
    parser.add_argument("--small", action="store_true", help="tiny shapes and the short check")
    parser.add_argument("--output-dir", type=Path, default=HERE / "results")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"no part is named {', '.join(unknown)}; the parts are {', '.join(PARTS)}")

    write_atomically(HERE / "temper", gzip.decompress((HERE / "temper.gz").read_bytes()), 0o755)
    args.output_dir.mkdir(parents=True, exist_ok=True)
    os.environ.setdefault("TEMPER_KERNEL_CACHE", str(HERE / "cache"))
    # temper looks for NVRTC in the environments on the path, and this one has PyTorch's.
    os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])

    failures = 0
    for name in args.parts or PARTS:
        start = time.monotonic()
        result: Result = {"format_version": 1, "part": name, "device": args.device, "small": args.small}
        with tempfile.TemporaryDirectory() as scratch:
            try:
                result["passed"] = PARTS[name](
                    Part(args.device, args.small, Path(scratch), start + PART_SECONDS, result)
                )
            except CommandError as error:
                result.update(passed=False, error=str(error))
        result["seconds"] = time.monotonic() - start
        path = args.output_dir / f"{name}.json"
        write_atomically(path, json.dumps(result, indent=2).encode() + b"\n")
        print(
            f"{'ok  ' if result['passed'] else 'FAIL'}  {name}, {result['seconds']:.0f} s: {path}", flush=True
        )
        failures += not result["passed"]
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
