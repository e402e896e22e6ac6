"""A run's record in Weights & Biases, whose step is a line's place in metrics.jsonl: none goes in twice."""

from __future__ import annotations

import importlib
import os
from pathlib import Path
from typing import Any

wandb: Any


class Record:
    def __init__(self, own_id: str, name: str, folder: str, settings: dict[str, Any]) -> None:
        self.run = wandb.init(
            id=os.environ.get("WANDB_RUN_ID") or own_id,
            resume="allow",
            project=os.environ.get("WANDB_PROJECT") or "temper",
            name=name,
            dir=os.environ.get("WANDB_DIR") or folder,
            # The console and the command line here are the bridge's.
            settings=wandb.Settings(console="off", x_disable_meta=True, save_code=False, disable_git=True),
        )
        self.run.config.update(settings, allow_val_change=True)
        self.run.define_metric("train/global_step")
        self.run.define_metric("*", step_metric="train/global_step", step_sync=True)
        # With no server to ask, this file says how many lines the run's earlier parts have.
        self.count_file = Path(self.run.dir).parents[1] / f"{self.run.id}.lines" if self.run.offline else None
        self.lines: int = self.run.step
        if self.count_file and self.count_file.exists():
            self.lines = int(self.count_file.read_text())

    def save_count(self) -> None:
        if self.count_file:
            partial = self.count_file.with_suffix(".partial")
            partial.write_text(str(self.lines))
            partial.replace(self.count_file)


record: Record


def import_client() -> None:
    global wandb
    wandb = importlib.import_module("wandb")


def start(**arguments: Any) -> None:
    global record
    record = Record(**arguments)


def log(lines: list[tuple[int, dict[str, float]]]) -> None:
    for index, numbers in lines:
        if index >= record.lines:
            record.run.log(numbers, step=index, commit=True)
            record.lines = index + 1


def set_samples(columns: list[str], data: list[list[Any]]) -> None:
    record.run.summary["sample_answers"] = wandb.Table(columns=columns, data=data)


def finish(totals: dict[str, float], exit_code: int) -> None:
    record.run.summary.update(totals)
    record.run.finish(exit_code=exit_code)
    # The client holds its last lines in memory, so a part that is killed must not count.
    record.save_count()
