#!/usr/bin/env python3
"""Writes the small checkpoints, and the Python stack's results on them, that `cargo test` compares with.

Everything is seeded. Run it through `cargo xtask fixtures`.
"""

import argparse
import contextlib
import io
import json
import shutil
import statistics
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import bitsandbytes.functional as bnb
import datasets
import peft
import safetensors.torch
import tokenizers
import torch
import transformers

import peer

CRATES = Path(__file__).resolve().parents[2] / "crates"
VOCAB_SIZE = 300
DATASET = "chats.jsonl"

TEMPLATE = """\
{%- for message in messages -%}
{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}
{%- endfor -%}
{%- if add_generation_prompt -%}
{{ '<|im_start|>assistant\\n' }}
{%- endif -%}
"""

# (user, assistant) or (system, user, assistant).
CHATS = [
    ("Hi", "Hello!"),
    ("What is the capital of France?", "The capital of France is Paris."),
    ("Be brief.", "What is 7 times 8?", "56"),
    ("Why is the sky blue?", "Air scatters short waves more than long ones, so blue comes from all around."),
    ("Name three fruits.", "An apple, a pear and a plum."),
    ("You are a patient teacher of chemistry.", "What is water made of?", "Hydrogen and oxygen."),
    ("Is the sun a star?", "Yes."),
    ("Count to ten.", "One, two, three, four, five, six, seven, eight, nine, ten."),
    ("Translate into French.", "The coffee is ready.", "Le café est prêt."),
    ("I have 12 eggs and use 5 of them for a cake. How many are left?", "12 - 5 = 7, so there are 7 left."),
    ("What is the largest planet?", "The largest planet is Jupiter."),
    ("Answer in a list.", "What are the seasons?", "- spring\n- summer\n- autumn\n- winter"),
    ("Spell cat.", "c, a, t"),
    ("How do I make tea?", "Boil the water, pour it over the leaves, wait three minutes and strain it."),
    ("What is the opposite of hot?", "The opposite of hot is cold."),
    ("You write Rust.", "Add two numbers.", "fn add(a: i32, b: i32) -> i32 {\n    a + b\n}"),
    ("When does water freeze?", "At 0 °C."),
    ("Which is heavier, a kilogram of iron or a kilogram of feathers?", "They weigh the same."),
    ("Be kind.", "I lost my keys.", "I am sorry. Look in the coat that you wore last, and then by the door."),
    ("What do bees make?", "Bees make honey and wax."),
    ("How many days are in a week?", "There are seven days in a week."),
    ("Reply with one word.", "What colour is the grass in the spring?", "Green"),
    ("Tell me about the moon.", "The moon circles the earth and always shows the same face to it."),
    ("Thanks!", "You are welcome."),
]


@dataclass(frozen=True)
class Model:
    """One architecture, with the settings that set it apart."""

    name: str
    config: dict[str, Any]
    schedule: str
    max_shard_size: str = "1GB"


MODELS = [
    Model(
        "llama",
        {
            "tie_word_embeddings": False,
            "rms_norm_eps": 1e-5,
            # Wavelengths are 6, 20, 63, 199, ...: one is kept, two are blended, the rest are stretched.
            "rope_parameters": {
                "rope_type": "llama3",
                "rope_theta": 10_000.0,
                "factor": 8.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 64,
            },
        },
        schedule="cosine",
        max_shard_size="100KB",
    ),
    Model(
        "qwen2",
        {
            "tie_word_embeddings": True,
            "rope_parameters": {"rope_type": "default", "rope_theta": 1_000_000.0},
        },
        schedule="linear",
    ),
    Model(
        "qwen3",
        {
            "tie_word_embeddings": True,
            "head_dim": 32,
            "rope_parameters": {"rope_type": "default", "rope_theta": 50_000.0},
        },
        schedule="constant_with_warmup",
    ),
]


def require(condition: bool, problem: str) -> None:
    """Stops before writing a fixture that would test less than it claims to."""
    if not condition:
        raise SystemExit(f"error: {problem}")


def write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")


def write_chats() -> None:
    with Path(DATASET).open("w", encoding="utf-8") as file:
        for chat in CHATS:
            roles = ["system", "user", "assistant"][-len(chat) :]
            messages = [{"role": role, "content": text} for role, text in zip(roles, chat, strict=True)]
            print(json.dumps({"messages": messages}, ensure_ascii=False), file=file)


