#!/usr/bin/env python3
"""Holds temper to published configs and tensor indexes, and has PEFT load each kind of adapter it writes.

Prints a JSON list of `[holds, claim]`. Run it through `cargo xtask families`.
"""

import argparse
import json
import re
import shutil
import subprocess
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import peft
import safetensors.torch
import torch
import transformers

import make_fixtures
import peer
import peer_f64

FIXTURES = Path(__file__).resolve().parents[2] / "crates/test-support/fixtures"
CHATS = FIXTURES / "chats.jsonl"
TEXT, MULTIMODAL = transformers.AutoModelForCausalLM, transformers.AutoModelForImageTextToText

# Every count stays as published, and so does every tensor's name.
NARROW = {"vocab_size": 300, "hidden_size": 8, "head_dim": 8, "intermediate_size": 8, "eos_token_id": 2}
NARROW |= dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim"], 2)
NARROW |= dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size"], 8)

# A fixture, the options that a new adapter is trained with, and the class that must apply it.
WRITTEN = [
    ("qwen3_5", "", TEXT),
    ("qwen3_5", "", MULTIMODAL),
    ("qwen3_5", "--adapter-keys text", TEXT),
    ("qwen3_5", "--adapter-keys multimodal", MULTIMODAL),
    (
        "qwen3_5",
        r"--adapter-keys multimodal --lora-target-modules .*language_model.*\.0\..*_proj.*",
        MULTIMODAL,
    ),
    *((name, "", MULTIMODAL) for name in ("gemma3", "gemma4", "mistral3")),
    *((name, "", TEXT) for name in ("gemma4_moe", "glm4", "gpt_oss", "granite4", "lfm2", "phi3")),
    ("qwen3_moe", "", TEXT),
    ("qwen3_moe", "--lora-target-modules q_proj gate_proj up_proj", TEXT),
    ("qwen3_5_moe", "", TEXT),
    ("qwen3_5_moe", "--lora-target-parameters experts.gate_up_proj experts.down_proj gate.weight", TEXT),
    ("qwen2", "--use-rslora --lora-rank-pattern q_proj=2 --lora-alpha-pattern mlp.*=3", TEXT),
    ("qwen2", "--use-dora --lora-dropout 0.1", TEXT),
    ("qwen2", "--trainable-tokens <|im_end|> 1", TEXT),
    ("llama", "--trainable-tokens <|im_end|> 1", TEXT),
]

Claims = Iterator[tuple[bool, str]]


class Temper:
    def __init__(self, program: str) -> None:
        self.program = program

    def run(self, command: str, model: Path, *options: object) -> "subprocess.CompletedProcess[str]":
        shared = [
            "--model",
            model,
            "--dataset",
            CHATS,
            "--device",
            "cpu",
            "--dtype",
            "f32",
            "--quantization",
            "none",
        ]
        words = [self.program, command, *map(str, [*shared, *options])]
        return subprocess.run(words, capture_output=True, text=True, check=False)

    def succeed(self, command: str, model: Path, *options: object) -> str:
        finished = self.run(command, model, *options)
        if finished.returncode:
            raise SystemExit(f"error: temper {command} on {model.name}: {finished.stderr}")
        return finished.stdout

    def loss(self, model: Path, *options: object) -> float:
        return float(json.loads(self.succeed("eval", model, "--json", *options))["loss"])


def with_config(folder: Path, config: dict[str, Any]) -> Path:
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    for file in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        shutil.copy(FIXTURES / "llama" / file, folder)
    return folder


def peer_loss(model: Any) -> float:
    return peer.mean_loss(
        model.eval(), transformers.AutoTokenizer.from_pretrained(str(FIXTURES / "llama")), str(CHATS), "cpu"
    )["loss"]


def same_loss(temper: Temper, model: Path, adapter: Path, adapted: Any, what: str) -> tuple[bool, str]:
    ours, theirs, base = temper.loss(model, "--adapter", adapter), peer_loss(adapted), temper.loss(model)
    holds = abs(ours / theirs - 1) < 1e-5 and abs(base / theirs - 1) > 1e-3
    return holds, f"{what}: loss {ours:.6f}, PEFT's {theirs:.6f}, without the adapter {base:.6f}"


def check_configs(temper: Temper, configs: Path, scratch: Path) -> Claims:
    for path in sorted(configs.glob("*.config.json")):
        message = temper.run("eval", with_config(scratch / path.name, json.loads(path.read_text()))).stderr
        yield "download the weights" in message, f"{path.name} lacks only its weights"


