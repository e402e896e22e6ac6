//! Plain bf16 LoRA on a hybrid mixture of experts, from prompts and completions. The weights take 70 GB.
//!
//! `cargo run --release --bin hybrid_mixture [MODEL]`

use temper_examples::{model_or, show};
use trainer::{LoraConfig, Precision, Quantization, Targets, TrainConfig};

fn main() -> anyhow::Result<()> {
    trainer::host_self_checks();
    // The layers are found in the model: attention, the delta rule's projections and the shared expert.
    let lora = LoraConfig::new(8).with_alpha(16.0).with_targets(Targets::AllLinear);
    let mut config = TrainConfig::sft(model_or("Qwen/Qwen3.6-35B-A3B"), "examples/data/completions.jsonl")
        .with_quantization(Quantization::None)
        .with_lora(lora)
        .with_output_dir("runs/hybrid-mixture");
    config.model.dtype = Some(Precision::Bf16);

    println!("{}", trainer::train(&config, show)?.adapter_dir.display());
    Ok(())
}
