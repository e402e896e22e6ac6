//! Fine-tunes a small model through the library, then asks it a question without and with the adapter.
//!
//! `cargo run --release --bin fine_tune [MODEL]`

use temper_examples::{model_or, show};
use trainer::{LoraConfig, Message, Prompt, Quantization, Sampling, TrainConfig, Trainer};

fn answer(trainer: &Trainer, question: &str) -> trainer::Result<String> {
    let prompt = Prompt::new(trainer.tokenizer().prompt(&[Message::user(question)])?, 0);
    let mut sampling = Sampling::default();
    sampling.max_completion_length = 48;
    Ok(trainer.sample(&[prompt], &sampling)?.remove(0).remove(0).text)
}

fn main() -> anyhow::Result<()> {
    // With this, a GPU's kernels are checked in child processes, where a fault does no harm.
    trainer::host_self_checks();
    let mut config =
        TrainConfig::sft(model_or("HuggingFaceTB/SmolLM2-135M-Instruct"), "examples/data/train.jsonl")
            .with_quantization(Quantization::Nf4)
            .with_lora(LoraConfig::new(16).with_alpha(32.0))
            .with_output_dir("runs/example");
    config.schedule.learning_rate = Some(1e-3);
    config.schedule.num_train_epochs = 2.0;
    let report = trainer::train(&config, show)?;

    let question = "Why is the sky blue?";
    let mut trainer = Trainer::load(&config.model, |_| {})?;
    println!("before: {}", answer(&trainer, question)?);
    trainer.load_adapter(&report.adapter_dir, config.seed)?;
    println!("after:  {}", answer(&trainer, question)?);
    Ok(())
}