def check_indexes(temper: Temper, configs: Path, scratch: Path) -> Claims:
    """Loading refuses a tensor that is missing or left over, so it accounts for every name."""
    for path in sorted(configs.glob("*.index.json")):
        config = json.loads(path.with_name(path.name.replace("index", "config")).read_text())
        text = config.get("text_config", config)
        text.update({key: value for key, value in NARROW.items() if key in text})
        with torch.device("meta"):
            shapes = TEXT.from_config(transformers.AutoConfig.for_model(**text)).state_dict()

        tensors, skipped = {}, 0
        for name in json.loads(path.read_text())["weight_map"]:
            known = shapes.get(name.replace("language_model.", ""))
            is_expert = known is None and re.match(r"model\..*experts\.\d+", name)
            skipped += known is None and not is_expert
            tensors[name] = torch.randn((8, 8) if known is None else known.shape) * 0.1
        folder = with_config(scratch / path.name, config)
        safetensors.torch.save_file(tensors, folder / "model.safetensors")
        counts = f"{len(tensors) - skipped} tensors used, {skipped} for vision or multi-token prediction"
        yield temper.loss(folder) > 0, f"{path.name} loads at small widths: {counts}"


def check_published_adapters(temper: Temper, configs: Path, scratch: Path) -> Claims:
    for path in sorted(configs.glob("*.adapter_config.json")):
        settings, adapter = json.loads(path.read_text()), scratch / path.name
        name, loader = (
            ("qwen3_5", MULTIMODAL) if "in_proj_z" in settings["target_modules"] else ("qwen2", TEXT)
        )
        config = peft.LoraConfig(**(settings | {"task_type": "CAUSAL_LM"}))
        model = peft.get_peft_model(loader.from_pretrained(FIXTURES / name, dtype=torch.float32), config)
        for key, parameter in model.named_parameters():
            if "lora_B" in key:
                torch.nn.init.normal_(parameter, std=0.1)
        model.save_pretrained(adapter)
        shutil.copyfile(path, adapter / peft.utils.CONFIG_NAME)
        yield same_loss(temper, FIXTURES / name, adapter, model, path.name)


def check_written_adapters(temper: Temper, _: Path, scratch: Path) -> Claims:
    for index, (name, options, loader) in enumerate(WRITTEN):
        model, out = FIXTURES / name, scratch / str(index)
        steps = ["--max-steps", 4, "--learning-rate", 0.01, "--lora-r", 4, "--output-dir", out]
        temper.succeed("train", model, *steps, *options.split())
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*missing adapter keys")
            adapted = peft.PeftModel.from_pretrained(
                loader.from_pretrained(model, dtype=torch.float32), out / "adapter"
            )
        yield same_loss(
            temper, model, out / "adapter", adapted, f"{loader.__name__}, {name} {options}".strip()
        )


def check_hybrid_rounding(temper: Temper, _: Path, scratch: Path) -> Claims:
    """At a high learning rate ten steps magnify any rounding, the peer's as much as temper's."""
    for name in ("qwen3_5", "qwen3_5_moe"):
        model, out = FIXTURES / name, scratch / name
        recipe = """--shuffle false --max-steps 10 --logging-steps 1 --per-device-train-batch-size 4
            --gradient-accumulation-steps 1 --learning-rate 0.005 --lr-scheduler-type linear"""
        options = [*recipe.split(), "--adapter", str(model / "adapter")]
        temper.succeed("train", model, *options, "--output-dir", out)
        options += [
            "--model",
            str(model),
            "--dataset",
            str(CHATS),
            "--dtype",
            "f32",
            "--quantization",
            "none",
        ]
        exact = peer_f64.train(options)
        ours, theirs = (
            max(abs(own["grad_norm"] / wide["grad_norm"] - 1) for own, wide in zip(steps, exact, strict=True))
            for steps in (
                map(json.loads, (out / "metrics.jsonl").read_text().splitlines()),
                make_fixtures.train([*options, "--gradient-checkpointing", "false"]),
            )
        )
        claim = (
            f"{name}: gradient norms are {ours:.0e} from the peer's in f64, and its own in f32 {theirs:.0e}"
        )
        yield ours < 10 * theirs, claim


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("temper")
    parser.add_argument("configs", type=Path)
    args = parser.parse_args()
    transformers.set_seed(0)
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    claims = []
    for check in (
        check_configs,
        check_indexes,
        check_published_adapters,
        check_written_adapters,
        check_hybrid_rounding,
    ):
        with tempfile.TemporaryDirectory() as scratch:
            claims += list(check(Temper(args.temper), args.configs, Path(scratch))) or [
                (False, f"{args.configs} has nothing for {check.__name__}")
            ]
    print(json.dumps(claims))
