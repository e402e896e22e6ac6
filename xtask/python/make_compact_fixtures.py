#!/usr/bin/env python3
"""Adds the families whose one folder holds all: a checkpoint as published, an adapter, and `cases.json`.

Everything is seeded. Run it through `cargo xtask fixtures`, or by itself with the names of some folders.
"""

import argparse
import contextlib
import json
import shutil
from pathlib import Path
from typing import Any

import bitsandbytes.functional as bnb
import datasets
import torch
import transformers
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import make_family_fixtures as families
import make_fixtures as base
from family_settings import FAMILIES, Family, wrap

# The text model alone, with the weights that temper computes with, for the Python stack to train.
STAND_IN = "stand-in"
BLOCK = 64


def on_grid(shape: torch.Size, largest: float) -> torch.Tensor:
    """Weights that bitsandbytes and temper quantise alike, so that no second checkpoint is needed for NF4.

    They differ only in how they round a scale that lies between two levels. Here the blocks have two scales,
    and so each is at an end of the range.
    """
    steps = torch.randint(-7, 8, (shape.numel() // BLOCK, BLOCK)).float()
    steps.scatter_(1, torch.randint(BLOCK, (len(steps), 1)), 8.0)
    steps[1::2] *= -0.75
    return steps.reshape(shape) * largest / 8


@torch.no_grad()
def randomize(model: Any) -> None:
    zero_centred = model.config.model_type.startswith("gemma3")
    for name, parameter in [*model.named_parameters(), *model.named_buffers()]:
        if "inv_freq" in name or "embed_scale" in name:
            continue
        # A tied head would otherwise predict little but the token that it was given.
        if "embed_tokens" in name:
            parameter.copy_(on_grid(parameter.shape, 1 / 32))
        elif name.endswith(("model.norm.weight", "embedding_norm.weight")):
            parameter.uniform_(5.0, 11.0)
        # As in the published models, this takes the place of a scale on the scores.
        elif "k_norm" in name and model.config.model_type.startswith("gemma4"):
            parameter.uniform_(0.1, 0.3)
        elif "norm" in name or name.endswith(("scale", "scalar")):
            parameter.uniform_(0.5, 1.5).sub_(float(zero_centred))
        elif name.endswith(("bias", "sinks", "conv.weight")):
            parameter.normal_(std=0.3 if name.endswith("bias") else 1.0)
        else:
            parameter.copy_(on_grid(parameter.shape, 0.25))


def through_nf4(stack: torch.Tensor) -> torch.Tensor:
    """transformers leaves experts dense, and temper quantises each."""
    packed = [bnb.quantize_4bit(own.float(), compress_statistics=True, quant_type="nf4") for own in stack]
    for _, state in packed:
        state.shape = torch.Size([stack[0].numel() // BLOCK, BLOCK])
    return torch.stack([bnb.dequantize_4bit(*own) for own in packed]).reshape(stack.shape)


def store_as_mxfp4(folder: str) -> None:
    """Replaces the experts with random codes, and the stand-in's with what transformers decodes those to."""
    stored, decoded = families.read_tensors(folder), families.read_tensors(STAND_IN)
    for name in [name for name, tensor in stored.items() if tensor.ndim == 3]:
        experts, inputs, outputs = stored.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(121, 124, blocks.shape[:-1], dtype=torch.uint8)
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        decoded[name] = convert_moe_packed_tensors(blocks, scales)
    families.write_tensors(folder, stored)
    families.write_tensors(STAND_IN, decoded)
    config = json.loads(Path(folder, "config.json").read_text())
    base.write_json(Path(folder, "config.json"), config | {"quantization_config": {"quant_method": "mxfp4"}})


def save(folder: str, family: Family) -> None:
    config = transformers.AutoConfig.for_model(family.model_type, **(families.COMMON | family.settings))
    model = transformers.AutoModelForCausalLM.from_config(config)
    randomize(model)
    model.to(torch.bfloat16).save_pretrained(STAND_IN)
    (wrap(model, family.wrapper) if family.wrapper else model).save_pretrained(folder)
    Path(folder, "generation_config.json").unlink()
    families.write_tensors(
        folder, families.read_tensors(folder) | dict.fromkeys(family.unused, torch.ones(1))
    )
    if folder.endswith("mxfp4"):
        store_as_mxfp4(folder)
    families.copy_tokenizer(folder)
    families.copy_tokenizer(STAND_IN)


def save_telling(folder: str, family: Family) -> dict[str, Any]:
    """Tries seeds until the model has a greedy answer that tests something, and returns that."""
    for seed in range(8):
        transformers.set_seed(seed)
        for old in (folder, STAND_IN):
            shutil.rmtree(old, ignore_errors=True)
        save(folder, family)
        families.save_adapter(Path(STAND_IN, "adapter"), STAND_IN, family.adapter)
        with contextlib.suppress(SystemExit):
            return dict(base.continue_greedily(STAND_IN))
    raise SystemExit(f"error: {folder}: no seed gives a telling greedy answer")


def write(folder: str, family: Family) -> None:
    greedy, adapter = save_telling(folder, family), f"{STAND_IN}/adapter"
    # temper generates no further than LongRoPE's short context.
    cases = [families.case(STAND_IN, adapter, "none") | {"greedy": None if "long" in folder else greedy}]

    tensors = families.read_tensors(STAND_IN)
    for name in [name for name in tensors if name.endswith("_proj") and not folder.endswith("mxfp4")]:
        order = (0, 2, 1) if family.model_type == "gpt_oss" else (0, 1, 2)
        tensors[name] = through_nf4(tensors[name].permute(order).contiguous()).permute(order).contiguous()
    families.write_tensors(STAND_IN, tensors)
    cases.append(families.case(STAND_IN, adapter, "nf4"))

    shutil.move(adapter, folder)
    shutil.rmtree(STAND_IN)
    settings = Path(folder, "adapter/adapter_config.json")
    settings.write_text(settings.read_text().replace(STAND_IN, folder))
    lines = ",\n".join(json.dumps(case).replace(STAND_IN, folder) for case in cases)
    Path(folder, "cases.json").write_text(f'{{"cases": [\n{lines}\n]}}\n')


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="*", default=list(FAMILIES))
    datasets.disable_progress_bars()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    torch.compiler.set_stance("force_eager")
    with contextlib.chdir(base.CRATES / "test-support/fixtures"):
        for name in parser.parse_args().folders:
            write(name, FAMILIES[name])
