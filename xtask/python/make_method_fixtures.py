#!/usr/bin/env python3
"""Writes TRL's results for the methods beyond SFT, which `cargo test` compares with.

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
from torch.nn.utils.rnn import pad_sequence
from trl.experimental.gkd import GKDTrainer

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
    f"{DPO} {TRAINED} --loss-type sigmoid_norm bco_pair sft --loss-weights 0.8 0.2 0.1",
]
TEN_STEPS = f"{COMMON} --max-steps 10 --per-device-train-batch-size 4"
KTO = f"--method kto --dataset labelled.jsonl {TEN_STEPS}"
ORPO = f"--method orpo --dataset pairs.jsonl {TEN_STEPS}"
DISTILL = f"--method distill --dataset chats.jsonl {TEN_STEPS}"
BRIEF = f"{DISTILL} --beta 0.5 --max-steps 3"
PAIR_METRICS = "rewards/margins rewards/chosen logps/rejected"
# Each method's metrics beside the loss and the gradient's norm, and its runs.
RUNS = {
    "dpo": (f"num_tokens {PAIR_METRICS}", DPO_RUNS),
    "simpo": (PAIR_METRICS, [f"{DPO} {TRAINED} --loss-type simpo --beta 2 --simpo-gamma 1 --sft-weight 0.5"]),
    "kto": (
        f"num_tokens kl {PAIR_METRICS}",
        [
            # TRL logs a mean of the batches' means, so here each batch has as many of each label.
            f"{KTO} --model llama --lora-r 4 --gradient-accumulation-steps 2 --per-device-train-batch-size 3",
            f"{KTO} {TRAINED} --beta 0.2 --desirable-weight 1.5 --undesirable-weight 0.7",
            f"{KTO} {TRAINED} --loss-type apo_zero_unpaired",
        ],
    ),
    "orpo": (
        f"nll_loss log_odds_ratio log_odds_chosen {PAIR_METRICS}",
        [f"{ORPO} --model llama --lora-r 4 --gradient-accumulation-steps 2", f"{ORPO} {TRAINED} --beta 0.5"],
    ),
    "distill": (
        "",
        [
            f"{DISTILL} --model llama --lora-r 4 --teacher-model qwen3 --beta 0 "
            "--gradient-accumulation-steps 2",
            f"{DISTILL} {TRAINED} --teacher-model qwen2 --teacher-adapter qwen2/adapter --beta 1",
            f"{DISTILL} --model qwen3 --lora-r 4 --teacher-adapter qwen3/adapter --beta 0.3",
            f"{DISTILL} {TRAINED} --teacher-model llama --beta 0.5 --lmbda 1 --max-completion-length 6",
            # LoRA on the head, a whole head, and some of its rows.
            f"{BRIEF} --model llama --adapter adapters/factors --teacher-model qwen3",
            f"{BRIEF} --model qwen2 --adapter adapters/whole-parts --teacher-model qwen3",
            f"{BRIEF} --model llama --adapter variants/tokens --teacher-model llama "
            "--teacher-adapter adapters/factors",
        ],
    ),
}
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
    # Every batch of four has both labels.
    labelled = [
        {
            "prompt": pair["prompt"],
            "completion": pair["chosen" if index % 3 else "rejected"],
            "label": index % 3 > 0,
        }
        for index, pair in enumerate(pairs)
    ]
    for name, rows in [("pairs.jsonl", pairs), ("prompts.jsonl", prompts), ("labelled.jsonl", labelled)]:
        Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def stored_run(args: str, metrics: str, scratch: Path) -> dict[str, Any]:
    start = ""
    if "--adapter" not in args:
        run_temper(f"{args} --max-steps 1 --learning-rate 0", scratch / "fresh")
        start = f"--adapter {scratch / 'fresh' / 'adapter'}"
    trainer = trainer_for(f"{args} {start}", scratch)
    if "--lmbda" in args:
        # The two programs draw from other generators, so both take the likeliest tokens.
        trainer.generation_config.do_sample = trainer.generation_kwargs["do_sample"] = False
        args += " --temperature 0"
    return {"args": args, "steps": logged_steps(trainer, ["loss", "grad_norm", *metrics.split()])}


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
    plain = "sigmoid ipo hinge robust apo_zero apo_down bco_pair nca_pair sppo_hard sigmoid_norm"
    variants = [(name, 0.0, 0.0) for name in plain.split()]
    for name, smoothing, sft in [
        *variants,
        ("robust", 0.2, 0.0),
        ("sigmoid", 0.2, 0.0),
        ("sigmoid", 0.0, 0.4),
        ("sigmoid bco_pair sigmoid_norm", 0.0, 0.4),
    ]:
        leaf = policy.clone().requires_grad_()
        weights = [1.0, 0.2, 3.0][: len(name.split())]
        trainer.label_smoothing = smoothing
        trainer.loss_types, trainer.loss_weights = [*name.split(), "sft"], [*weights, sft]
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
        cases.append(settings | {"weights": weights, "loss": loss.item(), "gradient": ragged(gradient)})
    return cases


def kto_losses(scratch: Path) -> list[dict[str, Any]]:
    mask, policy, old, reference = fixed_inputs()
    trainer, cases = trainer_for(f"{KTO} {TRAINED}", scratch), []
    trainer.precompute_ref_logps, trainer.beta = True, 0.7
    trainer.desirable_weight, trainer.undesirable_weight = 1.3, 0.6
    labels, padded = (
        torch.tensor([True, False, False, True, True, True]),
        torch.nn.functional.pad(mask, (1, 0)),
    )
    for name, offset in [("kto", 0.8), ("kto", -3.0), ("apo_zero_unpaired", 0.0)]:
        trainer.loss_type, trainer.calculate_KL = name, name == "kto"
        mismatched = (old * mask).sum(1)
        trainer._compute_kl_logps = lambda *_, found=mismatched + offset: found
        leaf, idle = policy.clone().requires_grad_(), torch.zeros(mask.shape)
        outputs = SimpleNamespace(log_probs=leaf * mask, entropy=idle, mean_logits=idle)
        inputs = {"input_ids": padded, "attention_mask": padded, "completion_mask": padded, "label": labels}
        inputs |= {"ref_logps": (reference * mask).sum(1), "ref_KL_logps": mismatched}
        loss = trainer._compute_loss(lambda outputs=outputs, **_: outputs, inputs, False)
        (gradient,) = torch.autograd.grad(loss, leaf)
        settings = {"beta": 0.7, "weights": [1.3, 0.6], "kl": offset, "labels": labels.tolist()}
        cases.append(settings | {"loss": loss.item(), "gradient": ragged(gradient)})
    return cases


def reference_free_losses(scratch: Path) -> list[dict[str, Any]]:
    """Through `CPOTrainer`, which takes sums, or for SimPO and IPO means."""
    mask, policy, _, _ = fixed_inputs()
    trainer, cases = trainer_for(f"{DPO} {TRAINED} --reference-free true --beta 0.7", scratch), []
    trainer.simpo_gamma = 0.3
    for name, smoothing in [("simpo", 0.0), ("simpo", 0.2), ("sigmoid", 0.0), ("hinge", 0.0), ("ipo", 0.0)]:
        trainer.loss_type, trainer.label_smoothing = name, smoothing
        leaf = policy.clone().requires_grad_()
        scores = (leaf * mask).sum(1) / (mask.sum(1) if name in ["simpo", "ipo"] else 1)
        loss = trainer.cpo_loss(scores[::2], scores[1::2])[0].mean()
        (gradient,) = torch.autograd.grad(loss, leaf)
        settings = {"loss_type": name, "beta": 0.7, "label_smoothing": smoothing, "simpo_gamma": 0.3}
        cases.append(settings | {"weights": [1.0], "loss": loss.item(), "gradient": ragged(gradient)})
    return cases


def orpo_losses(scratch: Path) -> list[dict[str, Any]]:
    """Two pairs, each a prompt and its answers. TRL takes logits, so the vocabulary has two tokens."""
    _, policy, _, _ = fixed_inputs()
    trainer, leaf = trainer_for(f"{ORPO} {TRAINED} --beta 0.7", scratch), policy.clone().requires_grad_()
    parts = [row[:length] for row, length in zip(leaf, LENGTHS, strict=True)]
    inputs: dict[str, Any] = {}
    wholes = []
    for side, name in [(1, "chosen"), (2, "rejected")]:
        pairs = [(parts[first], parts[first + side]) for first in [0, 3]]
        wholes += [torch.cat(pair) for pair in pairs]
        labels = [torch.tensor([-100] * (1 + len(prompt)) + [0] * len(answer)) for prompt, answer in pairs]
        inputs[f"{name}_labels"] = pad_sequence(labels, batch_first=True, padding_value=-100)
        inputs[f"{name}_attention_mask"] = pad_sequence(
            [torch.ones_like(it) for it in labels], batch_first=True
        )
        inputs[f"{name}_input_ids"] = torch.zeros_like(inputs[f"{name}_labels"])
    values = torch.nn.functional.pad(
        pad_sequence(wholes, batch_first=True, padding_value=-1), (0, 1), value=-1
    )
    outputs = SimpleNamespace(logits=torch.stack([values, (-values.expm1()).log()], dim=-1))
    loss, _ = trainer.get_batch_loss_metrics(lambda *_, **__: outputs, inputs)
    (gradient,) = torch.autograd.grad(loss, leaf)
    return [{"beta": 0.7, "loss": loss.item(), "gradient": ragged(gradient)}]


def divergences() -> dict[str, Any]:
    """Each row's loss, and the gradient of their sum for the student's hidden states."""
    torch.manual_seed(0)
    shapes = {
        "student_hidden": (3, 4),
        "student_head": (21, 4),
        "teacher_hidden": (3, 6),
        "teacher_head": (21, 6),
    }
    given = {name: (torch.randn(shape) * 64).round().double() / 64 for name, shape in shapes.items()}
    cases = []
    for beta, temperature in [(0.0, 1.0), (1.0, 1.0), (0.5, 1.0), (0.1, 2.0), (0.9, 0.5)]:
        leaf = given["student_hidden"].clone().requires_grad_()
        logits = leaf @ given["student_head"].T, given["teacher_hidden"] @ given["teacher_head"].T
        values = GKDTrainer.generalized_jsd_loss(*logits, None, beta, temperature, "none").sum(1)
        (gradient,) = torch.autograd.grad(values.sum(), leaf)
        cases.append(
            {
                "beta": beta,
                "temperature": temperature,
                "values": values.tolist(),
                "gradient": gradient.tolist(),
            }
        )
    return {name: values.tolist() for name, values in given.items()} | {"cases": cases}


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
        losses |= {"dpo": dpo_losses(scratch), "reference_free": reference_free_losses(scratch)}
        losses |= {"kto": kto_losses(scratch), "orpo": orpo_losses(scratch), "grpo": grpo_losses(scratch)}
        (CRATES / "kernels/tests/divergence.json").write_text(json.dumps(divergences()) + "\n")
        (CRATES / "objectives/tests/trl.json").write_text(json.dumps(losses) + "\n")
        runs = {
            method: [stored_run(args, metrics, scratch) for args in commands]
            for method, (metrics, commands) in RUNS.items()
        }
        runs |= {
            "grpo": [grpo_run(args, settings, scratch) for args, settings in GRPO_RUNS],
            "grpo_mixture": [grpo_run(*MIXTURE_RUN, scratch)],
        }
        Path("methods.json").write_text(json.dumps(runs, indent=1) + "\n")


if __name__ == "__main__":
    main()
