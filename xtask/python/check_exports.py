#!/usr/bin/env python3
"""Loads temper's exports in transformers and in llama.cpp.

Prints a JSON list of `[holds, claim]`. Run it through `cargo xtask export`.
"""

import argparse
import itertools
import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import peft
import safetensors.torch
import torch
import transformers

import export_adapters
import export_gguf
import export_ollama
import family_settings
import peer
from export_tools import FIXTURES, MIXED_TEXT, Claims, Gguf, Tools

CHATS = FIXTURES / "chats.jsonl"
TEXT, MULTIMODAL = transformers.AutoModelForCausalLM, transformers.AutoModelForImageTextToText
FAMILIES = [
    "llama",
    "mistral",
    "mistral-bin",
    "qwen2",
    "qwen2-yarn",
    "qwen3",
    "qwen3_moe",
    "qwen3_5",
    "qwen3_5_moe",
    *family_settings.FAMILIES,
]
VARIANTS = {
    "dora": "qwen2",
    "patterns": "qwen2",
    "tied-tokens": "qwen2",
    "tokens": "llama",
    "experts": "qwen3_5_moe",
}
FORMS = ["nf4", "gguf --gguf-type q8_0", "gguf --gguf-type q4_k_m"]
ROLES = {f"self_attn.{own[0]}": f"attn_{own}" for own in ("q", "k", "v", "output")}
ROLES |= {f"mlp.{own}": f"ffn_{own}" for own in ("gate", "up", "down")}
PERPLEXITY_CHUNKS = 6
ANSWER_TOKENS = 48


def load(folder: str | Path, loader: Any = TEXT) -> Any:
    """In f32, and only if every tensor that the class has is there."""
    model, report = loader.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    if report["missing_keys"] or report["mismatched_keys"]:
        raise SystemExit(f"error: {folder}: {report}")
    for module in model.modules():
        # bitsandbytes' kernel for these processors takes only some shapes.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    return model


def loss(model: Any, folder: str | Path, chats: Path = CHATS) -> float:
    tokenizer = transformers.AutoTokenizer.from_pretrained(str(folder))
    return peer.mean_loss(model.eval(), tokenizer, str(chats), "cpu")["loss"]


def near(found: float, expected: float, limit: float, what: str) -> tuple[bool, str]:
    error = found / expected - 1
    return abs(error) < limit, f"{what}: {found:.4f} against {expected:.4f} ({error:+.2%})"


def check_transformers(tools: Tools) -> Claims:
    cases = [(name, f"{name}/adapter") for name in FAMILIES]
    for name, adapter in cases + [(name, f"variants/{variant}") for variant, name in VARIANTS.items()]:
        options = ["--model", FIXTURES / name, "--adapter", FIXTURES / adapter]
        loader = MULTIMODAL if "vision_config" in (FIXTURES / name / "config.json").read_text() else TEXT
        own = (FIXTURES / adapter / "adapter_config.json").read_text()
        # Those adapters were made on the text model alone, which transformers does not load from a wrapper.
        if name not in family_settings.TOWERS:
            adapted = peft.PeftModel.from_pretrained(
                load(FIXTURES / name, loader if "language_model" in own else TEXT), options[3]
            )
            merged = tools.export(*options)["output_dir"]
            found = loss(load(merged, loader), merged)
            yield near(found, loss(adapted, FIXTURES / name), 0.01, f"{adapter}, merged, and PEFT's loss")

        options += ["--quantization", "nf4"]
        expected = tools.loss(*options, "--dataset", CHATS)
        merged = tools.export(*options)["output_dir"]
        yield near(
            loss(load(merged, loader), merged), expected, 0.01, f"{adapter} on NF4, merged, and its own loss"
        )

        # Quantising again has a cost of its own, which temper must report as transformers finds it.
        report = tools.export(
            *options, "--format", "nf4", "--dataset", CHATS, "--dtype", "f32", "--min-kept", 0
        )
        found = loss(load(report["output_dir"], loader), report["output_dir"])
        what = f"{adapter} as NF4 costs {found / expected - 1:+.2%}; its loss, and the one reported"
        yield near(found, report["output_drift"]["loss"], 1e-4, what)


