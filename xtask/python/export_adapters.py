"""Takes adapters on the embedding and the head, and new tokens, to PEFT, transformers and llama.cpp."""

import json
import warnings
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

import peer
from export_tools import FIXTURES, Claims, Tools, distance, run

CHATS = FIXTURES / "chats.jsonl"
NEW = "--add-tokens capital France"
NORMS = "input_layernorm post_attention_layernorm norm"
PROMPT = "What is the capital of France, and the opposite of hot?"
# A fixture, and the options of its adapter.
CASES = [
    ("llama", "--lora-target-modules v_proj embed_tokens lm_head"),
    ("llama", NEW),
    ("llama", f"--lora-modules-to-save lm_head {NEW}"),
    ("llama", "--lora-layers-to-transform 1 --lora-exclude-modules o_proj"),
    ("llama", f"--adapter {FIXTURES}/adapters/saved-grown"),
    ("qwen2", "--lora-target-modules v_proj embed_tokens"),
    ("qwen2", "--lora-target-modules v_proj lm_head --ensure-weight-tying"),
    ("qwen2", f"--lora-modules-to-save embed_tokens k_proj {NORMS}"),
    ("qwen2", f"--lora-modules-to-save lm_head --ensure-weight-tying {NEW}"),
    ("qwen2", NEW),
    ("qwen2", f"--adapter {FIXTURES}/adapters/saved-rows"),
    ("qwen3_5", f"--lora-modules-to-save embed_tokens lm_head norm {NEW}"),
    ("qwen3_moe", "--lora-modules-to-save gate --lora-layers-to-transform 0 1"),
]
TOKEN = "<|verdict|>"


def train(tools: Tools, *options: object) -> Path:
    out = tools.folder() / "run"
    run(tools.temper, "train", "--device", "cpu", "--quantization", "none", "--output-dir", out, *options)
    return out / "adapter"


def in_peft(
    model: str | Path, adapter: Path, loader: Any = transformers.AutoModelForCausalLM
) -> tuple[Any, Any]:
    """As the manual shows. PEFT only warns of a tensor that it misses."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(adapter)
    base = loader.from_pretrained(model, dtype=torch.float32)
    if len(tokenizer) > base.get_input_embeddings().num_embeddings:
        base.resize_token_embeddings(len(tokenizer))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*missing adapter keys.*")
        return peft.PeftModel.from_pretrained(base, adapter).eval(), tokenizer


def merged(tools: Tools, adapter: Path, *options: str) -> tuple[Any, Any]:
    folder = tools.export("--adapter", adapter, *options)["output_dir"]
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return model.eval(), transformers.AutoTokenizer.from_pretrained(folder)


def check_fixtures(tools: Tools) -> Claims:
    for name, options in CASES:
        steps = "--max-steps 4 --learning-rate 0.01 --dtype f32"
        adapter = train(tools, "--model", FIXTURES / name, "--dataset", CHATS, *f"{steps} {options}".split())
        expected, (model, tokenizer) = (
            tools.loss("--adapter", adapter, "--dataset", CHATS),
            in_peft(FIXTURES / name, adapter),
        )
        loaded = {"PEFT": (model, tokenizer), "merged": merged(tools, adapter, "--dtype", "f32")}
        if name == "qwen3_5":
            loaded["multimodal"] = in_peft(FIXTURES / name, adapter, transformers.AutoModelForImageTextToText)
        title = f"{name} {options.replace(str(FIXTURES) + '/', '')}"
        for where, own in loaded.items():
            error = abs(peer.mean_loss(*own, str(CHATS), "cpu")["loss"] / expected - 1)
            yield error < 1e-5, f"{title}: {where}'s loss differs by {error:.0e}"
        if name not in ("llama", "qwen2"):
            continue
        logits = model(input_ids=torch.tensor([tokenizer.encode(PROMPT)])).logits[0, -1]
        files: dict[str, list[Any]] = {"GGUF": [tools.gguf("--adapter", adapter), PROMPT]}
        if (name, options) == CASES[0]:
            alone = tools.gguf("--adapter", adapter, "--adapter-only")
            files["GGUF LoRA"] = [tools.gguf("--model", FIXTURES / name), PROMPT, "--lora", alone]
        for where, words in files.items():
            error = distance(tools.last_logits(*words), logits)
            yield error < 0.01, f"{title}: llama.cpp's logits from the {where} differ by {error:.0e}"


def verdict(number: int) -> list[dict[str, str]]:
    answer = f"{number} is a number. {TOKEN} {'long' if number > 99 else 'short'}"
    return [{"role": "user", "content": f"Judge {number}."}, {"role": "assistant", "content": answer}]


def check_new_token(tools: Tools, model: str) -> Claims:
    """A real model learns a token that its embedding has no row for, and every program answers with it."""
    numbers = [number * 37 % 90 + 10 if number % 2 else number * 53 % 900 + 100 for number in range(124)]
    rows = tools.folder() / "rows.jsonl"
    rows.write_text("".join(json.dumps({"messages": verdict(number)}) + "\n" for number in numbers[4:]))
    steps = "--max-steps 30 --per-device-train-batch-size 4 --learning-rate 0.001"
    adapter = train(tools, "--model", model, "--dataset", rows, "--add-tokens", TOKEN, *steps.split())
    auto = peft.AutoPeftModelForCausalLM.from_pretrained(adapter, dtype=torch.float32).eval()
    loaded = {
        "PEFT": (auto, transformers.AutoTokenizer.from_pretrained(adapter)),
        "merged": merged(tools, adapter),
    }
    file = tools.gguf("--adapter", adapter)
    chat = ["--jinja", "--conversation", "--single-turn", "--no-display-prompt", "--temp", 0, "-n", 24]
    for question, answer in map(verdict, numbers[:4]):
        asked = [
            "--adapter",
            adapter,
            "--device",
            "cpu",
            "--max-completion-length",
            24,
            "--prompt",
            question["content"],
        ]
        answers = {"temper": run(tools.temper, "generate", *asked).stdout}
        for where, (network, tokenizer) in loaded.items():
            ids = tokenizer.apply_chat_template([question], add_generation_prompt=True, return_tensors="pt")
            new = network.generate(**ids, max_new_tokens=24, do_sample=False)[0, ids["input_ids"].shape[1] :]
            has_token = tokenizer.convert_tokens_to_ids(TOKEN) in new.tolist()
            answers[where] = (
                tokenizer.decode(new, skip_special_tokens=True) if has_token else "(no new token)"
            )
        said = tools.llama("completion", "-m", file, "-p", question["content"], *chat).stdout
        answers["llama.cpp"] = said.replace("[end of text]", "")
        wrong = {where: own for where, own in answers.items() if own.strip() != answer["content"]}
        yield (
            not wrong,
            f"{', '.join(answers)} answer {answer['content']!r}" + (f", but {wrong}" if wrong else ""),
        )
