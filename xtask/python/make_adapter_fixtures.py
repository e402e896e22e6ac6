#!/usr/bin/env python3
"""Adds adapters on the embedding and the head, whole modules, new tokens and FP8 checkpoints to the fixtures.

Everything is seeded. Run it through `cargo xtask fixtures`.
"""

import contextlib
import io
import json
import shutil
import tempfile
import types
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import datasets
import peft
import safetensors.torch
import torch
import transformers
from transformers.integrations import finegrained_fp8

import make_family_fixtures as families
import make_fixtures as base
import peer

NEW_TOKENS = ["capital", "France", "opposite"]
NEW_IDS = list(range(base.VOCAB_SIZE, base.VOCAB_SIZE + len(NEW_TOKENS)))
TABLES = ["embed_tokens", "lm_head"]
NORMS = ["input_layernorm", "post_attention_layernorm", "norm"]
TRAINING = """--shuffle false --max-steps 10 --logging-steps 1 --per-device-train-batch-size 4
    --gradient-accumulation-steps 1 --learning-rate 0.003 --lr-scheduler-type linear
    --router-aux-loss-coef 0"""

FINE_GRAINED = transformers.FineGrainedFP8Config(weight_block_size=(8, 16))
RAGGED = (24, 40)
BY_CHANNEL = {"type": "float", "num_bits": 8, "strategy": "channel", "symmetric": True, "group_size": None}
COMPRESSED = {
    "quant_method": "compressed-tensors",
    "format": "float-quantized",
    "quantization_status": "compressed",
    "config_groups": {"group_0": {"targets": ["Linear"], "weights": BY_CHANNEL}},
    "ignore": ["lm_head"],
}
# The tensors that hold a matrix, and the values that they stand for.
Encoded = tuple[dict[str, torch.Tensor], torch.Tensor]

# An adapter's folder, its model, its settings, whether there are new tokens, and `save_embedding_layers`.
ADAPTERS: list[tuple[str, str, dict[str, Any], bool, bool | str]] = [
    ("factors", "llama", {"target_modules": ["v_proj", *TABLES]}, False, "auto"),
    ("factors-apart", "qwen2", {"target_modules": TABLES}, False, False),
    (
        "factors-tied",
        "qwen2",
        {"target_modules": ["v_proj", *TABLES], "ensure_weight_tying": True},
        False,
        False,
    ),
    ("whole-parts", "qwen2", {"modules_to_save": ["lm_head", "0.self_attn.k_proj", *NORMS]}, False, "auto"),
    ("whole-tied", "qwen2", {"modules_to_save": TABLES, "ensure_weight_tying": True}, False, "auto"),
    ("whole-router", "qwen3_moe", {"modules_to_save": ["gate", "1.mlp"]}, False, "auto"),
    ("whole-grown", "llama", {"modules_to_save": TABLES}, True, "auto"),
    ("saved-grown", "llama", {}, True, "auto"),
    ("saved-rows", "qwen2", {"trainable_token_indices": NEW_IDS[:2]}, True, "auto"),
    ("rows-grown", "qwen2", {"trainable_token_indices": NEW_IDS}, True, False),
    (
        "narrowed",
        "llama",
        {
            "target_modules": ["v_proj", "o_proj", "up_proj"],
            "layers_to_transform": 1,
            "exclude_modules": ["o_proj"],
        },
        False,
        "auto",
    ),
]


def load(model: str, grows: bool) -> tuple[Any, Any]:
    network, tokenizer = base.load(f"--model {model} --quantization none", False), load_tokenizer(model)
    if grows:
        tokenizer.add_tokens(NEW_TOKENS)
        network.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    return network, tokenizer


def load_tokenizer(folder: str) -> Any:
    return transformers.AutoTokenizer.from_pretrained(folder)