def decode_into(tools: Tools, gguf: Path, folder: Path) -> None:
    """Gives the Llama in `folder` the matrices that llama.cpp decodes from `gguf`."""
    decoded, path = Gguf(tools.quantize(gguf, "F32")), folder / "model.safetensors"
    weights, config = safetensors.torch.load_file(path), transformers.AutoConfig.from_pretrained(folder)
    names = {"model.embed_tokens.weight": "token_embd.weight"}
    for layer, (own, role) in itertools.product(range(config.num_hidden_layers), ROLES.items()):
        names[f"model.layers.{layer}.{own}_proj.weight"] = f"blk.{layer}.{role}.weight"
    for name, role in names.items():
        values, (rows, columns) = decoded.tensor(role), weights[name].shape
        if "q_proj" in name or "k_proj" in name:
            values = values.view(-1, config.head_dim // 2, 2, columns).transpose(1, 2)
        weights[name] = values.reshape(rows, columns)
    safetensors.torch.save_file({name: values.clone() for name, values in weights.items()}, path)


def check_bases(tools: Tools, adapter: Path, chats: Path) -> Claims:
    """In each quantised form, the default must keep the adapter's loss on text that it has not seen."""
    options = ["--adapter", adapter]
    expected, folder = tools.loss(*options, "--dataset", chats), Path(tools.export(*options)["output_dir"])

    for form in FORMS:
        report = tools.export(*options, "--format", *form.split())
        if "gguf" in form:
            decode_into(tools, Path(report["files"][0]), folder)
        model = folder if "gguf" in form else report["output_dir"]
        found = tools.loss("--model", model, "--quantization", "none", "--dataset", chats)
        shutil.rmtree(report["output_dir"])
        yield near(found, expected, 0.01, f"{form}, from the {report['base']} base, and the adapter's loss")


def check_answers(tools: Tools, adapter: Path, chats: Path) -> Claims:
    rows = [json.loads(line)["messages"] for line in chats.read_text().splitlines()]
    merged, f16 = tools.export("--adapter", adapter)["output_dir"], tools.gguf("--adapter", adapter)
    model, tokenizer = load(merged), transformers.AutoTokenizer.from_pretrained(merged)
    own, nf4 = (
        tools.loss("--adapter", adapter, "--dataset", chats),
        tools.export("--adapter", adapter, "--format", "nf4")["output_dir"],
    )
    yield near(loss(model, merged, chats), own, 0.01, "merged, in transformers, and the adapter's loss")
    found, in_temper = loss(load(nf4), nf4, chats), tools.loss("--model", nf4, "--dataset", chats)
    yield near(found, in_temper, 0.01, f"NF4 costs {found / own - 1:+.2%}; its loss, and temper's of it")
    expected = tokenizer.encode(MIXED_TEXT)
    yield tools.tokens(f16, MIXED_TEXT) == expected, f"the same {len(expected)} tokens of mixed scripts"
    for question in (rows[0][0]["content"], rows[1][0]["content"], "What is the capital of France?"):
        ids = tokenizer.apply_chat_template(
            [{"role": "user", "content": question}], add_generation_prompt=True, return_tensors="pt"
        )
        new = model.generate(**ids, do_sample=False, max_new_tokens=ANSWER_TOKENS)[
            0, ids["input_ids"].shape[1] :
        ]
        answer = tokenizer.decode(new, skip_special_tokens=True).strip()
        # llama.cpp applies the file's own template, and stops at the file's own stop token.
        chat = ["--jinja", "--conversation", "--single-turn", "--no-display-prompt", "--temp", 0]
        said = tools.llama("completion", "-m", f16, "-p", question, "-n", ANSWER_TOKENS, *chat).stdout
        is_same = said.replace("[end of text]", "").strip() == answer
        yield (
            is_same,
            f"the same greedy answer of {len(new)} tokens" + ("" if is_same else f": {said!r}, {answer!r}"),
        )

    text = tools.text_file("\n\n".join(turn["content"] for row in rows for turn in row))
    for kind in ("Q8_0", "Q4_K_M"):
        files = tools.gguf("--adapter", adapter, "--gguf-type", kind), tools.quantize(f16, kind)
        ours, theirs = (tools.perplexity(file, text, PERPLEXITY_CHUNKS) for file in files)
        yield ours < 1.01 * theirs, f"{kind}'s perplexity is {ours:.4f}, and llama-quantize's {theirs:.4f}"
    if tools.ollama:
        yield from export_ollama.check(
            tools.ollama, f16.parent, tools.folder(), tokenizer, (question, answer)
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("temper", type=Path)
    parser.add_argument("parts", nargs="*")
    parser.add_argument("--llama-cpp", type=Path)
    parser.add_argument("--ollama", type=Path)
    parser.add_argument("--adapter", type=Path, help="one that was trained on a real model in NF4")
    parser.add_argument("--model", help="a real one")
    parser.add_argument("--chats", type=Path, help="held-out ones for it")
    args = parser.parse_args()
    transformers.set_seed(0)
    transformers.logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    with tempfile.TemporaryDirectory() as scratch:
        tools = Tools(args.temper, args.llama_cpp, Path(scratch), args.ollama)
        checks = {
            "transformers": check_transformers(tools),
            "families": export_gguf.check_families(tools),
            "tokenizers": export_gguf.check_tokenizers(tools),
            "adapters": export_adapters.check_fixtures(tools),
            "newtoken": export_adapters.check_new_token(tools, args.model),
            "bases": check_bases(tools, args.adapter, args.chats),
            "answers": check_answers(tools, args.adapter, args.chats),
        }
        print(json.dumps([claim for part in args.parts for claim in checks[part]]))
