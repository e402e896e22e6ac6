//! Llama and Qwen language models, loaded from Hugging Face checkpoints.
