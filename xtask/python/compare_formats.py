#!/usr/bin/env python3
"""Saves each dataset of a folder in other formats and encodings, and checks that `temper data` sees the same.

Prints the count and the differences as JSON.
"""

import argparse
import gzip
import json
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import datasets
import pandas


def forms(source: Path, folder: Path) -> Iterator[tuple[str, bytes]]:
    text = source.read_text()
    rows = json.loads(text) if source.suffix == ".json" else [json.loads(line) for line in text.splitlines()]
    table = datasets.Dataset.from_list(rows)
    table.to_parquet(folder / "table")
    yield "datasets.parquet", (folder / "table").read_bytes()
    table.to_csv(folder / "table")
    yield "datasets.csv", (folder / "table").read_bytes()
    frame = pandas.DataFrame(rows)
    yield "pandas.parquet", frame.to_parquet(compression="zstd")
    yield "wrapped.json", json.dumps({"version": 1, "data": rows}, indent=1).encode()

    cells = frame.map(lambda cell: json.dumps(cell) if isinstance(cell, list | dict) else cell)
    texts = {
        "rows.jsonl": "".join(json.dumps(row, ensure_ascii=False) + "\n\n" for row in rows),
        "pandas.csv": frame.to_csv(),
        "json-cells.csv": cells.to_csv(index=False),
        "tabs.tsv": cells.to_csv(index=False, sep="\t"),
        "titled.csv": "Exported data\n\n" + cells.rename(columns=str.title).to_csv(index=False, sep=";"),
    }
    for name, content in texts.items():
        yield name, content.encode()
        yield f"windows-{name}", content.replace("\n", "\r\n").encode("utf-8-sig")
        yield f"utf16-{name}.gz", gzip.compress(content.encode("utf-16"), 1)


def tokens(args: argparse.Namespace, dataset: Path, method: str, folder: Path) -> Any:
    """Each example's ids and labels, or the message of a failure."""
    options = {"--model": args.model, "--dataset": dataset, "--method": method, "--dataset-cache-dir": folder}
    command = [args.temper, "data", "--json", *(f"{name}={value}" for name, value in options.items())]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode != 0:
        return result.stderr.strip()
    examples = map(json.loads, result.stdout.splitlines())
    return [
        [value for key, value in example.items() if key.endswith(("_ids", "labels"))] for example in examples
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--temper", required=True)
    parser.add_argument("--model", required=True)
    parser.add_argument("--datasets", type=Path, required=True)
    args = parser.parse_args()
    equal, differences = 0, []
    sources = sorted(args.datasets.glob("*.json*"))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for source in sources:
            method = "dpo" if '"rejected":' in source.read_text() else "sft"
            expected = tokens(args, source, method, folder)
            if isinstance(expected, str):
                differences.append(f"{source.name}: {expected}")
                continue
            for form, content in forms(source, folder):
                (folder / form).write_bytes(content)
                found = tokens(args, folder / form, method, folder)
                equal += found == expected
                if found != expected:
                    differences.append(
                        f"{source.name} as {form}: {found if isinstance(found, str) else 'differs'}"
                    )
    print(json.dumps({"files": len(sources), "equal": {"forms": equal}, "differences": differences}))


if __name__ == "__main__":
    datasets.disable_progress_bars()
    main()
