#!/usr/bin/env python3
"""Writes the results of TRL's `RLOOTrainer`, and of a repetition penalty, which `cargo test` compares with.

Its argument is the temper program, which supplies no result, only the completions that TRL is made to
train on. Run it through `cargo xtask fixtures`.
"""

import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import datasets
import torch
import transformers
import trl

import make_method_fixtures as methods

RUNS: list[tuple[str, dict[str, Any]]] = [
    ("--max-steps 3 --per-device-train-batch-size 12", {}),
    # A second iteration's ratio adds up the f32 errors of all its tokens. Over 48 they come to 2e-5.
    (
        "--max-steps 4 --per-device-train-batch-size 4 --gradient-accumulation-steps 2 --beta 0.3 "
        "--max-completion-length 8",
        {"num_iterations": 2, "temperature": 1.3, "normalize_advantages": True},
    ),
]


def trainer_for(args: str, scratch: Path, **settings: Any) -> Any:
    """The peer's GRPO set-up, in RLOO's classes."""

    def config(loss_type: str, **fields: Any) -> Any:
        return trl.RLOOConfig(**fields)

    with mock.patch.multiple(trl, GRPOConfig=config, GRPOTrainer=trl.RLOOTrainer):
        return methods.trainer_for(f"{methods.GRPO} {args}", scratch, **settings)


def run(args: str, settings: dict[str, Any], scratch: Path) -> dict[str, Any]:
    flags = " ".join(f"--{name} {value}" for name, value in settings.items())
    all_args = f"{methods.GRPO} --loss-type rloo {args} {flags} {methods.REWARDS}"
    methods.run_temper(all_args, scratch / "sampled")
    lines = (scratch / "sampled/completions.jsonl").read_text().split("\n")
    sampled = [json.loads(line) for line in lines if line]
    completions, rewards = (iter([line[name] for line in sampled]) for name in ["completion_ids", "reward"])

    trainer = trainer_for(args, scratch, **settings)
    trainer._generate_single_turn = lambda prompts, *_, **__: [next(completions) for _ in prompts]
    trainer.reward_funcs = [lambda prompts, **_: [next(rewards) for _ in prompts]]
    return {
        "args": all_args,
        "steps": methods.logged_steps(trainer, ["grad_norm", "kl", "clip_ratio/region_mean"]),
    }


def loss(scratch: Path) -> dict[str, Any]:
    """On the log-probabilities that GRPO's losses are compared on."""
    mask, policy, old, _ = methods.fixed_inputs()
    advantages = torch.tensor([1.2, -0.7, 0.3, -1.5, 0.4, -0.9], dtype=torch.float64)
    trainer = trainer_for("--per-device-train-batch-size 4", scratch, epsilon=0.1, epsilon_high=0.15)
    leaf = policy.clone().requires_grad_()
    trainer._get_per_token_logps_and_entropies = lambda *_, **__: (leaf, policy, None)
    inputs = dict.fromkeys(["prompt_ids", "prompt_mask", "completion_ids", "completion_mask"], mask)
    value = trainer._compute_loss(
        trainer.model, inputs | {"old_logps": (old * mask).sum(1), "advantages": advantages}
    )
    (gradient,) = torch.autograd.grad(value, leaf)
    return {
        "policy": methods.ragged(policy),
        "old": methods.ragged(old),
        "advantages": advantages.tolist(),
        "loss": value.item(),
        "gradient": methods.ragged(gradient),
    }


def penalty() -> dict[str, Any]:
    """What transformers writes greedily with a repetition penalty."""
    model = transformers.AutoModelForCausalLM.from_pretrained("qwen3", dtype=torch.float32)
    prompt, factor = list(range(5, 105)), 1.3
    settings = {"do_sample": False, "max_new_tokens": 40, "eos_token_id": None, "repetition_penalty": factor}
    tokens = model.generate(torch.tensor([prompt]), **settings)[0, len(prompt) :]
    return {"prompt": prompt, "factor": factor, "tokens": tokens.tolist()}


def main() -> None:
    datasets.disable_progress_bars()
    sys.argv[1] = str(Path(sys.argv[1]).resolve())
    os.chdir(methods.CRATES / "test-support/fixtures")
    with tempfile.TemporaryDirectory() as name:
        runs = [run(args, settings, Path(name)) for args, settings in RUNS]
        results = {"trl": trl.__version__, "runs": runs, "loss": loss(Path(name)), "penalty": penalty()}
    Path("rloo.json").write_text(json.dumps(results) + "\n")


if __name__ == "__main__":
    main()
