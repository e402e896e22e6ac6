"""Checks and measures temper on this machine's GPU.

    python3 run.py report               # is it right, and how fast? Under three minutes
    python3 run.py                      # every part, some beside PyTorch and PEFT
    python3 run.py matmul bench-1.7b    # some of them
    python3 run.py --device cpu --small # a trial of this script

Each part writes `results/PART.json`, which holds no path, token or user's name. `results/report.json`
is the one to attach to a report. A part is stopped before ten minutes are up. Compiled kernels are
kept, so a part that was stopped gets further when it is run again.
"""

import argparse
import contextlib
import dataclasses
import gzip
import importlib.metadata
import importlib.util
import json
import math
import platform
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from gpu_host import CORES, HERE, CommandError, Part, Result, anonymous, side_by_side, write_atomically
from gpu_shapes import QWEN2_5_7B, QWEN3_1_7B, QWEN3_5_2B, QWEN3_30B_A3B, TRIALS, Config, shrunk

PART_SECONDS = 570
REPORT_SECONDS = 170
# The report's benchmark must leave this much of that for its checks.
CHECK_SECONDS = 50
# With fewer, compiling more than a dense model's kernels would not fit in the report's time.
MANY_CORES = 8


def temper_bench(part: Part, config: Config, batch: int, *options: object) -> Any:
    model = part.config(shrunk(config) if part.small else config)
    length = () if "--max-completion-length" in options else ("--max-length", part.length)
    sizes = (*length, "--per-device-train-batch-size", batch)
    done = part.temper(
        "bench", "--model", model, *sizes, "--gradient-checkpointing", "false", "--json", *options
    )
    first_step_ended = next((at for at, line in done.messages if line.startswith("timing")), None)
    return {"layers": config["num_hidden_layers"], "first_step_ended_s": first_step_ended, **done.json()}


def first_that_fits(*attempts: Callable[[], Any]) -> Any:
    for attempt in attempts[:-1]:
        try:
            return attempt()
        except CommandError as error:
            if "out of memory" not in str(error) and "out of GPU memory" not in str(error):
                raise
    return attempts[-1]()


def fastest_bench(part: Part, config: Config, steps: int) -> Any:
    """NF4 with up to four sequences a step, recomputed only if not even one fits otherwise."""
    model = part.config(shrunk(config) if part.small else config)
    options = ("--max-length", part.length, "--gradient-checkpointing", "false", "--json")
    plan = part.temper("plan", "--model", model, *options, check=False).json()
    most = 0 if plan["refusal"] else plan["micro_batch_tokens"] // part.length
    bench = partial(temper_bench, part, config)
    plain = [partial(bench, batch, "--max-steps", steps) for batch in (4, 2, 1) if batch <= most]
    return first_that_fits(
        *plain, partial(bench, 1, "--max-steps", steps, "--gradient-checkpointing", "true")
    )


def speed(found: Result) -> str:
    return (
        f"{found['tokens_per_s']:,.0f} tokens/s in {found['dtype']},"
        f" {found['tokens_per_step']:,} tokens a step, {found['peak_memory_bytes'] / 2**30:.1f} GiB;"
        f" the first step ended after {found['first_step_ended_s']:.0f} s"
    )


def compare(part: Part, name: str, found: list[Result], expected: list[Result], limit: float) -> bool:
    """Holds each step's loss and gradient norm to another run's. One that is not finite is null."""
    differences = [
        math.inf if own[key] is None else abs(own[key] - other[key]) / abs(other[key])
        for own, other in zip(found, expected, strict=False)
        for key in ("loss", "grad_norm")
    ]
    worst = max(differences) if len(found) == len(expected) else math.inf
    steps = [[[step["loss"], step["grad_norm"]] for step in run] for run in (found, expected)]
    part.result[name] = {"limit": limit, "losses_and_norms": steps[0], "expected": steps[1]}
    part.result["summary"].append(f"{name}: steps differ by {worst:.1e}, and {limit:.0e} is allowed")
    return worst <= limit


def check(part: Part, is_quick: bool = False) -> bool:
    """Every kernel against its reference, in the device's best type."""
    done = part.temper("doctor", "--json", "--quick", is_quick or part.small, check=False)
    found = part.result["doctor"] = done.json()
    wrong = [kernel["name"] for kernel in found["kernels"] if kernel["failures"]]
    faults = [f"{', '.join(wrong)} FAILED"] * bool(wrong) + [found["fault"]] * bool(found["fault"])
    verdict = "; ".join(faults) or f"all {len(found['kernels'])} match their references"
    part.result["summary"].append(f"kernels on {found['device']}: {verdict}")
    return not faults


def trial(part: Part, family: str) -> bool:
    """Four steps of a small model in NF4, beside the same steps on the CPU in f32."""
    options = ("--max-length", 24 if part.small else 300, "--max-steps", 3, "--learning-rate", 1e-3)
    steps = partial(temper_bench, part, TRIALS[family], 2, *options)
    found, expected = side_by_side([steps, partial(steps, "--device", "cpu", "--dtype", "f32")])
    return compare(part, f"{family}_against_cpu", found["steps"], expected["steps"], 2e-2)


