#!/usr/bin/env python3
"""Writes transformers' learning rates for each schedule. Run it through `cargo xtask fixtures`."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers

OUT = Path(__file__).resolve().parents[2] / "crates/test-support/fixtures/schedules.json"
STEPS = 14
CASES: list[tuple[str, int, dict[str, Any]]] = [
    ("linear", 3, {}),
    ("cosine", 3, {"num_cycles": 1.5}),
    ("cosine_with_min_lr", 3, {"min_lr_rate": 0.1}),
    ("cosine_with_min_lr", 0, {"min_lr": 2e-4}),
    ("cosine_warmup_with_min_lr", 3, {"min_lr_rate": 0.1}),
    ("cosine_with_restarts", 2, {}),
    ("cosine_with_restarts", 3, {"num_cycles": 3}),
    ("polynomial", 3, {}),
    ("polynomial", 0, {"power": 2.5, "lr_end": 1e-4}),
    ("inverse_sqrt", 3, {}),
    ("inverse_sqrt", 0, {}),
    ("inverse_sqrt", 2, {"timescale": 5}),
    ("warmup_stable_decay", 3, {"num_decay_steps": 5}),
    ("warmup_stable_decay", 4, {"num_decay_steps": 4, "warmup_type": "cosine", "decay_type": "linear"}),
    (
        "warmup_stable_decay",
        3,
        {
            "num_decay_steps": 4,
            "num_stable_steps": 2,
            "min_lr_ratio": 0.2,
            "warmup_type": "1-sqrt",
            "decay_type": "1-sqrt",
        },
    ),
]


def rates(name: str, warmup: int, kwargs: dict[str, Any]) -> list[float]:
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))], lr=1e-3)
    schedule = transformers.get_scheduler(name, optimizer, warmup, STEPS, kwargs)
    found = []
    for _ in range(STEPS):
        found.append(schedule.get_last_lr()[0])
        optimizer.step()
        schedule.step()
    return found


def main() -> None:
    cases = [
        json.dumps({"name": name, "warmup": warmup, "kwargs": kwargs, "rates": rates(name, warmup, kwargs)})
        for name, warmup, kwargs in CASES
    ]
    OUT.write_text("[\n" + ",\n".join(cases) + "\n]\n")


if __name__ == "__main__":
    main()
