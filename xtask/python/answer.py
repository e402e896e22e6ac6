#!/usr/bin/env python3
"""Prints, as JSON, each model's greedy answers to some prompts, and whether each ended by itself.

A folder is loaded as a user would load it, and nothing tells it where to stop. An adapter goes over its
base in NF4, as it was trained. Run this through `cargo xtask journey`.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import peft
import torch
import transformers


def load(folder: Path) -> Any:
    is_adapter = (folder / "adapter_config.json").exists()
    # Most processors are slow in bf16.
    options: dict[str, Any] = {"dtype": torch.float32, "device_map": "cpu"}
    if is_adapter:
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
        )
    weights = peft.PeftConfig.from_pretrained(folder).base_model_name_or_path if is_adapter else folder
    model = transformers.AutoModelForCausalLM.from_pretrained(weights, **options)
    for module in model.modules():
        # bitsandbytes' own kernel for these processors takes only some shapes.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
            module.compute_dtype = torch.float32
    return peft.PeftModel.from_pretrained(model, folder) if is_adapter else model


def answers(folder: Path, prompts: list[str], limit: int) -> list[dict[str, Any]]:
    model, tokenizer = load(folder), transformers.AutoTokenizer.from_pretrained(folder, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    batch = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    stops = torch.tensor(model.generation_config.eos_token_id)
    written = model.generate(
        **batch, do_sample=False, max_new_tokens=limit, pad_token_id=tokenizer.pad_token_id
    )
    return [
        {
            "text": tokenizer.decode(row, skip_special_tokens=True),
            "stopped": bool(torch.isin(row, stops).any()),
        }
        for row in written[:, batch["input_ids"].shape[1] :]
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", type=Path, help="a JSON list")
    parser.add_argument("limit", type=int, help="the most tokens in an answer")
    parser.add_argument("models", type=Path, nargs="+")
    args = parser.parse_args()
    prompts = json.loads(args.prompts.read_text())
    print(json.dumps([answers(folder, prompts, args.limit) for folder in args.models]))
