"""PyTorch's and PEFT's side of the GPU bundle. It needs neither TRL nor bitsandbytes.

    echo 'JSON of its arguments' | gpu_peer.py FUNCTION

Each call is a process of its own, so that it leaves the device's memory free for temper.
"""

import contextlib
import json
import os
import shutil
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

os.environ.update(HF_HUB_OFFLINE="1", TRANSFORMERS_VERBOSITY="error", HF_HUB_DISABLE_PROGRESS_BARS="1")

import torch

# Products need PyTorch alone. The rest take seconds to import, which pass before the arguments come.
if sys.argv[1:] != ["matmuls"]:
    import peft
    import transformers

DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}


def seconds(work: Callable[[], object], device: str) -> float:
    start = time.perf_counter()
    work()
    if device != "cpu":
        torch.cuda.synchronize(device)
    return time.perf_counter() - start


def matmuls(shapes: list[list[int]], device: str, dtype: str) -> list[float]:
    """The TFLOP/s of each `[rows, inputs] @ [outputs, inputs].T`."""

    def rate(rows: int, inputs: int, outputs: int) -> float:
        x, weight = (torch.randn(n, inputs, device=device, dtype=DTYPES[dtype]) for n in (rows, outputs))

        def mean(count: int) -> float:
            return seconds(lambda: sum((x @ weight.T).dim() for _ in range(count)), device) / count

        mean(1)
        count = max(1, min(1000, int(0.1 / mean(1))))
        return 2 * rows * inputs * outputs / min(mean(count), mean(count)) / 1e12

    return [rate(*shape) for shape in shapes]


def random_model(config: dict[str, Any], dtype: str, device: str) -> Any:
    torch.manual_seed(0)
    with torch.device(device):
        settings = transformers.AutoConfig.for_model(**config)
        return transformers.AutoModelForCausalLM.from_config(settings, dtype=DTYPES[dtype])


def with_adapter(model: Any) -> Any:
    settings = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    return peft.get_peft_model(model, settings)


def make_model(config: dict[str, Any], tokenizer: str, folder: str) -> None:
    """Saves a random model, and an adapter whose B is not zero, so that A has a gradient from the start."""
    model = random_model(config, "bf16", "cpu")
    model.save_pretrained(folder)
    shutil.copytree(tokenizer, folder, dirs_exist_ok=True)
    adapted = with_adapter(model)
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.02)
    adapted.save_pretrained(Path(folder) / "adapter")


def train(
    folder: str, dataset: str, steps: int, batch: int, rate: float, device: str
) -> list[dict[str, float]]:
    """Each step's loss and gradient norm in f32, over the last turn of each chat, in the file's order."""
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    base = transformers.AutoModelForCausalLM.from_pretrained(folder).to(device, torch.float32)
    model = peft.PeftModel.from_pretrained(base, Path(folder) / "adapter", is_trainable=True)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, lr=rate, weight_decay=0.0)
    chats = [json.loads(line)["messages"] for line in Path(dataset).read_text().splitlines()]

    def encode(chat: list[dict[str, str]], prompt: bool) -> Any:
        return tokenizer.encode(
            tokenizer.apply_chat_template(chat, add_generation_prompt=prompt, tokenize=False),
            add_special_tokens=False,
        )

    log = []
    for step in range(steps):
        losses = []
        for chat in chats[step * batch : (step + 1) * batch]:
            start, ids = len(encode(chat[:-1], True)), torch.tensor(encode(chat, False), device=device)
            logits = model(input_ids=ids[None]).logits[0, start - 1 : -1]
            losses.append(torch.nn.functional.cross_entropy(logits, ids[start:], reduction="none"))
        loss = torch.cat(losses).mean()
        loss.backward()
        log.append({"loss": loss.item(), "grad_norm": torch.nn.utils.clip_grad_norm_(parameters, 1.0).item()})
        optimizer.step()
        optimizer.zero_grad()
    return log


def bench(config: dict[str, Any], length: int, steps: int, device: str, dtype: str) -> dict[str, Any] | None:
    """LoRA over unquantised weights, without recomputation, under autocast as in transformers' Trainer.

    A step has four sequences, or as many as fit. If none does, there is no result.
    """
    try:
        model = random_model(config, dtype, device)
        # PEFT would draw the adapter's values on the CPU.
        with torch.device(device):
            model = with_adapter(model).train()
    except torch.OutOfMemoryError:
        return None
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, lr=2e-4, fused=True)

    def step(batch: int) -> None:
        optimizer.zero_grad()
        ids = torch.randint(config["vocab_size"], (batch, length), device=device)
        with torch.autocast(torch.device(device).type, DTYPES[dtype], enabled=dtype != "f32"):
            loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()

    for batch in (4, 2, 1):
        with contextlib.suppress(torch.OutOfMemoryError):
            times = [seconds(partial(step, batch), device) for _ in range(steps + 1)][1:]
            return {
                "batch": batch,
                "tokens_per_s": batch * length / statistics.median(times),
                "step_s": times,
                "peak_memory_bytes": None if device == "cpu" else torch.cuda.max_memory_reserved(device),
            }
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
    return None


if __name__ == "__main__":
    functions: list[Callable[..., object]] = [matmuls, make_model, train, bench]
    chosen = {function.__name__: function for function in functions}[sys.argv[1]]
    print(json.dumps(chosen(**json.load(sys.stdin))))
