//! Fine-tunes a small model through the library, then asks it a question without and with the adapter.
//!
//! `cargo run --release --bin fine_tune [MODEL]`

use trainer::{Event, LoraConfig, Message, Prompt, Quantization, Sampling, TrainConfig, Trainer};

const CHATS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/data/train.jsonl");

fn answer(trainer: &Trainer, question: &str) -> trainer::Result<String> {
    let prompt = Prompt::new(trainer.tokenizer().prompt(&[Message::user(question)])?, 0);
    let mut sampling = Sampling::default();
    sampling.max_completion_length = 48;
    Ok(trainer.sample(&[prompt], &sampling)?.remove(0).remove(0).text)
}

fn main() -> trainer::Result<()> {
    let model = std::env::args().nth(1).unwrap_or("HuggingFaceTB/SmolLM2-135M-Instruct".into());
    let mut config = TrainConfig::sft(model, CHATS)
        .with_quantization(Quantization::Nf4)
        .with_lora(LoraConfig::new(16).with_alpha(32.0))
        .with_output_dir("runs/example");
    config.schedule.learning_rate = Some(1e-3);
    config.schedule.num_train_epochs = 2.0;
    let report = trainer::train(&config, |event| {
        if !matches!(event, Event::Progress { .. }) {
            eprintln!("{event}");
        }
    })?;

    let question = "Why is the sky blue?";
    let mut trainer = Trainer::load(&config.model, |_| {})?;
    println!("before: {}", answer(&trainer, question)?);
    trainer.load_adapter(&report.adapter_dir, config.seed)?;
    println!("after:  {}", answer(&trainer, question)?);
    Ok(())
}