def system(part: Part) -> Result:
    found: Result = {"cores": CORES, "libc": platform.libc_ver()[1], "python": platform.python_version()}
    found["temper"] = part.run(HERE / "temper", "--version").text.strip()
    for package in ("torch", "transformers", "peft"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    with contextlib.suppress(OSError, CommandError):
        query = "--query-gpu=name,driver_version,memory.total,memory.used,power.limit"
        found["cards"] = part.run("nvidia-smi", query, "--format=csv").text.splitlines()
    return found


def passes(part: Part, task: Callable[[Part], bool]) -> bool:
    """Does `task`, and keeps its error, so that one failure does not hide what else is known."""
    try:
        return task(part)
    except CommandError as error:
        part.result["errors"].append(str(error))
        return False


def report(part: Part) -> bool:
    """Qwen3-1.7B's speed, and then the kernels and whole steps. It needs nothing but Python."""

    def measure(part: Part) -> bool:
        found = part.result["bench"] = fastest_bench(part, QWEN3_1_7B, 4)
        part.result["summary"].append(f"Qwen3-1.7B's shape in NF4: {speed(found)}")
        return True

    part.result["system"] = system(part)
    # First and alone, so that it shows how long a first run waits.
    is_measured = passes(dataclasses.replace(part, deadline=part.deadline - CHECK_SECONDS), measure)
    has_time = CORES >= MANY_CORES
    families = TRIALS if has_time or part.small else ["dense"]
    tasks = [partial(check, is_quick=not has_time), *(partial(trial, family=name) for name in families)]
    verdicts = side_by_side(partial(passes, part, task) for task in tasks)
    has_retreated = any("gives way" in warning for warning in part.result["warnings"])
    return is_measured and all(verdicts) and not has_retreated


def matmul(part: Part) -> bool:
    """temper's large products, which are cuBLASLt's on CUDA, beside PyTorch's, at a layer's shapes."""
    with part.peer("matmuls") as matmuls:
        ours = temper_bench(part, {**QWEN3_1_7B, "num_hidden_layers": 1}, 4, "--max-steps", 1)
        rates = part.result["matmuls"] = ours["matmuls"]
        shapes = [[rate["rows"], rate["inputs"], rate["outputs"]] for rate in rates]
        theirs = matmuls(shapes=shapes, device=part.torch_device, dtype=ours["dtype"])
    for rate, shape, their in zip(rates, shapes, theirs, strict=True):
        rate.update(torch_tflops=their, ratio=rate["tflops"] / their)
        part.result["summary"].append(f"{shape}: {rate['tflops']:.4g} TFLOP/s, and PyTorch {their:.4g}")
    return True


def parity(part: Part) -> bool:
    """Ten steps beside PEFT's in f32. NF4, which needs bitsandbytes there, is held to temper on the CPU."""
    model, data, steps, batch, rate = part.folder(), HERE / "chats.jsonl", 10, 2, 2e-4

    def train(options: str) -> list[Result]:
        out = part.folder() / "run"
        paths = ("--model", model, "--adapter", model / "adapter", "--dataset", data, "--output-dir", out)
        options += f" --max-steps {steps} --per-device-train-batch-size {batch} --learning-rate {rate}"
        options += " --lr-scheduler-type constant --shuffle false --loss-on last-assistant"
        part.temper("train", *paths, *options.split())
        return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]

    config = shrunk(TRIALS["dense"]) if part.small else TRIALS["dense"]
    with part.peer("make_model") as make_model, part.peer("train") as peft_train:
        make_model(config=config, tokenizer=HERE / "tokenizer", folder=model)
        settings = {"steps": steps, "batch": batch, "rate": rate, "device": part.torch_device}
        peft, single, half, nf4, cpu = side_by_side(
            [
                partial(peft_train, folder=model, dataset=data, **settings),
                partial(train, "--quantization none --dtype f32"),
                partial(train, "--quantization none"),
                partial(train, "--quantization nf4"),
                partial(train, "--quantization nf4 --dtype f32 --device cpu"),
            ]
        )
    verdicts = [
        compare(part, "f32_against_peft", single, peft, 1e-4),
        compare(part, "half_against_peft", half, peft, 2e-2),
        compare(part, "nf4_against_cpu", nf4, cpu, 2e-2),
    ]
    return all(verdicts)


