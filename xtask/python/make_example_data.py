"""Writes the generated files of examples/data, and the tutorial's tickets."""

import csv
import itertools
import json
import random
from collections.abc import Iterable, Iterator
from pathlib import Path

Row = dict[str, object]

FOLDER = Path(__file__).parents[2] / "examples" / "data"
TICKETS = Path(__file__).parents[2] / "crates" / "temper-cli" / "starter" / "tickets.csv"
# Each unit in the smallest of its kind.
UNITS = [
    {"millimetres": 1, "centimetres": 10, "metres": 1000, "kilometres": 1000000},
    {"seconds": 1, "minutes": 60, "hours": 3600, "days": 86400},
    {"bits": 1, "bytes": 8, "kibibytes": 8192, "mebibytes": 8388608},
]
COMPLAINTS = {
    "billing": [
        "I was charged twice for the {}",
        "the receipt for my {} shows the wrong price",
        "you took more money for the {} than you said",
        "my discount was not applied to the {}",
    ],
    "delivery": [
        "my {} has still not arrived",
        "the driver left the {} at the wrong address",
        "where is the {} that I ordered last week",
        "the parcel with my {} is stuck at the depot",
    ],
    "repairs": [
        "my {} will not turn on",
        "the {} stopped working after two days",
        "there is a burning smell from the {}",
        "the {} makes a loud rattling noise",
    ],
    "returns": [
        "I would like to send the {} back",
        "I changed my mind about the {}",
        "can I exchange the {} for another colour",
        "the {} was a gift and I do not want it",
    ],
}
GOODS = ["kettle", "toaster", "printer", "heater", "blender", "radio", "hair dryer", "coffee machine"]


def conversions() -> Iterator[tuple[str, str, int]]:
    """A larger unit, a smaller one, and how many of that make one."""
    for kind in UNITS:
        for small, large in itertools.combinations(kind, 2):
            yield large, small, kind[large] // kind[small]


def code() -> Iterator[Row]:
    for large, small, factor in conversions():
        for source, target, operator in [(large, small, "*"), (small, large, "/")]:
            yield {
                "text": f"/// Converts {source} to {target}.\n"
                f"pub fn {source}_to_{target}({source}: f64) -> f64 {{\n"
                f"    {source} {operator} {factor}.0\n}}\n"
            }


def completions() -> Iterator[Row]:
    for (large, small, factor), count in itertools.product(conversions(), [2, 5]):
        yield {"prompt": f"{count} {large} in {small}:", "completion": f" {count * factor} {small}"}


def terms(count: int) -> Iterator[tuple[int, int]]:
    return ((11 + 7 * index % 39, 12 + 11 * index % 37) for index in range(count))


def sums() -> Iterator[Row]:
    for first, second in terms(48):
        yield {"question": f"What is {first} plus {second}?", "answer": str(first + second)}


def dialogues() -> Iterator[Row]:
    for first, second in terms(40):
        total = first + second
        turns = [f"What is {first} plus {second}?", f"{total}.", "And twice that?", f"{2 * total}."]
        roles = itertools.cycle(["user", "assistant"])
        yield {"messages": [{"role": next(roles), "content": text} for text in turns]}


def tickets() -> list[tuple[str, str]]:
    """Messages to a shop, each with the team that should get it."""
    frames = ["Hello, {}.", "Hi there, {}. Thanks.", "Dear team, {}. Please help.", "Sorry, but {}."]
    rows = [
        (frame.format(complaint.format(thing)), team)
        for team, complaints in COMPLAINTS.items()
        for complaint, thing, frame in itertools.product(complaints, GOODS, frames)
    ]
    return random.Random(0).sample(rows, 360)


def write(name: str, rows: Iterable[Row]) -> None:
    (FOLDER / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    for make in [code, completions, sums, dialogues]:
        write(make.__name__, make())
    with TICKETS.open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([("text", "team"), *tickets()])
