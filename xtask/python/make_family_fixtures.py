#!/usr/bin/env python3
"""Adds the other model families and the LoRA variants to the fixtures that make_fixtures.py wrote.

Everything is seeded. Run it through `cargo xtask fixtures`.
"""

import contextlib
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import bitsandbytes.functional as bnb
import datasets
import peft
import safetensors.torch
import torch
import transformers

import make_fixtures as base
import peer
import peer_f64

BATCH = 4
# bitsandbytes' AVX-512 decoder is wrong unless rows are whole blocks, so every input is 64 wide.
COMMON = {
    "vocab_size": base.VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "max_position_embeddings": 512,
    "tie_word_embeddings": True,
    "bos_token_id": None,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 16,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1000.0, "partial_rotary_factor": 0.5},
}
# The router's loss weighs far more than is usual, so that a mistake in it would show.
MIXTURE = {
    "tie_word_embeddings": False,
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "router_aux_loss_coef": 0.5,
}
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 128}
VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 64}

# A folder, its `model_type`, and what sets it apart.
FAMILIES: list[tuple[str, str, dict[str, Any]]] = [
    ("mistral", "mistral", {"sliding_window": 9, "rope_parameters": {"rope_type": "linear", "factor": 2.0}}),
    (
        "qwen2-yarn",
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1, "rope_parameters": YARN},
    ),
    ("qwen3_5", "qwen3_5", HYBRID),
    (
        "qwen3_moe",
        "qwen3_moe",
        MIXTURE | {"num_hidden_layers": 3, "mlp_only_layers": [1], "norm_topk_prob": False},
    ),
    ("qwen3_5_moe", "qwen3_5_moe_text", HYBRID | MIXTURE | {"shared_expert_intermediate_size": 64}),
]

# An adapter's folder, its model, and its settings.
VARIANTS: list[tuple[str, str, dict[str, Any]]] = [
    (
        "patterns",
        "qwen2",
        {
            "use_rslora": True,
            "target_modules": r".*\.(0\.mlp\.\w+_proj|[qv]_proj)",
            "rank_pattern": {"q_proj": 2, r"layers\.0\.mlp\.up_proj": 7},
            "alpha_pattern": {"v_proj": 1, "down_proj": 9},
        },
    ),
    ("dora", "qwen2", {"use_dora": True, "target_modules": ["q_proj", "v_proj", "down_proj"]}),
    ("dora", "qwen2-nf4", {}),
    ("tied-tokens", "qwen2", {"target_modules": ["v_proj"], "trainable_token_indices": [2, 1]}),
    (
        "tokens",
        "llama",
        {
            "target_modules": ["v_proj"],
            "trainable_token_indices": {"embed_tokens": [1, 2], "lm_head": [2, 201]},
        },
    ),
    (
        "experts",
        "qwen3_5_moe",
        {"target_modules": ["gate_proj"], "target_parameters": ["mlp.experts.down_proj"]},
    ),
]


@torch.no_grad()
def randomize(model: Any) -> None:
    """Gives every parameter a visible effect, and some recurrent heads a long memory."""
    zero_centred = model.config.model_type.startswith("qwen3_5")
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.copy_(torch.linspace(-4.0, 1.5, len(parameter)))
        elif "norm" in name:
            parameter.uniform_(0.5, 1.5).sub_(float(zero_centred and "linear_attn" not in name))
        elif parameter.ndim == 1:
            parameter.normal_(std=0.3)
        else:
            parameter.normal_(std=0.2 if "embed_tokens" in name else parameter.shape[-1] ** -0.5)


def copy_tokenizer(folder: str) -> None:
    for file in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        shutil.copy(Path("llama", file), folder)


def read_tensors(folder: str) -> dict[str, torch.Tensor]:
    return {
        key: value.clone()
        for key, value in safetensors.torch.load_file(f"{folder}/model.safetensors").items()
    }


def write_tensors(folder: str, tensors: dict[str, torch.Tensor]) -> None:
    safetensors.torch.save_file(tensors, f"{folder}/model.safetensors", {"format": "pt"})