def bench(config: Config, part: Part) -> bool:
    """temper in NF4 beside PEFT unquantised, each with the largest batch that fits."""
    steps = 5
    # transformers has fast kernels for dense models only, unless more packages are installed.
    has_peer = part.has_peer and config["model_type"] in ("qwen2", "qwen3")
    with part.peer("bench") if has_peer else contextlib.nullcontext() as peft_bench:
        ours = part.result["temper"] = fastest_bench(part, config, steps)
        part.result["summary"].append(speed(ours))
        if peft_bench:
            sizes = {"config": shrunk(config) if part.small else config, "length": part.length}
            theirs = peft_bench(**sizes, steps=steps, device=part.torch_device, dtype=ours["dtype"])
            part.result.update(peft=theirs, ratio=theirs and ours["tokens_per_s"] / theirs["tokens_per_s"])
            rate = f"{theirs['tokens_per_s']:,.0f} tokens/s" if theirs else "does not fit"
            part.result["summary"].append(f"PEFT, unquantised: {rate}")
    return True


def methods(part: Part) -> bool:
    """A DPO step, and a GRPO step with its generation, at the smaller model's shape."""
    completions = ("--max-completion-length", part.length // 8)
    for name, batch, options in [
        ("dpo", 2, ("--max-steps", 3)),
        ("grpo", 16, ("--max-steps", 1, *completions)),
    ]:
        measure = partial(temper_bench, part, QWEN3_1_7B, batch, "--method", name, *options)
        found = first_that_fits(measure, partial(measure, "--gradient-checkpointing", "true"))
        part.result[name] = found
        part.result["summary"].append(f"{name}: {speed(found)}")
    part.result["summary"].append(f"generation: {found['generated_per_s']:,.0f} new tokens/s")
    return True


MODELS = {
    "bench-1.7b": QWEN3_1_7B,
    "bench-7b": QWEN2_5_7B,
    "bench-hybrid": QWEN3_5_2B,
    "bench-mixture": QWEN3_30B_A3B,
}
PARTS: dict[str, Callable[[Part], bool]] = {
    "report": report,
    "check": check,
    "parity": parity,
    "matmul": matmul,
    **{name: partial(bench, config) for name, config in MODELS.items()},
    "methods": methods,
}
UNTIMED = ("check", "parity")


def attempt(args: argparse.Namespace, name: str, task: Callable[[Part], bool]) -> Result:
    start, seconds = time.monotonic(), REPORT_SECONDS if name == "report" else PART_SECONDS
    result: Result = {"format_version": 1, "part": name, "device": args.device, "small": args.small}
    result.update(passed=False, seconds=0, summary=[], errors=[], warnings=[])
    has_peer = not args.no_peer and importlib.util.find_spec("peft") is not None
    with tempfile.TemporaryDirectory() as scratch:
        part = Part(args.device, args.small, has_peer, Path(scratch), start + seconds, result)
        result["passed"] = passes(part, task)
    result.update(seconds=time.monotonic() - start, warnings=sorted(set(result["warnings"])))
    return result


def warm_up(args: argparse.Namespace, config: Config) -> bool:
    """Compiles a model's kernels, with few layers and tokens, so that several fit on the card at once."""
    few = {**config, "num_hidden_layers": 4 if "linear_num_key_heads" in config else 2, "vocab_size": 8192}
    options = ("--max-length", 64 if args.small else 512, "--smoke")
    return bool(attempt(args, "warm-up", lambda part: bool(temper_bench(part, few, 1, *options)))["passed"])


def run_part(args: argparse.Namespace, name: str) -> bool:
    result, path = attempt(args, name, PARTS[name]), args.output_dir / f"{name}.json"
    write_atomically(path, json.dumps(anonymous(result), indent=1).encode() + b"\n")
    heading = f"{'ok  ' if result['passed'] else 'FAIL'}  {name}, {result['seconds']:.0f} s: {path}"
    print("\n      ".join([heading, *result["summary"], *result["warnings"], *result["errors"]]), flush=True)
    return bool(result["passed"])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--device", default="cuda", help="cuda, cuda:N, wgpu or cpu")
    parser.add_argument("--small", action="store_true", help="tiny shapes and the short check")
    parser.add_argument("--no-peer", action="store_true", help="benchmark temper alone, as without PEFT")
    parser.add_argument("--output-dir", type=Path, default=HERE / "results")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"no part is named {', '.join(unknown)}; the parts are {', '.join(PARTS)}")
    names = list(dict.fromkeys(args.parts or PARTS))

    write_atomically(HERE / "temper", gzip.decompress((HERE / "temper.gz").read_bytes()), 0o755)
    args.output_dir.mkdir(parents=True, exist_ok=True)

    verdicts = [run_part(args, name) for name in names if name == "report"]
    # What is timed has the machine to itself. All else runs at once, with the benchmarks' compiling.
    untimed: list[Callable[[], bool]] = [partial(run_part, args, name) for name in names if name in UNTIMED]
    models = [config for name, config in MODELS.items() if name in names]
    if CORES < MANY_CORES or len(models) + len(untimed) < 2:
        models = []
    warm_ups: list[Callable[[], bool]] = [partial(warm_up, args, config) for config in models]
    verdicts += side_by_side([*untimed, *warm_ups])[: len(untimed)]
    verdicts += [run_part(args, name) for name in names if name != "report" and name not in UNTIMED]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
