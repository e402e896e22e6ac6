#!/usr/bin/env python3
"""Runs OpenAI's client, lm-eval and a crowd of clients against `temper serve` on loopback.

Prints a JSON list of [holds, claim].
"""

import argparse
import collections
import contextlib
import http.client
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
import urllib.parse
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import openai

Claims = Iterator[tuple[bool, str]]
KEY = "a-key-for-loopback"
CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Italy": "Rome", "Russia": "Moscow"}
CLIENTS = 64
ROUNDS = 10


@dataclass
class Server:
    url: str
    process: subprocess.Popen[str]

    def resident_mib(self) -> float:
        size = subprocess.check_output(["ps", "-o", "rss=", "-p", str(self.process.pid)])
        return int(size) / 1024


@contextlib.contextmanager
def serving(*words: str | Path) -> Iterator[Server]:
    command = [ARGS.temper, "serve", "--device", "cpu", "--port", "0", *words]
    environment = {**os.environ, "TEMPER_API_KEY": KEY}
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True, env=environment) as process,
    ):
        try:
            assert process.stdout
            if url := process.stdout.readline().strip():
                yield Server(url, process)
        finally:
            process.send_signal(signal.SIGTERM)
        status = process.wait()
        log.seek(0)
        if KEY in (said := log.read()) or status:
            raise SystemExit(f"temper serve failed or logged its key:\n{said}")


def generate(*words: str | Path) -> str:
    command = [ARGS.temper, "generate", "--device", "cpu", *words]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.removesuffix("\n")


def generate_all(scratch: Path, rows: list[Any], *words: str | Path) -> list[Any]:
    path = scratch / "prompts.jsonl"
    path.write_text("".join(json.dumps({"prompt": row}) + "\n" for row in rows))
    return [json.loads(line) for line in generate("--prompts", path, *words).split("\n")]


def user(text: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": text}]


def check_openai(server: Server) -> Claims:
    # With this, the client holds each reply to its own schema.
    client = openai.OpenAI(base_url=server.url, api_key=KEY, _strict_response_validation=True)
    name = client.models.list().data[0].id
    yield client.models.retrieve(name).id == name, "openai: lists and retrieves the model"

    question = "Name three colours."
    ask = {"model": name, "messages": user(question), "max_tokens": 16, "temperature": 0.8, "seed": 7}
    options = ["--max-new-tokens", "16", "--temperature", "0.8", "--seed", "7"]
    expected = generate("--model", ARGS.model, question, *options)
    whole = client.chat.completions.create(**ask, n=2, logprobs=True, top_logprobs=3)
    first, second = whole.choices
    yield first.message.content == expected, f"openai: a seed gives what generate does: {expected!r}"
    yield second.message.content != expected, "openai: the second choice is another"
    spelled = bytes(byte for token in first.logprobs.content for byte in token.bytes)
    yield spelled.startswith(expected.encode()), "openai: the listed tokens spell the answer"

    with client.chat.completions.stream(**ask, n=2, stream_options={"include_usage": True}) as stream:
        snapshot = [event.snapshot for event in stream if event.type == "chunk"][-1]
    same = [choice.message.content for choice in snapshot.choices] == [expected, second.message.content]
    yield same and snapshot.usage == whole.usage, "openai: the stream adds up to the same choices and usage"

    stop = expected[len(expected) // 2 :][:5]
    cut = client.chat.completions.create(**ask, stop=[stop]).choices[0]
    is_cut = (cut.message.content, cut.finish_reason) == (expected[: expected.index(stop)], "stop")
    yield is_cut, f"openai: the stop string {stop!r} ends it"

    text = {"model": name, "prompt": "The capital of France is", "max_tokens": 4, "temperature": 0}
    plain = generate("--model", ARGS.model, "--plain", "true", text["prompt"], "--max-new-tokens", "4")
    yield client.completions.create(**text).choices[0].text == plain, f"openai: a completion is {plain!r}"

    refusals: list[tuple[Any, dict[str, Any], Any]] = [
        (openai.AuthenticationError, {}, client.with_options(api_key="another")),
        (openai.NotFoundError, {"model": "another"}, client),
        (openai.BadRequestError, {"presence_penalty": 1}, client),
        (openai.BadRequestError, {"max_tokens": 10**9}, client),
    ]
    for error, change, caller in refusals:
        try:
            caller.chat.completions.create(**{**ask, **change})
            yield False, f"openai: {change} is refused"
        except openai.APIStatusError as raised:
            yield isinstance(raised, error), f"openai: {type(raised).__name__}, {raised.code}"


def lm_eval(server: Server, scratch: Path, route: str, task: dict[str, Any], *words: str) -> list[Any]:
    """The samples of a task about the capitals. Its files are local, so nothing is downloaded."""
    folder = scratch / task["output_type"]
    folder.mkdir()
    rows = [{"country": country, "label": label} for label, country in enumerate(CAPITALS)]
    (folder / "rows.json").write_text(json.dumps(rows))
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(folder / "rows.json")}}}
    (folder / "task.yaml").write_text(json.dumps({"task": "capitals", "test_split": "test", **data, **task}))
    settings = f"model=real,base_url={server.url}/{route},num_concurrent=4,max_retries=1"
    settings += f",tokenizer={ARGS.model},tokenizer_backend=huggingface" if route == "completions" else ""
    command = [sys.executable, "-m", "lm_eval", "--model", "local-" + route.replace("/", "-")]
    command += ["--model_args", settings, "--tasks", "capitals", "--include_path", str(folder)]
    command += ["--log_samples", "--output_path", str(folder / "out"), *words]
    environment = {**os.environ, "OPENAI_API_KEY": KEY, "HF_HOME": str(folder)}
    subprocess.run(command, env=environment, stdout=sys.stderr, check=True)
    lines = next(folder.glob("out/*/samples_*.jsonl")).read_text().splitlines()
    return sorted(map(json.loads, lines), key=lambda sample: int(sample["doc_id"]))


