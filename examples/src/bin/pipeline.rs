//! Synthetic data, then SFT, DPO and GRPO in a row on Qwen3.5-2B, then a merged model.
//!
//! `TEACHER_URL=URL cargo run --release --bin pipeline [MODEL]`, with the base of an OpenAI-compatible API.

use std::path::Path;

use anyhow::Context;
use temper_examples::{model_or, show};
use trainer::{Base, ExportConfig, Method, ModelOptions, Run, SynthConfig, TrainConfig};

const TASK: &str = "Solve short arithmetic word problems";

fn main() -> anyhow::Result<()> {
    trainer::host_self_checks();
    let teacher = std::env::var("TEACHER_URL").context("set TEACHER_URL to an OpenAI-compatible API")?;
    let (folder, mut base) = (Path::new("runs/pipeline"), Base::default());
    let mut model = ModelOptions::new(model_or("Qwen/Qwen3.5-2B"));

    for (method, name) in [(Method::Sft, "sft"), (Method::Dpo, "dpo"), (Method::Grpo, "grpo")] {
        let mut data =
            SynthConfig::new(TASK, 32, folder.join(format!("{name}.jsonl"))).with_endpoint(&teacher);
        data.method = method;
        // Answers in the tags that GRPO's default reward looks for.
        data.teacher.reasoning = true;

        let mut config = TrainConfig::default().with_output_dir(folder.join(name));
        config.dataset = vec![trainer::synthesize(&data, show)?.path];
        (config.method, config.model) = (method, model.clone());
        // The next stage starts from this adapter, on the weights that are already loaded.
        model.adapter = Some(Run::new(&config).with_base(&mut base).train(show)?.adapter_dir);
    }

    println!("{}", trainer::export(&ExportConfig::new(model, folder.join("merged")), show)?);
    Ok(())
}
