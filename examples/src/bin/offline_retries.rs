//! Reads a `.env` file, loads Qwen2.5-Coder-7B once from the offline cache, and trains with retries.
//!
//! `cargo run --release --bin offline_retries [MODEL]`

use temper_examples::show;
use trainer::{Base, Layers, Run};

fn main() -> anyhow::Result<()> {
    trainer::host_self_checks();
    let mut layers = Layers::default().file("examples/offline_retries.env", show)?;
    if let Some(model) = std::env::args().nth(1) {
        layers = layers.set("model", &model)?;
    }
    let mut config = layers.config()?;

    // A short trial and then the run itself. `base` keeps the weights between them.
    let mut base = Base::default();
    for is_trial in [true, false] {
        config.smoke = is_trial;
        let report = Run::new(&config).with_base(&mut base).train(show)?;
        println!("{}", report.adapter_dir.display());
    }
    Ok(())
}
