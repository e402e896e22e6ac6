//! Published models' shapes, as bare configs, for which `bench` makes up weights.

use serde_json::{Value, json};

pub fn qwen2_5_7b() -> Value {
    json!({
        "model_type": "qwen2", "hidden_size": 3584, "intermediate_size": 18_944, "num_hidden_layers": 28,
        "num_attention_heads": 28, "num_key_value_heads": 4, "vocab_size": 152_064, "tie_word_embeddings": false,
    })
}

/// Its heads have 64 values.
pub fn qwen2_5_0_5b() -> Value {
    json!({
        "model_type": "qwen2", "hidden_size": 896, "intermediate_size": 4864, "num_hidden_layers": 24,
        "num_attention_heads": 14, "num_key_value_heads": 2, "vocab_size": 151_936, "tie_word_embeddings": true,
    })
}

pub fn qwen3_1_7b() -> Value {
    json!({
        "model_type": "qwen3", "hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 28,
        "num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128, "vocab_size": 151_936,
        "tie_word_embeddings": true,
    })
}

/// Three layers in four use the delta rule, and the others have heads of 256 values.
pub fn qwen3_5_2b() -> Value {
    json!({
        "model_type": "qwen3_5_text", "hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 24,
        "num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 256, "full_attention_interval": 4,
        "linear_num_key_heads": 16, "linear_num_value_heads": 16, "linear_key_head_dim": 128,
        "linear_value_head_dim": 128, "linear_conv_kernel_dim": 4, "vocab_size": 248_320, "tie_word_embeddings": true,
    })
}

pub fn qwen3_30b_a3b() -> Value {
    json!({
        "model_type": "qwen3_moe", "hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 48,
        "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128, "num_experts": 128,
        "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": true, "vocab_size": 151_936,
        "tie_word_embeddings": false,
    })
}

/// Five layers in six have a window.
pub fn gemma3_4b() -> Value {
    json!({
        "model_type": "gemma3_text", "hidden_size": 2560, "intermediate_size": 10_240, "num_hidden_layers": 34,
        "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "sliding_window": 1024,
        "vocab_size": 262_208,
    })
}

pub fn gpt_oss_20b() -> Value {
    json!({
        "model_type": "gpt_oss", "hidden_size": 2880, "intermediate_size": 2880, "num_hidden_layers": 24,
        "num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64, "num_local_experts": 32,
        "num_experts_per_tok": 4, "vocab_size": 201_088, "quantization_config": {"quant_method": "mxfp4"},
    })
}

pub fn with_layers(mut config: Value, layers: u64) -> Value {
    config["num_hidden_layers"] = layers.into();
    config
}

/// The same widths, and so the same kernels, in few layers and with a small vocabulary.
pub fn shortened(mut config: Value) -> Value {
    config["vocab_size"] = 32_768.into();
    let layers = config["full_attention_interval"].as_u64().unwrap_or(2);
    with_layers(config, layers)
}
