"""The GPU bundle's models, as configs. Their weights are made up."""

from typing import Any

Config = dict[str, Any]


def dense(kind: str, layers: int, hidden: int, width: int, heads: tuple[int, int, int], rows: int) -> Config:
    return {
        "model_type": kind,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": width,
        "num_attention_heads": heads[0],
        "num_key_value_heads": heads[1],
        "head_dim": heads[2],
        "vocab_size": rows,
        "tie_word_embeddings": kind != "qwen2",
    }


def hybrid(layers: int, hidden: int, width: int, heads: tuple[int, int, int], rows: int) -> Config:
    """Three layers in four have the delta rule, with twice as many heads as attention and half as wide."""
    return {
        **dense("qwen3_5_text", layers, hidden, width, heads, rows),
        "linear_num_key_heads": 2 * heads[0],
        "linear_num_value_heads": 2 * heads[0],
        "linear_key_head_dim": heads[2] // 2,
        "linear_value_head_dim": heads[2] // 2,
    }


def mixture(model: Config, experts: int, active: int, width: int) -> Config:
    return {
        **model,
        "model_type": "qwen3_moe",
        "num_experts": experts,
        "num_experts_per_tok": active,
        "moe_intermediate_size": width,
        "norm_topk_prob": True,
        "tie_word_embeddings": False,
    }


QWEN3_1_7B = dense("qwen3", 28, 2048, 6144, (16, 8, 128), 151_936)
QWEN2_5_7B = dense("qwen2", 28, 3584, 18_944, (28, 4, 128), 152_064)
QWEN3_5_2B = hybrid(24, 2048, 6144, (8, 2, 256), 248_320)
# An eighth of its layers, which fit on any card with an adapter on every expert.
QWEN3_30B_A3B = mixture(dense("qwen3", 6, 2048, 6144, (32, 4, 128), 151_936), 128, 8, 768)

# Small enough for a CPU, with the heads of real models, so that a card takes the same kernels.
TRIALS = {
    "dense": dense("qwen3", 2, 512, 1024, (4, 2, 128), 512),
    "hybrid": hybrid(4, 256, 512, (2, 1, 256), 512),
    "mixture": mixture(dense("qwen3", 2, 256, 512, (2, 1, 128), 512), 16, 4, 128),
}


def shrunk(config: Config) -> Config:
    """A tiny model of the same family."""
    if "num_experts" in config:
        return mixture(dense("qwen3", 1, 64, 128, (1, 1, 64), 512), 4, 2, 64)
    if "linear_num_key_heads" in config:
        return {**hybrid(2, 64, 128, (1, 1, 64), 512), "full_attention_interval": 2}
    return dense("qwen3", 2, 128, 256, (2, 1, 64), 512)
