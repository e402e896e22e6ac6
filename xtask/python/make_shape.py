#!/usr/bin/env python3
"""Saves a model with random weights and a published model's widths, cut down to fit a small machine.

Prints the bytes of its largest tensor.
"""

import argparse
from typing import Any

import torch
import transformers

COMMON = {
    "hidden_size": 1024,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "tie_word_embeddings": True,
}
SHAPES: dict[str, dict[str, Any]] = {
    "hybrid": {
        "model_type": "qwen3_5_text",
        "num_hidden_layers": 8,
        "intermediate_size": 3584,
        "linear_num_value_heads": 16,
    },
    # Only full attention, so that the ratio owes nothing to the delta rule.
    "mixture": {
        "model_type": "qwen3_5_moe_text",
        "num_hidden_layers": 4,
        "layer_types": ["full_attention"] * 4,
        "num_experts": 64,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    },
    "gemma": {
        "model_type": "gemma3_text",
        "num_hidden_layers": 6,
        "hidden_size": 1152,
        "intermediate_size": 6912,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "sliding_window": 512,
    },
    "gptoss": {
        "model_type": "gpt_oss",
        "num_hidden_layers": 2,
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "num_local_experts": 8,
        "tie_word_embeddings": False,
    },
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("tokenizer")
    parser.add_argument("out")
    args = parser.parse_args()
    transformers.set_seed(0)
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.tokenizer)
    tokens = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    config = transformers.AutoConfig.for_model(**(COMMON | SHAPES[args.shape] | tokens))
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(args.out, save_original_format=False)
    tokenizer.save_pretrained(args.out)
    print(max(parameter.nbytes for parameter in model.parameters()))
