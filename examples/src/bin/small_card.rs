//! A 7B coder that is already in NF4, on raw source text, within 8 GB.
//!
//! `cargo run --release --bin small_card [MODEL]`

use temper_examples::{model_or, show};
use trainer::{Bytes, Optimizer, TrainConfig};

fn main() -> anyhow::Result<()> {
    trainer::host_self_checks();
    let mut config =
        TrainConfig::sft(model_or("unsloth/Qwen2.5-Coder-7B-bnb-4bit"), "examples/data/code.jsonl")
            .with_output_dir("runs/small-card");
    // Recomputation and the length of a pass are chosen to fit this.
    config.memory = Some(Bytes(8_000_000_000));
    config.optimizer.optim = Optimizer::PagedAdamW8Bit;

    // Longer files are split, and shorter ones packed together.
    config.data.max_length = 1024;
    config.data.packing = true;
    config.per_device_train_batch_size = 1;
    config.schedule.num_train_epochs = 2.0;

    // The plan needs no weights, so it shows before they are downloaded.
    eprintln!("{}", trainer::plan(&config, show)?);
    println!("{}", trainer::train(&config, show)?.adapter_dir.display());
    Ok(())
}
