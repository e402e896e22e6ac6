#!/usr/bin/env python3
"""Loads the adapter of examples/alone/use_qlora.rs over that model in PEFT, and compares logits."""

import argparse
import json
import warnings
from pathlib import Path

import torch
from peft import PeftModel

VOCABULARY = 16
WIDTH = 32
LIMIT = 2e-6


class Block(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.up = torch.nn.Linear(WIDTH, 2 * WIDTH)
        self.down = torch.nn.Linear(2 * WIDTH, WIDTH)


class Model(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = torch.nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = torch.nn.ModuleList([Block(), Block()])
        self.head = torch.nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.embedding(tokens)
        for block in self.blocks:
            x = x + block.down(torch.nn.functional.silu(block.up(x)))
        logits: torch.Tensor = self.head(x)
        return logits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the example saved its adapter")
    folder = parser.parse_args().folder
    saved = json.loads((folder / "base.json").read_text())
    base = Model().requires_grad_(False)
    for name, parameter in base.named_parameters():
        parameter.copy_(torch.tensor(saved["weights"][name]).view_as(parameter))
    expected = torch.tensor(saved["logits"]).view(VOCABULARY, VOCABULARY)

    def difference(model: torch.nn.Module) -> float:
        with torch.no_grad():
            return float((model(torch.arange(VOCABULARY)) - expected).abs().max() / expected.abs().max())

    without = difference(base)
    # PEFT only warns of factors that it finds no tensor for.
    with warnings.catch_warnings(action="error", category=UserWarning):
        adapted = PeftModel.from_pretrained(base, folder)
    loaded, merged = difference(adapted), difference(adapted.merge_and_unload())
    print(
        f"logits differ by {loaded:.1e} in PEFT, {merged:.1e} merged, and {without:.1e} without the adapter"
    )
    if not (loaded <= LIMIT and merged <= LIMIT and without > 0.1):
        raise SystemExit(f"the first two must be at most {LIMIT}, and the last above 0.1")


if __name__ == "__main__":
    main()