def save_adapter(folder: Path, model: str, settings: dict[str, Any], grows: bool, saves: bool | str) -> None:
    """Its tensors are stored in bf16, which halves them."""
    network, tokenizer = load(model, grows)
    families.adapt(network, {"target_modules": ["v_proj"]} | settings).save_pretrained(
        folder, save_embedding_layers=saves
    )
    (folder / "README.md").unlink()
    path = folder / peft.utils.SAFETENSORS_WEIGHTS_NAME
    tensors = {name: tensor.bfloat16() for name, tensor in safetensors.torch.load_file(path).items()}
    safetensors.torch.save_file(tensors, path, {"format": "pt"})
    config = json.loads((folder / peft.utils.CONFIG_NAME).read_text())
    config["target_modules"].sort()
    base.write_json(folder / peft.utils.CONFIG_NAME, config)
    if grows:
        tokenizer.save_pretrained(folder)


def share_factors(model: Any) -> None:
    """PEFT gives the head parameters of its own over the embedding's memory, and updates that twice.

    This makes them one parameter, as the setting means.
    """
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    head.requires_grad_(False)
    head.lora_A["default"].forward = lambda x: x @ embedding.lora_embedding_B["default"]
    head.lora_B["default"].forward = lambda x: x @ embedding.lora_embedding_A["default"]


def digests(model: Any) -> dict[str, float]:
    """Each weight's sum against a cosine, which any changed or moved value alters."""
    return {
        name: float(weight.double().flatten() @ torch.arange(weight.numel(), dtype=torch.float64).cos())
        for name, weight in model.state_dict().items()
        if ".experts." not in name
    }


