//! The temper program: LoRA and QLoRA fine-tuning of language models.

fn main() {}
