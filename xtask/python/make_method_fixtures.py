#!/usr/bin/env python3
"""Writes TRL's results for DPO and GRPO, which `cargo test` compares with.

Its argument is the temper program, which supplies two inputs and no result: the starting values of
a fresh adapter, and the completions that TRL is made to train on. Run it through `cargo xtask fixtures`.
"""

import contextlib
import io
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import datasets
import torch
import trl

import peer

CRATES = Path(__file__).resolve().parents[2] / "crates"
COMMON = (
    "--device cpu --dtype f32 --quantization none --shuffle false --logging-steps 1 "
    "--learning-rate 1e-3 --lr-scheduler-type constant"
)
TRAINED = "--model qwen3 --adapter qwen3/adapter"
DPO = f"--method dpo --dataset pairs.jsonl {COMMON} --max-steps 10 --per-device-train-batch-size 4"
DPO_RUNS = [
    f"{DPO} --model llama --lora-r 4 --gradient-accumulation-steps 2",
    f"{DPO} {TRAINED}",
    f"{DPO} --model qwen2 --adapter qwen2/adapter --loss-type ipo --beta 0.5",
]
GRPO = (
    f"--method grpo --dataset prompts.jsonl --beta 0 {COMMON} {TRAINED} "
    "--num-generations 4 --max-completion-length 48"
)
GRPO_RUNS: list[tuple[str, dict[str, Any]]] = [
    ("--max-steps 3 --per-device-train-batch-size 12", {}),
    (
        "--max-steps 4 --per-device-train-batch-size 4 --gradient-accumulation-steps 2 "
        "--beta 0.3 --loss-type grpo",
        {
            "num_iterations": 2,
            "temperature": 1.3,
            "epsilon": 0.05,
            "epsilon_high": 0.1,
            "scale_rewards": "batch",
        },
    ),
    (
        "--max-steps 2 --per-device-train-batch-size 24 --loss-type dr_grpo",
        {"mask_truncated_completions": True, "scale_rewards": "none", "temperature": 2.0},
    ),
]
# One pass a step, since the routers' loss is a property of a whole pass.
# With the usual seed a cut-off completion ends in the pad token, which TRL counts as a stop.
MIXTURE_RUN = (
    "--model qwen3_moe --adapter qwen3_moe/adapter --max-steps 3 --per-device-train-batch-size 8 --seed 1",
    {"router_aux_loss_coef": 0.5},
)
# A random model's text matches these often, but not always.
REWARDS = "--reward regex:^[a-m] regex:e.*t --reward-weights 1 0.5"
LENGTHS = [5, 1, 3, 6, 2, 4]


def trainer_for(args: str, out: Path, **settings: Any) -> Any:
    parsed = peer.parse_args(["train", *args.split(), "--output-dir", str(out)])
    return peer.build_trainer(parsed, peer.load_model(parsed, trainable=True), **settings)


def logged_steps(trainer: Any, names: list[str]) -> list[dict[str, float]]:
    with contextlib.redirect_stdout(io.StringIO()):
        trainer.train()
    return [{name: line[name] for name in names if name in line} for line in trainer.state.log_history[:-1]]


def run_temper(args: str, out: Path) -> None:
    command = [sys.argv[1], "train", *args.split(), "--output-dir", str(out), "--overwrite"]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def write_datasets() -> None:
    chats = [json.loads(line)["messages"] for line in Path("chats.jsonl").read_text().splitlines()]
    others = chats[1:] + chats[:1]
    pairs = [
        {"prompt": a[:-1], "chosen": a[-1:], "rejected": b[-1:]} for a, b in zip(chats, others, strict=True)
    ]
    prompts = [{"prompt": chat[:-1], "answer": chat[-1]["content"]} for chat in chats]
    for name, rows in [("pairs.jsonl", pairs), ("prompts.jsonl", prompts)]:
        Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def dpo_run(args: str, scratch: Path) -> dict[str, Any]:
    start = ""
    if "--adapter" not in args:
        run_temper(f"{args} --max-steps 1 --learning-rate 0", scratch / "fresh")
        start = f"--adapter {scratch / 'fresh' / 'adapter'}"
    names = ["loss", "grad_norm", "num_tokens", "rewards/margins", "rewards/chosen", "logps/rejected"]
    return {"args": args, "steps": logged_steps(trainer_for(f"{args} {start}", scratch), names)}


def grpo_run(args: str, settings: dict[str, Any], scratch: Path) -> dict[str, Any]:
    flags = " ".join(f"--{name} {value}" for name, value in settings.items())
    all_args = f"{GRPO} {args} {flags} {REWARDS}"
    run_temper(all_args, scratch / "sampled")
    sampled = [
        json.loads(line) for line in (scratch / "sampled/completions.jsonl").read_text().split("\n") if line
    ]
    completions, rewards = (iter([line[name] for line in sampled]) for name in ["completion_ids", "reward"])

    trainer = trainer_for(f"{GRPO} {args}", scratch, **settings)
    trainer._generate_single_turn = lambda prompts, *_, **__: (
        [next(completions) for _ in prompts],
        None,
        None,
    )
    trainer.reward_funcs = [lambda prompts, **_: [next(rewards) for _ in prompts]]
    names = [
        "loss",
        "grad_norm",
        "kl",
        "aux_loss",
        "reward",
        "reward_std",
        "frac_reward_zero_std",
        "completions/clipped_ratio",
    ]
    return {"args": all_args, "steps": logged_steps(trainer, names)}


def ragged(values: torch.Tensor) -> list[list[float]]:
    return [row[:length].tolist() for row, length in zip(values, LENGTHS, strict=True)]


