"""Runs the GGUF of every family, and of every kind of tokenizer, in llama.cpp.

The fixtures are too narrow for blocks of 256, and some have shapes that llama.cpp cannot run, so the
models are made here.
"""

import json
import shutil
import unicodedata
from pathlib import Path
from typing import Any

import peft
import tokenizers
import torch
import transformers
from tokenizers import pre_tokenizers
from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS as WORDS
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX as QWEN2_WORDS
from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX as QWEN3_5_WORDS

import family_settings
from export_tools import FIXTURES, MIXED_TEXT, Claims, Gguf, Tools, distance

# llama.cpp rounds activations and its cache to f16.
LOGIT_LIMIT = 0.01
PROMPT = "the quick brown fox jumps over the lazy dog, and then it runs all the way home again " * 2 + "to"
COMMON: dict[str, Any] = {
    "vocab_size": 320,
    "hidden_size": 256,
    "intermediate_size": 288,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 512,
    "bos_token_id": None,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
MIXTURE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
STRETCHED = {"rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 128}
YARN = STRETCHED | {"rope_type": "yarn"}
LLAMA3 = STRETCHED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
TOKENS = {"trainable_token_indices": {"embed_tokens": list(range(3, 300, 4)), "lm_head": [2, 70]}}
EXPERTS = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj", "mlp.gate.weight"]}
STACKS = {"target_parameters": EXPERTS["target_parameters"][:2]}
WIDE_HEADS = {"global_head_dim": 128, "final_logit_softcapping": 30.0}


def like(fixture: str, **changes: Any) -> dict[str, Any]:
    return family_settings.FAMILIES[fixture].settings | changes


# A `model_type`, what sets the model apart, and what sets its adapter apart.
FAMILIES: list[tuple[str, dict[str, Any], dict[str, Any]]] = [
    ("llama", {"rope_parameters": LLAMA3, "attention_bias": True, "mlp_bias": True}, TOKENS),
    ("mistral", {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}, {"use_dora": True}),
    ("qwen2", {"rope_parameters": YARN}, {"use_rslora": True, "rank_pattern": {"q_proj": 2}}),
    ("qwen3", {"rope_parameters": YARN | {"attention_factor": 1.3}, "tie_word_embeddings": True}, {}),
    ("qwen3_moe", MIXTURE | {"norm_topk_prob": True}, {}),
    ("qwen3_5_text", HYBRID | {"tie_word_embeddings": True}, {}),
    ("qwen3_5_moe_text", HYBRID | MIXTURE | {"shared_expert_intermediate_size": 64}, EXPERTS),
    ("gemma3_text", like("gemma3", query_pre_attn_scalar=64), {}),
    ("gemma4_text", like("gemma4", **WIDE_HEADS, vocab_size_per_layer_input=320), {}),
    ("gemma4_text", like("gemma4_moe", **WIDE_HEADS, moe_intermediate_size=256), {}),
    ("glm", {}, {}),
    ("glm4", {}, {}),
    ("gpt_oss", like("gpt_oss-mxfp4", swiglu_limit=7.0, rope_parameters=YARN), STACKS),
    ("granite", like("granite"), {}),
    ("granitemoehybrid", like("granite4", shared_intermediate_size=288), {}),
    ("lfm2", like("lfm2", intermediate_size=400), {}),
    ("ministral3", like("mistral3"), {}),
    ("olmo2", {}, {}),
    ("olmo3", like("olmo3", rope_parameters={"full_attention": YARN | {"rope_theta": 5e5}}), {}),
    # llama.cpp has room for more than 4 tokens, and so takes the long factors, as transformers does here.
    ("phi3", family_settings.long_rope(4, 24), {}),
    ("smollm3", {"num_hidden_layers": 4}, {}),
]
# No setting makes llama.cpp agree on the rest, and temper warns of that.
UNMARKED = "".join(c for c in MIXED_TEXT if not unicodedata.category(c).startswith("M"))
LIMITED = {
    "Tekken": (UNMARKED, ", without combining marks"),
    "GPT-4o": (UNMARKED, ", without combining marks"),
    "Llama 2": (MIXED_TEXT.partition("<|")[0], ", without special tokens"),
}


def save_model(folder: Path, model_type: str, settings: dict[str, Any]) -> Any:
    config = transformers.AutoConfig.for_model(model_type, **(COMMON | settings))
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    randomize(model)
    model.to(torch.bfloat16).save_pretrained(folder)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def randomize(model: Any) -> None:
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter.uniform_(0.5, 1.5)
        else:
            parameter.normal_(std=parameter.shape[-1] ** -0.5)


def check_families(tools: Tools) -> Claims:
    for model_type, settings, variant in FAMILIES:
        folder, adapter = tools.folder(), tools.folder()
        model = save_model(folder, model_type, settings)
        for file in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
            shutil.copy(FIXTURES / "llama" / file, folder)
        base = tools.gguf("--model", folder)
        ids = torch.tensor([tools.tokens(base, PROMPT)])
        bare = model(input_ids=ids).logits[0, -1]

        adapted = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear", **variant))
        for name, parameter in adapted.named_parameters():
            if parameter.requires_grad and "lora_A" not in name:
                parameter += 0.05 * torch.randn_like(parameter)
        adapted.save_pretrained(adapter, save_embedding_layers=False)
        expected = adapted.eval()(input_ids=ids).logits[0, -1]

        options = ["--model", folder, "--adapter", adapter]
        merged = tools.gguf(*options)
        found = {"merged": tools.last_logits(merged, PROMPT)}
        # temper refuses these as separate adapters.
        if not (
            variant.get("use_dora") or settings.get("hidden_size_per_layer_input") or model_type == "glm4"
        ):
            found["as a LoRA"] = tools.last_logits(
                base, PROMPT, "--lora", tools.gguf(*options, "--adapter-only")
            )
        for form, logits in found.items():
            error, effect = distance(logits, expected), distance(bare, expected)
            claim = (
                f"{model_type}, {form}: logits {error:.2%} from PEFT's; the adapter moves them {effect:.0%}"
            )
            yield error < LOGIT_LIMIT < effect / 10, claim
        for kind in ("BF16", "Q8_0", "Q4_K_M"):
            yield check_type(
                tools, model_type, base, tools.gguf("--model", folder, "--gguf-type", kind), kind
            )


def check_type(tools: Tools, family: str, f16: Path, ours: Path, kind: str) -> tuple[bool, str]:
    """llama.cpp runs the file, and decodes it to weights as near the F16 ones as its own."""
    theirs, runs = tools.quantize(f16, kind), bool(tools.last_logits(ours, PROMPT).isfinite().all())
    exact, *decoded = (Gguf(tools.quantize(file, "F32")).values() for file in (f16, ours, theirs))
    error, their_error = (distance(values, exact) for values in decoded)
    is_alike = Gguf(ours).types == Gguf(theirs).types
    claim = f"{family}, {kind}: weights' error {error:.3%}, llama-quantize's {their_error:.3%}"
    # Its BF16 of the F16 file has no error at all, and ours has the few tiny weights that F16 rounds.
    is_near = error < max(1.01 * their_error, 1e-7)
    return runs and is_alike and is_near, claim + ("" if is_alike else "; other types")


def byte_level(words: Any, *, whole_words: bool = False) -> Any:
    """Its merges are learnt across words, so that splitting them another way gives other tokens."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ignore_merges=whole_words))
    tokenizer.pre_tokenizer = plain = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    learn(tokenizer, alphabet=plain.alphabet(), special=[])
    if isinstance(words, str):
        words = [pre_tokenizers.Split(tokenizers.Regex(words), "isolated"), plain]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(words)
    return tokenizer


def sentence_piece() -> Any:
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    learn(tokenizer, alphabet=[], special=["<unk>"] + [f"<0x{byte:02X}>" for byte in range(256)])
    return tokenizer


def learn(tokenizer: Any, alphabet: list[str], special: list[str]) -> None:
    settings = {"vocab_size": 640, "initial_alphabet": alphabet, "special_tokens": special}
    trainer = tokenizers.trainers.BpeTrainer(show_progress=False, max_token_length=6, **settings)
    tokenizer.train_from_iterator([MIXED_TEXT if alphabet else MIXED_TEXT[:130]], trainer)


def check_tokenizers(tools: Tools) -> Claims:
    gpt2 = pre_tokenizers.ByteLevel(add_prefix_space=False)
    kinds = {
        "GPT-2": byte_level([gpt2]),
        "SmolLM": byte_level([pre_tokenizers.Digits(individual_digits=True), gpt2]),
        "Llama 3": byte_level(WORDS["llama3"], whole_words=True),
        "Granite": byte_level(WORDS["llama3"]),
        "Tekken": byte_level(WORDS["tekken"], whole_words=True),
        "GPT-4o": byte_level(WORDS["gpt-4o"], whole_words=True),
        "Qwen2": byte_level(QWEN2_WORDS),
        "Qwen3.5": byte_level(QWEN3_5_WORDS),
    }
    wrapped = {name: transformers.TokenizersBackend(tokenizer_object=own) for name, own in kinds.items()}
    learnt = json.loads(sentence_piece().to_str())["model"]
    merges = [tuple(pair) for pair in learnt["merges"]]
    wrapped["Llama 2"] = transformers.LlamaTokenizer(learnt["vocab"], merges, legacy=True, add_bos_token=True)
    folder = tools.folder()
    save_model(folder, "llama", {"vocab_size": 700, "num_hidden_layers": 1})
    for name, tokenizer in wrapped.items():
        tokenizer.add_special_tokens({"eos_token": "<|im_end|>", "extra_special_tokens": ["<|im_start|>"]})
        tokenizer.save_pretrained(folder)
        text, scope = LIMITED.get(name, (MIXED_TEXT, ""))
        expected = transformers.AutoTokenizer.from_pretrained(folder).encode(text)
        found = tools.tokens(tools.gguf("--model", folder), text)
        yield (
            found == expected,
            f"{name}'s kind of tokenizer: the same {len(expected)} tokens of mixed scripts{scope}",
        )
