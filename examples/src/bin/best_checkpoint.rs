//! Qwen3-1.7B with packing, loss on the last turn, thinking off and paged 8-bit AdamW. It ends with the
//! checkpoint that evaluated best. Interrupt it and start it again, and it resumes.
//!
//! `cargo run --release --bin best_checkpoint [MODEL]`

use temper_examples::{model_or, show};
use trainer::chat_data::LossOn;
use trainer::{Optimizer, TrainConfig};

fn main() -> anyhow::Result<()> {
    trainer::host_self_checks();
    let mut config = TrainConfig::sft(model_or("Qwen/Qwen3-1.7B"), "examples/data/dialogues.jsonl")
        .with_output_dir("runs/best-checkpoint");
    config.model.template.enable_thinking = Some(false);
    config.data.loss_on = LossOn::LastAssistant;
    config.data.packing = true;
    config.data.max_length = 512;
    config.per_device_train_batch_size = 1;

    config.optimizer.optim = Optimizer::PagedAdamW8Bit;
    config.schedule.num_train_epochs = 3.0;

    config.data.eval_split = Some(0.2);
    config.evaluation.eval_steps = Some(4.0);
    config.checkpoints.save_steps = 4.0;
    config.evaluation.load_best_model_at_end = true;

    eprintln!("other programs can follow {}", config.output_dir.join("status.json").display());
    let report = trainer::train(&config, show)?;
    println!("{}: step {} of {}", report.adapter_dir.display(), report.adapter_step, report.steps);
    Ok(())
}