def check_lm_eval(server: Server, scratch: Path) -> Claims:
    choice = {
        "output_type": "multiple_choice",
        "doc_to_text": "The capital of {{country}} is",
        "doc_to_choice": list(CAPITALS.values()),
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}],
    }
    right = sum(sample["acc"] for sample in lm_eval(server, scratch, "completions", choice, "--batch_size=4"))
    yield right == len(CAPITALS), f"lm-eval: log-likelihoods pick {right:.0f} of {len(CAPITALS)} capitals"

    question = "What is the capital of {}?"
    written = {
        "output_type": "generate_until",
        "doc_to_text": question.format("{{country}}"),
        "doc_to_target": "{{country}}",
        "generation_kwargs": {"until": ["."], "max_gen_toks": 12},
        "metric_list": [{"metric": "exact_match"}],
    }
    samples = lm_eval(server, scratch, "chat/completions", written, "--apply_chat_template")
    rows = [user(question.format(country)) for country in CAPITALS]
    answers = generate_all(scratch, rows, "--model", ARGS.model, "--max-new-tokens", "12")
    expected = [answer["completion"].split(".")[0] for answer in answers]
    found = [sample["resps"][0][0] for sample in samples]
    yield found == expected, f"lm-eval: its chats get what generate writes, such as {found[0]!r}"


def crowd_cases(scratch: Path, base: Path) -> list[tuple[dict[str, Any], str]]:
    """Requests, and what `temper generate` answers to each."""
    rows = [user(f"What is {number} times {number}? " * (1 + number % 3)) for number in range(32)]
    cases = []
    for name, adapter in [("tuned", ["--adapter", str(base / "adapter")]), ("base", [])]:
        for temperature in (0, 1):
            options = ["--temperature", str(temperature), "--max-new-tokens", "8", "--seed", "1"]
            for answer in generate_all(scratch, rows, "--model", base, *adapter, *options):
                # A file's prompts take their lines into their seeds, and a lone prompt its count of turns.
                request = {"model": name, "messages": rows[answer["line"] - 1], "seed": answer["line"] << 32}
                cases.append(({**request, "temperature": temperature, "max_tokens": 8}, answer["completion"]))
    return cases