def train(model: Any, tokenizer: Any) -> list[dict[str, float]]:
    """By transformers' trainer, since TRL's refuses an adapter on the head."""
    rows = []
    for row in peer.read_rows(base.DATASET):
        prompt = len(tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True)["input_ids"])
        ids = tokenizer.apply_chat_template(row["prompt"] + row["completion"])["input_ids"]
        rows.append({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]})
    with tempfile.TemporaryDirectory() as out, contextlib.redirect_stdout(io.StringIO()):
        settings = transformers.TrainingArguments(
            out,
            use_cpu=True,
            max_steps=10,
            logging_steps=1,
            per_device_train_batch_size=4,
            learning_rate=0.003,
            optim="adamw_torch",
            train_sampling_strategy="sequential",
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        collator = transformers.DataCollatorForSeq2Seq(tokenizer)
        trainer = transformers.Trainer(model, settings, collator, rows)
        trainer.train()
    return [{key: line[key] for key in ("loss", "grad_norm")} for line in trainer.state.log_history[:10]]


@torch.no_grad()
def next_log_probs(model: Any, tokenizer: Any) -> dict[str, Any]:
    turn = {"role": "user", "content": "What is the capital of France?"}
    ids = tokenizer.apply_chat_template([turn], add_generation_prompt=True)["input_ids"]
    log_probs = model(input_ids=torch.tensor([ids])).logits[0, -1].log_softmax(-1)
    return {
        "ids": ids,
        "count": len(log_probs),
        "first": log_probs[:4].tolist(),
        "last": log_probs[-4:].tolist(),
    }


def case(model: str, adapter: str, network: Any, tokenizer: Any, again: Any) -> dict[str, Any]:
    """`again` is a second copy of `network`, to merge into."""
    shared = f"""--model {model} --adapter {adapter} --dataset {base.DATASET}
        --device cpu --dtype f32 --quantization none""".split()
    adapted = peft.PeftModel.from_pretrained(network, adapter, is_trainable=True).eval()
    if getattr(adapted.peft_config["default"], "target_modules_to_tie", None):
        share_factors(adapted)
    found: dict[str, Any] = {
        "model": model,
        "adapter": adapter,
        "eval": {"args": shared, **peer.mean_loss(adapted, tokenizer, base.DATASET, "cpu")},
        "next": next_log_probs(adapted, tokenizer),
    }
    merging = peft.PeftModel.from_pretrained(again, adapter)
    head = merging.get_output_embeddings()
    if isinstance(head, peft.tuners.lora.Linear):
        # As PEFT advises. It would add both changes to the one weight.
        head.base_layer.weight = torch.nn.Parameter(head.base_layer.weight.clone())
    merged = merging.merge_and_unload()
    loss = peer.mean_loss(merged, tokenizer, base.DATASET, "cpu")["loss"]
    base.require(abs(loss - found["eval"]["loss"]) < 1e-4, f"{adapter}: merging changes the model")
    args = [*shared, *TRAINING.split()]
    return found | {"merged": digests(merged), "train": {"args": args, "steps": train(adapted, tokenizer)}}


def in_blocks(name: str, weight: torch.Tensor) -> Encoded:
    """By transformers' own quantiser."""
    quantizer = types.SimpleNamespace(quantization_config=FINE_GRAINED)
    stored = finegrained_fp8.Fp8Quantize(quantizer).convert({name: weight})
    codes, scales = stored[name], stored[f"{name}_scale_inv"]
    return stored, finegrained_fp8.Fp8Dequantize(quantizer)._dequantize_one(codes, scales, torch.float32)


def by_rows(name: str, weight: torch.Tensor) -> Encoded:
    """As compressed-tensors stores them."""
    scales = weight.abs().amax(-1, keepdim=True) / 448
    codes = (weight.float() / scales.float()).clamp(-448, 448).to(torch.float8_e4m3fn)
    stored = {name: codes, f"{name}_scale": scales, name.replace(".weight", ".input_scale"): torch.ones(1)}
    return stored, codes.float() * scales.float()


def in_ragged_blocks(name: str, weight: torch.Tensor) -> Encoded:
    """Blocks that divide no matrix, in the two other layouts of a byte."""
    (*stack, rows, columns), (height, width) = weight.shape, RAGGED
    scales = 2.0 ** -torch.randint(12, (*stack, -(-rows // height), -(-columns // width)))
    spread = scales.repeat_interleave(height, -2).repeat_interleave(width, -1)[..., :rows, :columns]
    codes = (weight / spread).to(torch.float8_e5m2)
    return {name: codes, f"{name}_scale_inv": scales.to(torch.float8_e8m0fnu)}, codes.float() * spread


def fp8_case(
    name: str, model: str, encode: Callable[[str, torch.Tensor], Encoded], settings: Any
) -> dict[str, Any]:
    """The peer gets the weights decoded, since FP8's arithmetic rounds activations too."""
    folder, decoded = f"fp8/{name}", {}
    stored: dict[str, torch.Tensor] = {}
    load(model, False)[0].bfloat16().save_pretrained(folder, save_original_format=name != "ragged")
    families.copy_tokenizer(folder)
    tensors = families.read_tensors(folder)
    for key, weight in tensors.items():
        if key.endswith(("_proj.weight", "_proj")):
            parts, decoded[key] = encode(key, weight)
            stored |= parts
    families.write_tensors(folder, tensors | decoded)
    found = case(folder, f"{model}/adapter", *load(folder, False), load(folder, False)[0])
    families.write_tensors(folder, tensors | stored)
    config = Path(folder, "config.json")
    base.write_json(config, json.loads(config.read_text()) | {"quantization_config": settings})
    return found


def write() -> None:
    cases = []
    for folder in ("adapters", "fp8"):
        shutil.rmtree(folder, ignore_errors=True)
    for seed, (name, model, settings, grows, saves) in enumerate(ADAPTERS):
        transformers.set_seed(seed)
        save_adapter(Path("adapters", name), model, settings, grows, saves)
        cases.append(case(model, f"adapters/{name}", *load(model, grows), load(model, grows)[0]))
    cases += [
        fp8_case("blocks", "qwen3_moe", in_blocks, FINE_GRAINED.to_dict()),
        fp8_case("rows", "mistral", by_rows, COMPRESSED),
        fp8_case(
            "ragged", "qwen3_moe", in_ragged_blocks, {"quant_method": "fp8", "weight_block_size": RAGGED}
        ),
    ]

    tokenizer, table = (
        load_tokenizer("qwen2"),
        families.read_tensors("qwen2")["model.embed_tokens.weight"].float(),
    )
    rows = [table[tokenizer.encode(token)].mean(0).tolist() for token in NEW_TOKENS]
    base.write_json(Path("adapters.json"), {"cases": cases, "new_tokens": NEW_TOKENS, "new_rows": rows})


if __name__ == "__main__":
    datasets.disable_progress_bars()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.compiler.set_stance("force_eager")
    with contextlib.chdir(base.CRATES / "test-support/fixtures"):
        write()
