//! `cargo xtask export`: loads every kind of export in transformers and in llama.cpp, and measures memory.

use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result};
use clap::ValueEnum;

use crate::families::Shape;
use crate::program::{Options, Program};
use crate::python::Python;
use crate::verdict::Verdict;
use crate::workspace::Binary;
use crate::{gsm8k, process};

const STEPS: usize = 30;
const BATCH: usize = 4;
const HELD_OUT_CHATS: usize = 32;
const ONE_STEP_ON_EXPERTS: &str = "--max-steps 1 --per-device-train-batch-size 1 \
                                   --lora-target-parameters experts.gate_up_proj experts.down_proj";
const BF16_BYTES: u64 = 2;

#[derive(clap::Args)]
pub struct Args {
    /// The folder that holds datasets/gsm8k_train.jsonl and gsm8k_test.jsonl.
    data: PathBuf,
    /// The folder of llama.cpp's programs, if they are not on PATH.
    #[arg(long, value_name = "DIR")]
    llama_cpp: Option<PathBuf>,
    /// The `ollama` program, to try the Modelfile in a server of the task's own.
    #[arg(long, value_name = "PATH")]
    ollama: Option<PathBuf>,
    /// Runs only these parts.
    #[arg(long, value_enum, num_args = 1..)]
    only: Vec<Part>,
    /// Trains the real model's adapter in this folder, where a later run finds it done.
    #[arg(long, value_name = "DIR")]
    output_dir: Option<PathBuf>,
    #[command(flatten)]
    binary: Binary,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Part {
    /// The merged and NF4 exports of every fixture
    Transformers,
    /// The GGUF of every family, in each type and as a LoRA
    Families,
    /// Every kind of tokenizer, in llama.cpp
    Tokenizers,
    /// Adapters on the embedding and the head, and whole modules, in PEFT, merged and in llama.cpp
    Adapters,
    /// A real model's answers with a new token, in the same three
    NewToken,
    /// A real model's loss in each quantised form
    Bases,
    /// Its answers, tokens and perplexity in llama.cpp
    Answers,
    /// The peak memory of exporting it, and a mixture of experts
    Memory,
}

pub fn run(args: &Args) -> Result<()> {
    let (binary, python, scratch) = (args.binary.build(&[])?, Python::set_up()?, tempfile::tempdir()?);
    let parts = if args.only.is_empty() { Part::value_variants() } else { &args.only };
    let (temper, mut verdict) = (Program::Temper(&binary), Verdict::default());
    let mut script = python.script("check_exports.py");
    let scripted = parts.iter().filter(|part| **part != Part::Memory);
    script.arg(&binary).args(scripted.map(|part| format!("{part:?}").to_lowercase()));
    for (option, path) in [("--llama-cpp", &args.llama_cpp), ("--ollama", &args.ollama)] {
        if let Some(path) = path {
            script.arg(option).arg(std::path::absolute(path)?);
        }
    }

    if parts.contains(&Part::NewToken) {
        script.arg("--model").arg(python.model_folder(crate::MODEL)?);
    }
    if parts.iter().any(|part| matches!(part, Part::Bases | Part::Answers | Part::Memory)) {
        let model = python.model_folder(crate::MODEL)?;
        let out = args.output_dir.as_deref().unwrap_or(scratch.path());
        std::fs::create_dir_all(out)?;
        let options = Options::default()
            .with("--model", &model)
            .with("--dataset", gsm8k::write_chats(&args.data, "train", STEPS * BATCH, out)?)
            .and(&format!("--device cpu --max-steps {STEPS} --per-device-train-batch-size {BATCH}"))
            .and("--gradient-accumulation-steps 1 --logging-steps 1");
        let adapter = temper.train(&options, &out.join("run"), STEPS)?.adapter;
        let chats = gsm8k::write_chats(&args.data, "test", HELD_OUT_CHATS, scratch.path())?;
        script.arg("--adapter").arg(&adapter).arg("--chats").arg(chats);
        if parts.contains(&Part::Memory) {
            memory(&temper, "SmolLM2", &adapter, embedding_weights(&model)?, &mut verdict)?;
            let (mixture, options) = (scratch.path().join("mixture"), options.and(ONE_STEP_ON_EXPERTS));
            let largest = Shape::Mixture.save(&python, &model, &mixture)? / BF16_BYTES;
            let run = temper.train(&options.with("--model", mixture), &scratch.path().join("experts"), 1)?;
            memory(&temper, "a mixture", &run.adapter, largest, &mut verdict)?;
        }
    }
    for (holds, claim) in process::run(&mut script)?.json::<Vec<(bool, String)>>()? {
        verdict.check(holds, claim);
    }
    verdict.finish()
}

fn embedding_weights(model: &Path) -> Result<u64> {
    let config: serde_json::Value = serde_json::from_slice(&std::fs::read(model.join("config.json"))?)?;
    let dims = config["vocab_size"].as_u64().zip(config["hidden_size"].as_u64());
    dims.map(|(rows, columns)| rows * columns).context("the config lacks a size")
}

/// The whole process's peak, against three times a tensor of `largest` weights in f32.
fn memory(
    temper: &Program<'_>,
    name: &str,
    adapter: &Path,
    largest: u64,
    verdict: &mut Verdict,
) -> Result<()> {
    let limit = 3 * 4 * largest;
    for format in ["merged", "nf4", "gguf", "gguf --gguf-type q8_0", "gguf --gguf-type q4_k_m"] {
        let (out, start) = (tempfile::tempdir()?, Instant::now());
        let options = Options::default().with("--adapter", adapter).with("--output-dir", out.path());
        let peak = temper.run("export", &options.and("--format").and(format))?.peak_bytes;
        let (peak, seconds) =
            (peak.context("this system does not report peak memory")?, start.elapsed().as_secs_f64());
        verdict.check(
            peak <= limit,
            format!("{name}, {format}: {} MiB, limit {}; {seconds:.1} s", peak >> 20, limit >> 20),
        );
    }
    Ok(())
}
