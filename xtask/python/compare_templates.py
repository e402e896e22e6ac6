#!/usr/bin/env python3
"""Compares `temper data` with transformers' ids and TRL's masks, on a folder's templates and on TRL's own.

Prints the counts and the differences as JSON. Two departures are checked by rules of their own, and listed:
temper adds EOS where a template ends an answer with no token, and never trains on a prompt.
"""

import argparse
import collections
import copy
import json
import re
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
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


def turns(row: Row) -> list[Row]:
    return list(row.get("messages") or row["prompt"] + row["completion"])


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
        self.departures: dict[str, list[str]] = collections.defaultdict(list)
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
            # As transformers does, render even the rows whose calls or reasoning a template discards.
            "--legacy-rows": "true",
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

    def tagged_mask(self, source: str, row: Row, ids: list[int], variables: Row) -> list[bool] | None:
        """TRL's mask for the assistant's turns, if it has one for these ids."""
        self.tokenizer.chat_template = source
        try:
            tagged = source if GENERATION_TAG.search(source) else get_training_chat_template(self.tokenizer)
        except ValueError:  # TRL does not know this template.
            return None
        encoded = self.encode(tagged, row, turns(row), return_assistant_tokens_mask=True, **variables)
        same = encoded is not None and encoded["input_ids"] == ids
        return [bool(on) for on in encoded["assistant_masks"]] if same else None

    def lacks_end_token(self, source: str, variables: Row) -> bool:
        messages = [{"role": "user", "content": "Well?"}, {"role": "assistant", "content": "Yes"}]
        encoded = self.encode(source, {}, messages, **variables)
        return bool(self.tokenizer.decode(encoded["input_ids"]).rstrip().endswith("Yes"))

    def supervised(self, ids: list[int], mask: list[bool]) -> str:
        pieces = (self.tokenizer.decode(id) if on else "·" for id, on in zip(ids, mask, strict=True))
        return repr(re.sub("·+", "·", "".join(pieces)))

    def compare(self, template: Path, variables: Row, examples: dict[str, Row]) -> None:
        source, text = template.read_text(), self.tokenizer.decode
        for name, row in ROWS.items():
            where = f"{template.name} {variables or ''}, {name}"
            theirs, ours = self.encode(source, row, turns(row), **variables), examples.get(name)
            if theirs is None or ours is None:
                self.record("refusals", theirs is ours, f"{where}: only one of the two refuses it")
                continue
            ids, found = theirs["input_ids"], ours["input_ids"]
            mask = [label != -100 for label in ours["labels"]]
            with_eos = found == [*ids, self.tokenizer.eos_token_id] and mask[-1]
            if with_eos and self.lacks_end_token(source, variables):
                self.departures["EOS added"].append(f"{where}: after {text(ids[-3:])!r}")
                mask.pop()
            elif not self.record("ids", found == ids, f"{where}: {text(found)!r} {text(ids)!r}"):
                continue
            if "prompt" in row:
                self.compare_completion(source, row, ids, variables, mask, where)
            elif (expected := self.tagged_mask(source, row, ids, variables)) is not None:
                self.compare_masks(ids, mask, expected, where)

    def compare_masks(self, ids: list[int], mask: list[bool], expected: list[bool], where: str) -> None:
        shown = "" if mask == expected else f"{self.supervised(ids, mask)} {self.supervised(ids, expected)}"
        self.record("masks", mask == expected, f"{where}: {shown}")

    def compare_completion(
        self, source: str, row: Row, ids: list[int], variables: Row, mask: list[bool], where: str
    ) -> None:
        prompt = self.encode(source, row, row["prompt"], add_generation_prompt=True, **variables)
        if prompt is None:
            return
        start = common_prefix_length(prompt["input_ids"], ids)
        expected = [position >= start for position in range(len(ids))]
        history = self.encode(source, row, row["prompt"], **variables)["input_ids"]
        rewrote_turns = start < common_prefix_length(prompt["input_ids"], history)
        own = mask.index(True)
        learnt = self.tokenizer.decode(ids[own:])
        answer = row["completion"][0]["content"].rpartition("</think>")[2].strip()
        before = row["prompt"][-1]["content"].strip()
        repeats_prompt = before and before in learnt.replace(answer, "", 1)
        if rewrote_turns and (answer not in learnt or repeats_prompt):
            self.record("masks", False, f"{where}: not just the answer: {self.supervised(ids, mask)}")
            return
        if own > start and all(mask[own:]):
            # TRL's completion provably starts inside the prompt if the template rewrote the prompt's turns,
            # or put text before the marker with which the prompt goes on, so that TRL supervises that marker.
            tagged = self.tagged_mask(source, row, ids, variables)
            following = prompt["input_ids"][start : start + 1]
            is_marker = MARKER.fullmatch(self.tokenizer.decode(following))
            proven = rewrote_turns or (is_marker and following[0] in ids[start:own])
            if proven and (tagged is None or all(tagged[own:])):
                extra = self.tokenizer.decode(ids[start:own])
                self.departures["TRL trains on the prompt"].append(f"{where}: {extra!r}")
                return
        self.compare_masks(ids, mask, expected, where)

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
    runs: list[tuple[Path, Row]] = []
    for template in templates:
        settings = (True, False) if "enable_thinking" in template.read_text() else ()
        runs += [(template, {}), *((template, {"enable_thinking": on}) for on in settings)]
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(2) as pool:
        comparison = Comparison(args.temper, args.model, templates, Path(folder))
        for run, examples in zip(runs, pool.map(lambda run: comparison.ours(*run), runs), strict=True):
            comparison.compare(*run, examples)
    findings = {"differences": comparison.differences, "departures": comparison.departures}
    print(json.dumps({"files": len(templates), "equal": comparison.counts, **findings}))


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    main()
