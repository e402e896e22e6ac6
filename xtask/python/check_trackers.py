#!/usr/bin/env python3
"""Reports a run to a real MLflow server on loopback that goes away meanwhile, and to the W&B client offline.

Prints a JSON list of `[holds, claim]`. Its arguments are the program and the fixtures' folder.
"""

import contextlib
import importlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

Claims = Iterator[tuple[bool, str]]
PATIENCE_S = 180


def wait_for(holds: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + PATIENCE_S
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError, KeyError):
            if holds():
                return
        time.sleep(0.2)
    raise SystemExit(f"error: waited in vain for {what}")


class Mlflow:
    def __init__(self, folder: Path) -> None:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]
        self.folder, self.url = folder, f"http://127.0.0.1:{self.port}"

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        command = f"-m mlflow server --host 127.0.0.1 --port {self.port} --workers 1"
        command += " --backend-store-uri sqlite:///db"
        quiet = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
        with (self.folder / "server.log").open("a") as log:
            server = subprocess.Popen(
                [sys.executable, *command.split()],
                cwd=self.folder,
                env=os.environ | quiet,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        try:
            wait_for(lambda: self.ask("mlflow/experiments/get?experiment_id=0"), "MLflow's server")
            yield
        finally:
            os.killpg(server.pid, signal.SIGKILL)
            server.wait()

    def ask(self, call: str, body: Any = None) -> Any:
        data = body and json.dumps(body).encode()
        request = urllib.request.Request(
            f"{self.url}/api/2.0/{call}", data, {"content-type": "application/json"}
        )
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as answer:
            return json.load(answer)

    def runs(self) -> Any:
        found = self.ask("mlflow/experiments/get-by-name?experiment_name=my%20runs")["experiment"]
        return self.ask("mlflow/runs/search", {"experiment_ids": [found["experiment_id"]]})["runs"]

    def series(self, key: str) -> list[tuple[int, float]]:
        call = f"mlflow/metrics/get-history?run_id={self.runs()[0]['info']['run_id']}&metric_key={key}"
        return sorted((int(own.get("step", 0)), own["value"]) for own in self.ask(call).get("metrics", []))


def offline_history(file: Path) -> list[dict[str, Any]]:
    """The rows of a record that `wandb sync` would upload: LevelDB's log, of protobuf messages."""
    messages = importlib.import_module("wandb.proto.wandb_internal_pb2")
    data, at, whole, rows = file.read_bytes(), 7, b"", []
    while at + 7 <= len(data):
        length, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        whole, at = whole + data[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4) and at <= len(data):
            items, whole = messages.Record.FromString(whole).history.item, b""
            rows.append({own.key or "/".join(own.nested_key): json.loads(own.value_json) for own in items})
        if -at % 32768 < 7:
            at += -at % 32768
    return [row for row in rows if row]


def check(temper: str, fixtures: Path, folder: Path) -> Claims:
    server, out = Mlflow(folder), folder / "out"
    variables = {name: own for name, own in os.environ.items() if not name.startswith(("MLFLOW_", "WANDB_"))}
    variables |= {
        "MLFLOW_TRACKING_URI": server.url,
        "MLFLOW_EXPERIMENT_NAME": "my runs",
        "NO_PROXY": "127.0.0.1",
    }
    variables |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    variables |= {f"WANDB_{own}_DIR": str(folder / own) for own in ("CACHE", "CONFIG", "DATA")}
    options = """--model qwen3 --dataset chats.jsonl --device cpu --eval-split 4 --eval-steps 50
        --save-steps 50 --score f1 --max-completion-length 4 --lr-scheduler-type constant
        --report-to mlflow wandb --run-name trial --max-steps 1000000"""

    def logged(key: str) -> list[tuple[int, float]]:
        lines = (out / "metrics.jsonl").read_text().split("\n")[:-1]
        return [(own["step"], own[key]) for own in map(json.loads, lines) if key in own]

    @contextlib.contextmanager
    def training(more: str = "") -> Iterator["subprocess.Popen[bytes]"]:
        paths = ["--python", sys.executable, "--output-dir", str(out)]
        with (folder / "temper.log").open("a") as log:
            command = [temper, "train", *options.split(), *paths, *more.split()]
            process = subprocess.Popen(command, cwd=fixtures, env=variables, stdout=log, stderr=log)
        try:
            yield process
        finally:
            process.kill()
            process.wait()

    with contextlib.ExitStack() as first:
        with server.running():
            process = first.enter_context(training())
            wait_for(lambda: len(server.series("loss")) > 20, "the first steps")
        before = len(logged("loss"))
        wait_for(lambda: "will catch up" in (folder / "temper.log").read_text(), "a warning")
        wait_for(lambda: len(logged("loss")) > before + 20, "steps while the server is down")
        # The rest of the outage would only add steps.
        process.send_signal(signal.SIGSTOP)
        with server.running():
            process.send_signal(signal.SIGCONT)
            wait_for(lambda: len(server.series("loss")) > before + 20, "the tracker to catch up")
            process.terminate()
            process.wait(PATIENCE_S)
            status = server.runs()[0]["info"]["status"]
            yield status == "KILLED", f"MLflow caught up after an outage, and a stopped run is {status}"
            steps, patience = len(logged("loss")), len(logged("eval_loss")) + 1
            # No evaluation is that much better, so the run ends after a few more.
            with training(f"--early-stopping-patience {patience} --early-stopping-threshold 100") as process:
                code, more = process.wait(PATIENCE_S), len(logged("loss")) - steps
                yield code == 0 and more > 0, f"the run resumes after step {steps}, and takes {more} more"
            runs = server.runs()
            info, params = runs[0]["info"], {own["key"]: own["value"] for own in runs[0]["data"]["params"]}
            found = (len(runs), info["run_name"], info["status"], params["lora_r"])
            yield found == (1, "trial", "FINISHED", "16"), f"MLflow's runs, name, status and rank: {found}"
            for key in ("loss", "eval_loss", "eval_scores/f1"):
                yield server.series(key) == logged(key), f"MLflow has each of {len(logged(key))} {key} once"
            path = info["artifact_uri"].removeprefix("mlflow-artifacts:/")
            table = server.ask(f"mlflow-artifacts/artifacts/{path}/sample_answers.json")
            yield len(table["data"]) == 6, "MLflow has the sample answers before and after"

    files = sorted(out.glob("wandb/offline-run-*/*.wandb"))
    rows = [row for file in files for row in offline_history(file)]
    yield len(files) == 2 and files[0].name == files[1].name, "W&B has two parts under one id"
    for theirs, key in (
        ("train/loss", "loss"),
        ("eval/loss", "eval_loss"),
        ("eval/scores/f1", "eval_scores/f1"),
    ):
        series = [(row["train/global_step"], row[theirs]) for row in rows if theirs in row]
        yield series == logged(key), f"W&B has each of {len(series)} {theirs} once"
    yield any(out.glob("wandb/offline-run-*/files/media/table/*")), "W&B has the sample answers"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(list(check(sys.argv[1], Path(sys.argv[2]), Path(scratch)))))