def save_dense(folder: str, model_type: str, settings: dict[str, Any]) -> None:
    """Qwen3.5 as published, beside vision and multi-token tensors; experts one by one, and fused."""
    wrapped = model_type == "qwen3_5"
    if wrapped:
        vision = VISION | {"patch_size": 2, "num_position_embeddings": 4}
        config = transformers.AutoConfig.for_model(
            model_type, text_config=COMMON | settings, vision_config=vision, tie_word_embeddings=True
        )
        model = transformers.AutoModelForImageTextToText.from_config(config)
    else:
        config = transformers.AutoConfig.for_model(model_type, **(COMMON | settings))
        model = transformers.AutoModelForCausalLM.from_config(config)
    randomize(model)
    model.to(torch.bfloat16).save_pretrained(folder, save_original_format=folder != "qwen3_5_moe")
    if wrapped:
        write_tensors(folder, read_tensors(folder) | {"mtp.norm.weight": torch.ones(64)})
    copy_tokenizer(folder)


def adapt(model: Any, settings: dict[str, Any]) -> Any:
    config = peft.LoraConfig(
        **({"r": 2, "lora_alpha": 3, "target_modules": "all-linear", "task_type": "CAUSAL_LM"} | settings)
    )
    model = peft.get_peft_model(model, config)
    with torch.no_grad():
        for key, parameter in model.named_parameters():
            if parameter.requires_grad and "lora_A" not in key:
                parameter.add_(torch.randn_like(parameter) * 0.1)
    return model


def save_adapter(folder: Path, model_folder: str, settings: dict[str, Any]) -> None:
    save_factors(folder, adapt(base.load(f"--model {model_folder} --quantization none", False), settings))


def save_factors(folder: Path, model: Any) -> None:
    model.save_pretrained(folder, save_embedding_layers=False)
    (folder / "README.md").unlink()
    saved = json.loads((folder / peft.utils.CONFIG_NAME).read_text())
    for key in ("target_modules", "target_parameters"):
        if isinstance(saved[key], list):
            saved[key].sort()
    base.write_json(folder / peft.utils.CONFIG_NAME, saved)


def case(model: str, adapter: str, quantization: str) -> dict[str, Any]:
    """One batch a step, since TRL and temper weigh the router's loss differently across several."""
    shared = f"""--model {model} --adapter {adapter} --dataset {base.DATASET}
        --device cpu --dtype f32 --quantization {quantization}""".split()
    # In a random hybrid a query is often nearly orthogonal to its key, and the norm of what it then reads
    # magnifies rounding a thousandfold. At the higher rate that compounds, until the peer's own f32 is a
    # fifth from its f64. check_families.py measures this.
    is_hybrid = model.startswith("qwen3_5")
    rate = 0.001 if is_hybrid else 0.005
    options = f"""--shuffle false --max-steps 10 --logging-steps 1 --per-device-train-batch-size {BATCH}
        --gradient-accumulation-steps 1 --learning-rate {rate} --lr-scheduler-type linear""".split()
    if is_hybrid:
        steps = base.kept_metrics(peer_f64.train([*shared, *options]))
    else:
        steps = base.train([*shared, *options, "--gradient-checkpointing", "false"])
    # Steps 4 and 10 see the same rows.
    base.require(steps[9]["loss"] < steps[3]["loss"] - 4 * rate, f"{adapter}: the loss hardly moves")
    return {
        "model": model,
        "quantization": quantization,
        "train": {"args": [*shared, *options], "steps": steps},
        "eval": {"args": shared, **peer.evaluate(peer.parse_args(["eval", *shared]))},
        "greedy": None,
    }