def visit(server: Server, cases: list[tuple[dict[str, Any], str]], seed: int, count: int) -> list[str]:
    """One client's requests. Returns what became of each."""
    chance, outcomes = random.Random(seed), []
    connection = http.client.HTTPConnection(urllib.parse.urlsplit(server.url).netloc, timeout=300)

    def send(body: str) -> None:
        connection.request("POST", "/v1/chat/completions", body, {"Authorization": f"Bearer {KEY}"})

    for _ in range(count):
        (request, expected), dice = chance.choice(cases), chance.random()
        if dice < 0.1:
            is_streamed = dice < 0.05
            send(json.dumps({**request, "max_tokens": 100, "stream": is_streamed}))
            if is_streamed:
                with connection.getresponse() as reply:
                    reply.readline()
            connection.close()
            outcomes.append("left")
        elif dice < 0.2:
            faults: list[Any] = [{"messages": []}, {"max_tokens": 10**6}, {"logit_bias": {"1": 1}}, {"n": 0}]
            send(chance.choice(["{", *(json.dumps({**request, **fault}) for fault in faults)]))
            reply = connection.getresponse()
            is_refused = json.load(reply)["error"]["type"] == "invalid_request_error" and reply.status == 400
            outcomes.append("refused" if is_refused else "wrong")
        else:
            send(json.dumps({**request, "stream": dice < 0.6}))
            body = connection.getresponse().read()
            if dice < 0.6:
                events = [json.loads(line[6:]) for line in body.split(b"\n\n")[:-2]]
                found = "".join(event["choices"][0]["delta"]["content"] or "" for event in events)
            else:
                found = json.loads(body)["choices"][0]["message"]["content"]
            outcomes.append("right" if found == expected else "wrong")
    connection.close()
    return outcomes


def check_crowd(scratch: Path) -> Claims:
    base = ARGS.fixtures / "qwen3"
    cases, outcomes, memory = crowd_cases(scratch, base), collections.Counter[str](), []
    options = ["--model", base, "--adapter", base / "adapter", "--served-model-name", "tuned", "base"]
    # So small that requests wait for it, and that all its pages are soon in use.
    options += ["--cache-memory", "2"]
    with serving(*options) as server, ThreadPoolExecutor(CLIENTS) as pool:
        began, count = time.monotonic(), -(-ARGS.requests // (ROUNDS * CLIENTS))
        for first in range(0, ROUNDS * CLIENTS, CLIENTS):
            for each in pool.map(
                lambda seed: visit(server, cases, seed, count), range(first, first + CLIENTS)
            ):
                outcomes.update(each)
            memory.append(server.resident_mib())
        seconds = time.monotonic() - began
    tally = ", ".join(f"{number} {outcome}" for outcome, number in outcomes.most_common())
    yield set(outcomes) == {"right", "left", "refused"}, f"{CLIENTS} clients in {seconds:.0f} s: {tally}"
    # The first rounds reach the peak that the allocator then keeps.
    sizes = " ".join(f"{size:.1f}" for size in memory)
    yield memory[-1] <= 1.05 * memory[2], f"memory is flat, in MiB after each tenth: {sizes}"


def check(scratch: Path) -> Claims:
    if {"openai", "lm-eval"} & set(ARGS.only):
        with serving("--model", ARGS.model, "--served-model-name", "real") as server:
            yield from check_openai(server) if "openai" in ARGS.only else ()
            yield from check_lm_eval(server, scratch) if "lm-eval" in ARGS.only else ()
    if "crowd" in ARGS.only:
        yield from check_crowd(scratch)


def main() -> None:
    # No client may see the user's own key or endpoint, nor go through a proxy.
    for name in [name for name in os.environ if name.startswith("OPENAI_")]:
        del os.environ[name]
    os.environ.update(NO_PROXY="127.0.0.1", no_proxy="127.0.0.1")
    claims = []
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_CACHE_HOME"] = scratch
        for claim in check(Path(scratch)):
            # Shown if a later step raises.
            print(*claim, file=sys.stderr)
            claims.append(claim)
    print(json.dumps(claims))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for option in ("--temper", "--model", "--fixtures"):
        parser.add_argument(option, type=Path, required=True)
    parser.add_argument("--requests", type=int, required=True)
    parser.add_argument("--only", nargs="+", required=True)
    ARGS = parser.parse_args()
    main()
