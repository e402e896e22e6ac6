#!/usr/bin/env python3
"""Compares `temper data` with transformers' ids and TRL's masks, on a folder's templates and on TRL's own.

Prints the counts and the differences as JSON.
"""

import argparse
import collections
import copy
import json
import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import transformers
import trl
from trl.chat_template_utils import get_training_chat_template
from trl.trainer.sft_trainer import common_prefix_length

from data_cases import CASES, Row

MARKER = re.compile(r"<\|[^<>\s]+\|>|<\uff5c[^<>\s]+\uff5c>|<\|\w+>|<\w+\|>|<\w+_of_\w+>|\[/?[A-Z_]{4,}\]")
GENERATION_TAG = re.compile(r"\{%-?\s*generation\s*-?%\}")


def as_completion(row: Row) -> Row:
    *prompt, answer = row["messages"]
    return {"prompt": prompt, "completion": [answer], "tools": row.get("tools")}


ROWS = CASES | {
    f"{name} (completion)": as_completion(row)
    for name, row in CASES.items()
    if row["messages"][-1]["role"] == "assistant"
}


class Comparison:
    def __init__(self, temper: str, model: str, templates: list[Path], folder: Path) -> None:
        self.temper, self.folder = temper, folder
        self.counts: collections.Counter[str] = collections.Counter()
        self.differences: list[str] = []
        # One real tokenizer, which is given every template's markers as tokens.
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(model)
        markers = {marker for template in templates for marker in MARKER.findall(template.read_text())}
        self.tokenizer.add_tokens(sorted(markers), special_tokens=True)
        self.tokenizer.add_tokens(["<think>", "</think>"])
        self.tokenizer.save_pretrained(folder)
        rows = "".join(json.dumps({"id": name, **row}) + "\n" for name, row in ROWS.items())
        (folder / "rows.jsonl").write_text(rows)

    def ours(self, template: Path, variables: Row) -> dict[str, Row]:
        options = {
            "--model": self.folder,
            "--dataset": self.folder / "rows.jsonl",
            "--dataset-cache-dir": self.folder / "cache",
            "--chat-template": template,
            "--chat-template-kwargs": json.dumps(variables),
            "--max-length": 100_000,
        }
        command = [self.temper, "data", "--json", "--skip-invalid", *(f"{k}={v}" for k, v in options.items())]
        lines = subprocess.run(command, capture_output=True, text=True).stdout.splitlines()
        return {example["id"]: example for example in map(json.loads, lines)}

    def encode(self, source: str, row: Row, messages: list[Row], **options: Any) -> Any:
        """None where the template refuses the chat, with a call's arguments as an object and as a string."""
        messages = copy.deepcopy(messages)
        for _ in range(2):
            try:
                return self.tokenizer.apply_chat_template(
                    messages, tools=row.get("tools"), chat_template=source, **options
                )
            except Exception:  # A template can raise anything.
                for call in (call for message in messages for call in message.get("tool_calls", [])):
                    function = call["function"]
                    function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
        return None

    def trl_mask(self, source: str, row: Row, ids: list[int], variables: Row) -> list[bool] | None:
        if "prompt" in row:
            prompt = self.encode(source, row, row["prompt"], add_generation_prompt=True, **variables)
            if prompt is None:
                return None
            start = common_prefix_length(prompt["input_ids"], ids)
            history = self.encode(source, row, row["prompt"], **variables)["input_ids"]
            if start < common_prefix_length(prompt["input_ids"], history):
                # The template rewrote the prompt. TRL warns, and trains on part of it; temper must not.
                self.counts["trl_trains_on_prompt"] += 1
                return None
            return [position >= start for position in range(len(ids))]
        self.tokenizer.chat_template = source
        try:
            tagged = source if GENERATION_TAG.search(source) else get_training_chat_template(self.tokenizer)
        except ValueError:  # TRL does not know this template.
            return None
        encoded = self.encode(tagged, row, row["messages"], return_assistant_tokens_mask=True, **variables)
        same = encoded is not None and encoded["input_ids"] == ids
        return [bool(on) for on in encoded["assistant_masks"]] if same else None

    def supervised(self, ids: list[int], mask: list[bool]) -> str:
        return repr(
            "".join(self.tokenizer.decode(id) if on else "·" for id, on in zip(ids, mask, strict=True))
        )

    def compare(self, template: Path, variables: Row) -> None:
        source, examples = template.read_text(), self.ours(template, variables)
        for name, row in ROWS.items():
            where = f"{template.name} {variables or ''}, {name}"
            messages = row.get("messages") or row["prompt"] + row["completion"]
            theirs, ours = self.encode(source, row, messages, **variables), examples.get(name)
            if theirs is None or ours is None:
                self.record("refusals", theirs is ours, f"{where}: only one of the two refuses it")
                continue
            ids = theirs["input_ids"]
            text = self.tokenizer.decode
            if (
                ours["input_ids"] == [*ids, self.tokenizer.eos_token_id]
                and text(ids[-1]) != self.tokenizer.eos_token
            ):
                self.counts["eos_added"] += 1
                ids = ours["input_ids"]
            if not self.record(
                "ids", ours["input_ids"] == ids, f"{where}: {text(ours['input_ids'])!r} {text(ids)!r}"
            ):
                continue
            mask = [label != -100 for label in ours["labels"]]
            if (expected := self.trl_mask(source, row, ids, variables)) is not None:
                shown = f"{self.supervised(ids, mask)} {self.supervised(ids, expected)}"
                self.record("masks", mask == expected, f"{where}: {re.sub('·+', '·', shown)}")

    def record(self, what: str, equal: bool, difference: str) -> bool:
        self.counts[what] += equal
        if not equal:
            self.differences.append(f"{what}: {difference}")
        return equal


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--temper", required=True)
    parser.add_argument("--model", required=True)
    parser.add_argument("--templates", type=Path, help="a folder; by default the templates that TRL ships")
    args = parser.parse_args()
    shipped = Path(trl.__file__).parent / "chat_templates"
    templates = sorted((args.templates or shipped).glob("*.jinja"))
    with tempfile.TemporaryDirectory() as folder:
        comparison = Comparison(args.temper, args.model, templates, Path(folder))
        for template in templates:
            thinking = [
                {"enable_thinking": on} for on in (True, False) if "enable_thinking" in template.read_text()
            ]
            for variables in [{}, *thinking]:
                comparison.compare(template, variables)
    print(
        json.dumps(
            {"files": len(templates), "equal": comparison.counts, "differences": comparison.differences}
        )
    )


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    main()
