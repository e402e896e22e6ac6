"""What sets each family apart, at sizes that make a fixture. Epsilons are left at their published defaults.

Every window, and every length at which a family changes its ways, is shorter than the chats.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
import transformers


@dataclass(frozen=True)
class Family:
    model_type: str
    settings: dict[str, Any]
    # The multimodal `model_type` that it is published inside.
    wrapper: str | None = None
    adapter: dict[str, Any] = field(default_factory=dict)
    # Tensors that published checkpoints hold, and that transformers does not read.
    unused: tuple[str, ...] = ()


ONE_LAYER = {"num_hidden_layers": 1}
ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 7}
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 16}
GRANITE = ONE_LAYER | {
    "attention_multiplier": 0.125,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "logits_scaling": 2.0,
    "rms_norm_eps": 1e-5,
}
GEMMA4 = ALTERNATING | {"global_head_dim": 32, "num_attention_heads": 4, "final_logit_softcapping": 3.0}
GPT_OSS = ALTERNATING | {
    "num_local_experts": 3,
    "num_experts_per_tok": 2,
    "router_aux_loss_coef": 0.5,
    "swiglu_limit": 1.5,
    "rope_parameters": YARN | {"truncate": False},
}


def long_rope(context: int, pairs: int) -> dict[str, Any]:
    factors = {"short_factor": [1.0 + pair / 8 for pair in range(pairs)]}
    factors["long_factor"] = [1.5 + pair for pair in range(pairs)]
    parameters = {"rope_type": "longrope", "partial_rotary_factor": 0.75, **factors}
    return {"original_max_position_embeddings": context, "rope_parameters": parameters}


FAMILIES = {
    "gemma3": Family(
        "gemma3_text",
        ALTERNATING
        | {
            "query_pre_attn_scalar": 12,
            "rope_parameters": {"full_attention": {"rope_type": "linear", "factor": 8.0}},
        },
        wrapper="gemma3",
        adapter={"trainable_token_indices": [2, 1]},
    ),
    "gemma4": Family(
        "gemma4_text",
        GEMMA4
        | {
            "num_hidden_layers": 4,
            "layer_types": ["sliding_attention", "full_attention"] * 2,
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 64,
            "vocab_size_per_layer_input": 300,
        },
        wrapper="gemma4",
        adapter={"trainable_token_indices": {"embed_tokens": [2, 1]}},
        unused=("model.language_model.layers.3.self_attn.k_norm.weight",),
    ),
    "gemma4_moe": Family(
        "gemma4_text",
        GEMMA4
        | {
            "num_key_value_heads": 2,
            "num_global_key_value_heads": 1,
            "attention_k_eq_v": True,
            "hidden_size_per_layer_input": 0,
            "enable_moe_block": True,
            "num_experts": 4,
            "top_k_experts": 2,
            "moe_intermediate_size": 16,
        },
    ),
    "glm": Family("glm", ONE_LAYER),
    "glm4": Family("glm4", ONE_LAYER),
    "gpt_oss": Family("gpt_oss", GPT_OSS | ONE_LAYER | {"layer_types": ["sliding_attention"]}),
    "gpt_oss-mxfp4": Family(
        "gpt_oss", GPT_OSS, adapter={"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    ),
    "granite": Family("granite", GRANITE),
    "granite4": Family(
        "granitemoehybrid",
        GRANITE
        | {
            "layer_types": ["full_attention"],
            "num_local_experts": 0,
            "num_experts_per_tok": 0,
            "shared_intermediate_size": 128,
            "position_embedding_type": "rope",
            "router_aux_loss_coef": 0.0,
        },
    ),
    "lfm2": Family(
        "lfm2",
        {"layer_types": ["full_attention", "conv"], "intermediate_size": 80, "block_multiple_of": 32},
    ),
    "mistral3": Family(
        "ministral3",
        ONE_LAYER
        | {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3}},
        wrapper="mistral3",
    ),
    "olmo2": Family("olmo2", ONE_LAYER | {"rms_norm_eps": 1e-6}),
    "olmo3": Family(
        "olmo3", ALTERNATING | {"rms_norm_eps": 1e-6, "rope_parameters": {"full_attention": YARN}}
    ),
    "phi3": Family("phi3", ONE_LAYER | long_rope(256, 6) | {"sliding_window": 9}),
    "phi3-long": Family("phi3", ONE_LAYER | long_rope(4, 6)),
    "smollm3": Family("smollm3", {"no_rope_layers": [1, 0]}),
}

TOWER = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
TOWERS: dict[str, dict[str, Any]] = {
    "gemma3": {"vision_config": TOWER | {"image_size": 4, "patch_size": 2}, "mm_tokens_per_image": 4},
    "gemma4": {
        "vision_config": TOWER
        | {"num_key_value_heads": 1, "head_dim": 8, "patch_size": 2, "position_embedding_size": 4}
    },
    "mistral3": {
        "vision_config": TOWER | {"model_type": "pixtral", "image_size": 4, "patch_size": 2, "head_dim": 8}
    },
}


def wrap(model: Any, wrapper: str) -> Any:
    """The text `model` beside a tiny vision tower."""
    tied = {"tie_word_embeddings": model.config.tie_word_embeddings}
    config = transformers.AutoConfig.for_model(wrapper, text_config=model.config, **TOWERS[wrapper], **tied)
    whole = transformers.AutoModelForImageTextToText.from_config(config).to(torch.bfloat16)
    whole.model.language_model.load_state_dict(model.model.state_dict())
    whole.lm_head.load_state_dict(model.lm_head.state_dict())
    return whole
