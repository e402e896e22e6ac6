#!/usr/bin/env python3
"""Writes an f16 GGUF file of a Qwen3 config's shape, with random weights and no tokenizer.

llama.cpp's own `gguf` package must be on the path.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import gguf
import numpy as np


def shapes(config: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    hidden, inner, head = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    queries, keys = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    layer = {
        "attn_norm": (hidden,),
        "attn_q": (queries, hidden),
        "attn_k": (keys, hidden),
        "attn_v": (keys, hidden),
        "attn_q_norm": (head,),
        "attn_k_norm": (head,),
        "attn_output": (hidden, queries),
        "ffn_norm": (hidden,),
        "ffn_gate": (inner, hidden),
        "ffn_up": (inner, hidden),
        "ffn_down": (hidden, inner),
    }
    layers = range(config["num_hidden_layers"])
    ends = {"token_embd": (config["vocab_size"], hidden), "output_norm": (hidden,)}
    return ends | {f"blk.{index}.{name}": shape for index in layers for name, shape in layer.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path)
    parser.add_argument("out")
    args = parser.parse_args()
    config = json.loads(args.config.read_text())
    writer = gguf.GGUFWriter(args.out, "qwen3")
    writer.add_context_length(4096)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(config["head_dim"])
    writer.add_value_length(config["head_dim"])
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("none")
    # Every matrix repeats these, which changes no speed.
    values = np.random.default_rng(0).normal(0, 0.02, 1 << 20).astype(np.float16)
    for name, shape in shapes(config).items():
        writer.add_tensor(
            f"{name}.weight", np.resize(values, shape) if shape[1:] else np.ones(shape, np.float32)
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