def train_tokenizer() -> Any:
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = byte_level(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=byte_level.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator((text for chat in CHATS for text in chat), trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|im_end|>", pad_token="<|endoftext|>", chat_template=TEMPLATE
    )


def save_tokenizer(tokenizer: Any, folder: str) -> None:
    tokenizer.save_pretrained(folder)
    # For some architectures transformers swaps parts of tokenizer.json for its own.
    loaded = transformers.AutoTokenizer.from_pretrained(folder)
    stored = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")
    for row in peer.read_rows(DATASET):
        text = loaded.apply_chat_template(row["prompt"] + row["completion"], tokenize=False)
        require(loaded.encode(text) == stored.encode(text).ids, f"{folder}: two tokenisations of {text!r}")


@torch.no_grad()
def randomize(model: Any) -> None:
    """Gives every parameter a visible effect; the usual initialisation leaves attention almost uniform."""
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.uniform_(0.5, 1.5)
        elif name.endswith("bias"):
            parameter.normal_(std=0.2 if "v_proj" in name else 0.5)
        elif "embed_tokens" in name or "lm_head" in name:
            parameter.normal_(std=0.2)
        else:
            gain = 1.5 if "q_proj" in name or "k_proj" in name else 1.0
            parameter.normal_(std=gain * parameter.shape[1] ** -0.5)


def save_dense(spec: Model, tokenizer: Any) -> None:
    config = transformers.AutoConfig.for_model(
        spec.name,
        vocab_size=VOCAB_SIZE,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=512,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
        **spec.config,
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    randomize(model)
    model.to(torch.bfloat16).save_pretrained(spec.name, max_shard_size=spec.max_shard_size)
    save_tokenizer(tokenizer, spec.name)


def load(command_line: str, trainable: bool) -> Any:
    args = peer.parse_args(["eval", "--dataset", DATASET, "--dtype", "f32", *command_line.split()])
    return peer.load_model(args, trainable)


def save_adapter(name: str) -> None:
    model = load(f"--model {name} --quantization none --lora-r 4 --lora-alpha 6", trainable=True)
    for key, parameter in model.named_parameters():
        if "lora_B" in key:
            torch.nn.init.normal_(parameter, std=0.1)
    folder = Path(name, "adapter")
    model.save_pretrained(folder)
    (folder / "README.md").unlink()
    # PEFT writes this set in hash order, which changes from run to run.
    config = json.loads((folder / peft.utils.CONFIG_NAME).read_text())
    config["target_modules"].sort()
    write_json(folder / peft.utils.CONFIG_NAME, config)


def train(options: list[str]) -> list[dict[str, float]]:
    with tempfile.TemporaryDirectory() as out, contextlib.redirect_stdout(io.StringIO()):
        peer.train(peer.parse_args(["train", *options, "--output-dir", out]))
        return kept_metrics(map(json.loads, Path(out, "metrics.jsonl").read_text().splitlines()))


def kept_metrics(lines: Iterable[dict[str, float]]) -> list[dict[str, float]]:
    return [
        {key: line[key] for key in ("step", "loss", "grad_norm", "learning_rate")}
        | {"num_tokens": int(line["num_tokens"])}
        for line in lines
    ]


@torch.no_grad()
def continue_greedily(name: str) -> dict[str, Any]:
    """The first answer that is varied, does not end early, and is safe from rounding."""
    model = load(f"--model {name} --quantization none --adapter {name}/adapter", trainable=False).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    for *_, prompt, _ in CHATS[1:]:
        turn = {"role": "user", "content": prompt}
        prompt_ids = tokenizer.apply_chat_template([turn], add_generation_prompt=True)["input_ids"]
        new_ids: list[int] = []
        margins = []
        for _step in range(12):
            best = model(input_ids=torch.tensor([prompt_ids + new_ids])).logits[0, -1].topk(2)
            new_ids.append(best.indices[0].item())
            margins.append(best.values[0] - best.values[1])
        if len(set(new_ids)) > 5 and tokenizer.eos_token_id not in new_ids and min(margins) > 1e-2:
            return {"prompt": prompt, "prompt_ids": prompt_ids, "new_ids": new_ids}
    raise SystemExit(f"error: {name}: no prompt has a telling greedy answer")


def expectations(spec: Model, quantization: str) -> dict[str, Any]:
    folder = spec.name if quantization == "none" else f"{spec.name}-nf4"
    shared = f"""--model {folder} --adapter {spec.name}/adapter --dataset {DATASET}
        --device cpu --dtype f32 --quantization {quantization}""".split()
    options = f"""--shuffle false --max-steps 10 --logging-steps 1
        --per-device-train-batch-size 2 --gradient-accumulation-steps 2 --optim adamw_torch
        --learning-rate 0.005 --lr-scheduler-type {spec.schedule} --warmup-steps 2
        --weight-decay 0.1""".split()

    unclipped = train([*shared, *options, "--max-grad-norm", "0"])
    clip = round(statistics.median(step["grad_norm"] for step in unclipped), 2)
    options = [*shared, *options, "--max-grad-norm", str(clip)]
    steps = train(options)
    clipped = sum(step["grad_norm"] > clip for step in steps)
    require(2 <= clipped <= 8, f"{folder}: {clipped} of 10 steps are clipped")
    require(steps[-1]["loss"] < steps[0]["loss"] - 0.2, f"{folder}: the loss hardly moves")

    return {
        "model": spec.name,
        "quantization": quantization,
        "train": {"args": options, "steps": steps},
        "eval": {"args": shared, **peer.evaluate(peer.parse_args(["eval", *shared]))},
        "greedy": continue_greedily(spec.name) if quantization == "none" else None,
    }


def write_trainer_fixtures() -> None:
    # An earlier release saved these, so they cannot be made again.
    shutil.copytree(CRATES / "test-support/fixtures/stored-runs", "stored-runs")
    write_chats()
    tokenizer = train_tokenizer()
    cases = []
    for seed, spec in enumerate(MODELS):
        transformers.set_seed(seed)
        save_dense(spec, tokenizer)
        save_adapter(spec.name)
        # bitsandbytes' CPU encoder rounds a few absmax codes away from nearest, so tight parity needs
        # the very bytes that it wrote.
        load(f"--model {spec.name} --quantization nf4", trainable=False).save_pretrained(f"{spec.name}-nf4")
        save_tokenizer(tokenizer, f"{spec.name}-nf4")
        cases += [expectations(spec, quantization) for quantization in ("none", "nf4")]
    write_json(Path("expected.json"), {"cases": cases})


def write_nf4_fixtures() -> None:
    """For each NAME: `NAME.input`, bitsandbytes' tensors under their usual keys, and `NAME.decoded`."""
    transformers.set_seed(0)
    # 260 blocks, so two blocks of absmax codes, the second one partial.
    large = torch.randn(130, 128) * 0.02
    large[3, 64:] = 0.0
    large[10, 5], large[129, 100] = 4.0, -1.5
    # Every level, and every boundary between two levels with its neighbours on either side.
    levels = bnb.get_4bit_type("nf4", device="cpu")
    middles = (levels[:-1] + levels[1:]) / 2
    around = [middles.nextafter(levels[:-1]), middles, middles.nextafter(levels[1:])]
    ties = torch.cat([levels, *around, torch.tensor([-0.0, 1e-30, -1e-30])])
    inputs = {
        "large": large,
        "odd": torch.randn(7, 19),
        "one_block": torch.randn(1, 64),
        "ties": torch.stack([ties, ties * 0.3, ties * -7.0]),
    }

    tensors = {}
    for name, values in inputs.items():
        packed, state = bnb.quantize_4bit(values, blocksize=64, compress_statistics=True, quant_type="nf4")
        tensors[name] = packed
        tensors |= {f"{name}.{key}": value.clone() for key, value in state.as_dict(packed=True).items()}
        tensors[f"{name}.input"] = values
        tensors[f"{name}.decoded"] = bnb.dequantize_4bit(packed, state)
    safetensors.torch.save_file(tensors, "bitsandbytes.safetensors")


def replace(folder: Path, write: Callable[[], None]) -> None:
    """Runs `write` in an empty folder that replaces `folder` once it is complete.

    Working there also keeps absolute paths out of the files.
    """
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        staged = Path(scratch, "new")
        staged.mkdir()
        with contextlib.chdir(staged):
            write()
        if folder.exists():
            shutil.move(folder, Path(scratch, "old"))
        staged.rename(folder)
    print(f"wrote {folder}")


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    datasets.disable_progress_bars()
    transformers.logging.disable_progress_bar()
    # One thread fixes the order of sums, and compiling would only slow tensors this small.
    torch.set_num_threads(1)
    torch.compiler.set_stance("force_eager")
    replace(CRATES / "nf4-quant/tests/fixtures", write_nf4_fixtures)
    replace(CRATES / "test-support/fixtures", write_trainer_fixtures)