@contextlib.contextmanager
def packed_experts(folder: str) -> Iterator[None]:
    """Packs each expert, as transformers 4 did. Release 5 cannot, so meanwhile it sees them decoded."""
    tensors = read_tensors(folder)
    packed, decoded = {}, {}
    for name, weight in tensors.items():
        if ".experts." in name and weight.ndim == 2:
            packed[name], state = bnb.quantize_4bit(
                weight.float(), compress_statistics=True, quant_type="nf4"
            )
            packed |= {f"{name}.{key}": value.clone() for key, value in state.as_dict(packed=True).items()}
            state.shape = torch.Size([weight.numel() // 64, 64])
            decoded[name] = bnb.dequantize_4bit(packed[name], state).reshape(weight.shape)
    write_tensors(folder, tensors | decoded)
    yield
    write_tensors(folder, tensors | packed)


def family_cases(folder: str, model_type: str, settings: dict[str, Any]) -> list[dict[str, Any]]:
    adapter, packed = f"{folder}/adapter", f"{folder}-nf4"
    save_dense(folder, model_type, settings)
    save_adapter(Path(adapter), folder, {})
    cases = [case(folder, adapter, "none") | {"greedy": base.continue_greedily(folder)}]
    if folder != "qwen2-yarn":
        model = base.load(f"--model {folder} --quantization nf4", trainable=False)
        model.save_pretrained(packed, save_original_format=folder != "qwen3_5_moe")
        copy_tokenizer(packed)
        with packed_experts(packed):
            cases.append(case(packed, adapter, "nf4"))
    return cases


def int8_case() -> dict[str, Any]:
    """bitsandbytes' own codes. LLM.int8 also rounds activations, so the peer gets them decoded."""
    folder = "mistral-int8"
    settings = transformers.BitsAndBytesConfig(load_in_8bit=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        "mistral", quantization_config=settings, device_map="cpu"
    )
    model.save_pretrained(folder)
    copy_tokenizer(folder)
    tensors = read_tensors(folder)
    decoded = {name: value for name, value in tensors.items() if not name.endswith(("SCB", "weight_format"))}
    for name, codes in decoded.items():
        if codes.dtype == torch.int8:
            decoded[name] = bnb.int8_vectorwise_dequant(codes, tensors[name.removesuffix("weight") + "SCB"])
    shutil.copytree("mistral", "decoded")
    write_tensors("decoded", decoded)
    found = json.dumps(case("decoded", "mistral/adapter", "none"))
    shutil.rmtree("decoded")
    renamed: dict[str, Any] = json.loads(
        found.replace('"decoded"', f'"{folder}"').replace('"none"', '"int8"')
    )
    return renamed


def save_pickled() -> None:
    """A model and its adapter in PyTorch's own format, and a state dictionary of awkward views."""
    shutil.copytree("mistral", "mistral-bin")
    for stored, pickled in (("model", "pytorch_model"), ("adapter/adapter_model", "adapter/adapter_model")):
        path = Path(f"mistral-bin/{stored}.safetensors")
        tensors = {key: value.clone() for key, value in safetensors.torch.load_file(path).items()}
        torch.save(tensors, f"mistral-bin/{pickled}.bin")
        path.unlink()
    whole = torch.arange(24.0).reshape(2, 3, 4)
    views = {
        "whole": whole,
        "turned": whole.permute(2, 0, 1),
        "part": whole[1, :, 1::2],
        "scalar": whole[1, 1, 1],
    }
    views |= {"half": torch.nn.Parameter(whole[0].bfloat16().T), "codes": whole.to(torch.int8)[1]}
    state = torch.nn.Linear(1, 1).state_dict()
    state.clear()
    state.update(views)
    torch.save(state, "mistral-bin/views.bin")
    copies = {
        name: view.detach().clone(memory_format=torch.contiguous_format) for name, view in views.items()
    }
    safetensors.torch.save_file(copies, "mistral-bin/views.safetensors")


def write() -> None:
    for name, *_ in FAMILIES:
        for suffix in ("", "-nf4", "-int8", "-bin"):
            shutil.rmtree(name + suffix, ignore_errors=True)
    cases = []
    for seed, family in enumerate(FAMILIES):
        transformers.set_seed(seed)
        cases += family_cases(*family)
    for seed, (name, model, settings) in enumerate(VARIANTS):
        transformers.set_seed(seed)
        if settings:
            save_adapter(Path("variants", name), model, settings)
        cases.append(case(model, f"variants/{name}", "nf4" if model.endswith("-nf4") else "none"))
    cases.append(int8_case())
    save_pickled()
    base.write_json(Path("families.json"), {"cases": cases})


if __name__ == "__main__":
    datasets.disable_progress_bars()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    torch.compiler.set_stance("force_eager")
    with contextlib.chdir(base.CRATES / "test-support/fixtures"):
        write()
