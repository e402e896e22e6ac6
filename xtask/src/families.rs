//! `cargo xtask families`: published configs, PEFT on every kind of adapter, LoftQ, and loading's memory.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::program::{Options, Program};
use crate::python::Python;
use crate::verdict::Verdict;
use crate::workspace::Binary;
use crate::{gsm8k, process, workspace};

const HELD_OUT_CHATS: usize = 32;
/// The least share of the loss that NF4 costs which LoftQ must win back.
const LOFTQ_SHARE: f64 = 0.1;

#[derive(clap::Args)]
pub struct Args {
    /// The folder that holds configs/ and datasets/gsm8k_test.jsonl.
    data: PathBuf,
    #[command(flatten)]
    binary: Binary,
}

/// A published model's widths, with few enough layers for a small machine.
#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Shape {
    /// Qwen3.5: three delta-rule layers to each layer of attention
    Hybrid,
    /// Qwen3.5-MoE: 8 of 64 experts, and a shared one
    Mixture,
    /// Gemma 3 1B: GELU, four norms a layer, and heads of 256
    Gemma,
    /// gpt-oss: sinks, and 4 of 8 biased experts
    GptOss,
}

impl Shape {
    /// Saves random weights and `tokenizer` in `out`, and returns the bytes of the largest tensor.
    pub fn save(self, python: &Python, tokenizer: &Path, out: &Path) -> Result<u64> {
        let name = format!("{self:?}").to_lowercase();
        process::run(python.script("make_shape.py").arg(name).arg(tokenizer).arg(out))?.json()
    }
}

pub fn run(args: &Args) -> Result<()> {
    let (binary, python, scratch) = (args.binary.build(&[])?, Python::set_up()?, tempfile::tempdir()?);
    let (temper, model) = (Program::Temper(&binary), python.model_folder(crate::MODEL)?);
    let mut verdict = Verdict::default();

    let checked =
        process::run(python.script("check_families.py").arg(&binary).arg(args.data.join("configs")))?;
    checked.json::<Vec<(bool, String)>>()?.into_iter().for_each(|(holds, claim)| verdict.check(holds, claim));

    let chats = gsm8k::write_chats(&args.data, "test", HELD_OUT_CHATS, scratch.path())?;
    let options = Options::default().with("--model", &model).with("--dataset", chats).and("--device cpu");
    loftq(&temper, &options, scratch.path(), &mut verdict)?;

    let mixture = scratch.path().join("mixture");
    let largest = Shape::Mixture.save(&python, &model, &mixture)?;
    loading_memory(&temper, &mixture, largest, &mut verdict)?;
    verdict.finish()
}

fn loftq(temper: &Program<'_>, options: &Options, scratch: &Path, verdict: &mut Verdict) -> Result<()> {
    let untrained = options
        .and("--init-lora-weights loftq --max-steps 1 --learning-rate 0 --per-device-train-batch-size 1");
    let adapter = temper.train(&untrained, &scratch.join("loftq"), 1)?.adapter;
    let dense = temper.eval(&options.and("--quantization none"))?.loss;
    let plain = temper.eval(&options.and("--quantization nf4"))?.loss;
    let fitted = temper.eval(&options.with("--adapter", adapter))?.loss;
    let claim =
        format!("loss before training: unquantised {dense:.4}, LoftQ {fitted:.4}, plain NF4 {plain:.4}");
    verdict.check((fitted - dense).abs() < (1.0 - LOFTQ_SHARE) * (plain - dense), claim);
    Ok(())
}

/// The peak of a run that loads a model and writes one token, less that of a run on a tiny model.
fn loading_memory(temper: &Program<'_>, model: &Path, largest: u64, verdict: &mut Verdict) -> Result<()> {
    let options =
        Options::default().and("--device cpu --quantization nf4 --max-completion-length 1 --prompt Hi");
    let tiny = workspace::path("crates/test-support/fixtures/qwen3_5_moe");
    let [idle, loaded] = [&tiny, model].map(|model| temper.run("generate", &options.with("--model", model)));
    let (idle, loaded) = (idle?, loaded?);
    let used = loaded.peak_bytes.zip(idle.peak_bytes).map(|(peak, idle)| peak.saturating_sub(idle) >> 20);
    let used = used.context("this system does not report peak memory")?;
    let packed = loaded
        .stderr
        .split_once(" MiB")
        .and_then(|(before, _)| before.rsplit(' ').next()?.parse::<u64>().ok());
    let (packed, largest) = (packed.context("temper did not say how large the model is")?, largest >> 20);
    let claim =
        format!("loading takes {used} MiB, for a model of {packed} MiB whose largest tensor has {largest}");
    verdict.check(10 * used <= 11 * (packed + largest), claim);
    Ok(())
}