def fixed_inputs() -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
    """A mask, and the log-probabilities of the policy, the old policy and the reference."""
    torch.manual_seed(0)
    mask = torch.arange(max(LENGTHS)) < torch.tensor(LENGTHS)[:, None]
    policy = -3 * torch.rand(mask.shape) - 1
    old, reference = policy + 0.3 * torch.randn(mask.shape), policy + torch.randn(mask.shape)
    # f32 values in f64 arithmetic: some of these losses are sums that nearly cancel.
    return mask.long(), policy.double(), old.double(), reference.double()


def dpo_losses(scratch: Path) -> list[dict[str, Any]]:
    mask, policy, _, reference = fixed_inputs()
    # TRL has all the chosen sides and then all the rejected ones; temper has each pair together.
    order = torch.tensor([0, 2, 4, 1, 3, 5])
    totals = (reference * mask).sum(1)
    trainer, cases = trainer_for(f"{DPO} {TRAINED}", scratch), []
    trainer.precompute_ref_logps, trainer.beta = True, 0.7
    variants = [(name, 0.0, 0.0) for name in ["sigmoid", "ipo", "hinge", "robust", "apo_zero"]]
    for name, smoothing, sft in [
        *variants,
        ("robust", 0.2, 0.0),
        ("sigmoid", 0.2, 0.0),
        ("sigmoid", 0.0, 0.4),
    ]:
        leaf = policy.clone().requires_grad_()
        trainer.label_smoothing, trainer.loss_types, trainer.loss_weights = (
            smoothing,
            [name, "sft"],
            [1.0, sft],
        )
        batches = [order]
        if name == "sigmoid" and smoothing:
            # TRL's sigmoid ignores the smoothing. Its `aot` loss on one pair at a time is the smoothed one.
            trainer.loss_types, batches = ["aot", "sft"], list(torch.arange(6).view(3, 2))
        losses = []
        for rows in batches:
            padded, idle = torch.nn.functional.pad(mask[rows], (1, 0)), torch.zeros(mask[rows].shape)
            outputs = SimpleNamespace(
                log_probs=(leaf * mask)[rows], entropy=idle, mean_logits=idle, is_top1=idle > 0
            )
            chosen, rejected = totals[rows].chunk(2)
            inputs = {"input_ids": padded, "attention_mask": padded, "completion_mask": padded}
            inputs |= {"ref_chosen_logps": chosen, "ref_rejected_logps": rejected}
            losses.append(trainer._compute_loss(lambda outputs=outputs, **_: outputs, inputs, False))
        loss = torch.stack(losses).mean()
        (gradient,) = torch.autograd.grad(loss, leaf)
        settings = {"loss_type": name, "beta": 0.7, "label_smoothing": smoothing, "sft_weight": sft}
        cases.append(settings | {"loss": loss.item(), "gradient": ragged(gradient)})
    return cases


def grpo_losses(scratch: Path) -> list[dict[str, Any]]:
    mask, policy, old, reference = fixed_inputs()
    advantages = torch.tensor([1.2, -0.7, 0.0, -1.5, 0.4, 0.9], dtype=torch.float64)
    trainer, cases = trainer_for(f"{GRPO} --per-device-train-batch-size 4", scratch), []
    trainer.model.train()
    trainer.epsilon_low, trainer.epsilon_high, trainer.max_completion_length = 0.1, 0.15, 8
    trainer.current_gradient_accumulation_steps = trainer.args.steps_per_generation = 2
    for name in ["dapo", "grpo", "dr_grpo", "bnpo"]:
        for level, beta in [("token", 0.0), ("token", 0.3), ("sequence", 0.3)]:
            trainer.loss_type, trainer.importance_sampling_level, trainer.beta = name, level, beta
            leaf, losses = policy.clone().requires_grad_(), []
            for rows in [slice(0, 3), slice(3, 6)]:
                own = leaf[rows]
                trainer._get_per_token_logps_and_entropies = lambda *_, own=own, **__: (
                    own,
                    own.detach(),
                    None,
                )
                inputs = dict.fromkeys(
                    ["prompt_ids", "prompt_mask", "completion_ids", "completion_mask"], mask[rows]
                )
                inputs |= {"old_per_token_logps": old[rows], "ref_per_token_logps": reference[rows]}
                inputs |= {"advantages": advantages[rows], "num_items_in_batch": mask.sum()}
                losses.append(trainer._compute_loss(trainer.model, inputs))
            loss = torch.stack(losses).sum()
            (gradient,) = torch.autograd.grad(loss, leaf)
            settings = {"loss_type": name, "level": level, "beta": beta, "advantages": advantages.tolist()}
            cases.append(settings | {"loss": loss.item(), "gradient": ragged(gradient)})
    return cases


def main() -> None:
    datasets.disable_progress_bars()
    sys.argv[1] = str(Path(sys.argv[1]).resolve())
    os.chdir(CRATES / "test-support/fixtures")
    write_datasets()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        _, policy, old, reference = fixed_inputs()
        losses = {
            "trl": trl.__version__,
            "policy": ragged(policy),
            "old": ragged(old),
            "reference": ragged(reference),
        }
        losses |= {"dpo": dpo_losses(scratch), "grpo": grpo_losses(scratch)}
        (CRATES / "objectives/tests/trl.json").write_text(json.dumps(losses) + "\n")
        runs = {
            "dpo": [dpo_run(args, scratch) for args in DPO_RUNS],
            "grpo": [grpo_run(args, settings, scratch) for args, settings in GRPO_RUNS],
            "grpo_mixture": [grpo_run(*MIXTURE_RUN, scratch)],
        }
        Path("methods.json").write_text(json.dumps(runs, indent=1) + "\n")


if __name__ == "__main__":
    main()
