//! `cargo xtask parity`: temper and the Python stack, run side by side on the same inputs.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use crate::program::{Options, Program, Step};
use crate::python::Python;
use crate::verdict::Verdict;
use crate::workspace::{self, Binary};
use crate::{gsm8k, process};

#[derive(clap::Args)]
pub struct Args {
    /// The folder that holds datasets/gsm8k_train.jsonl and datasets/gsm8k_test.jsonl.
    data: PathBuf,
    /// Makes only this comparison.
    #[arg(long)]
    only: Option<Comparison>,
    /// The real model: a folder or a Hub name.
    #[arg(long, default_value = crate::MODEL)]
    model: String,
    #[command(flatten)]
    binary: Binary,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Comparison {
    /// Ten steps in f32 on each small checkpoint, dense and in NF4.
    Steps,
    /// The same, from LoftQ's factors.
    Loftq,
    /// PEFT's held-out loss with an adapter that temper trained on the real model.
    Adapter,
    /// The real model's linear weights in NF4.
    Nf4,
}

const ADAPTER_STEPS: usize = 10;
const ADAPTER_BATCH: usize = 4;
const HELD_OUT_PROBLEMS: usize = 32;
const ADAPTER_LIMIT: f64 = 1e-2;

pub fn run(args: &Args) -> Result<()> {
    let wanted = |comparison| args.only.is_none_or(|only| only == comparison);
    let scratch = tempfile::tempdir()?;
    let train = gsm8k::write_chats(&args.data, "train", ADAPTER_STEPS * ADAPTER_BATCH, scratch.path())?;
    let held_out = gsm8k::write_chats(&args.data, "test", HELD_OUT_PROBLEMS, scratch.path())?;
    let temper = args.binary.build(&["--bins", "--examples"])?;
    let quantize = temper.with_file_name("examples").join(workspace::executable("quantize"));
    ensure!(
        quantize.is_file() || !wanted(Comparison::Nf4),
        "{} is missing; run `cargo build --release --workspace --examples`",
        quantize.display()
    );
    let python = Python::set_up()?;

    let mut parity = Parity {
        temper: Program::Temper(&temper),
        peer: Program::Peer(&python),
        scratch: scratch.path(),
        verdict: Verdict::default(),
    };
    if wanted(Comparison::Steps) {
        parity.steps()?;
    }
    if wanted(Comparison::Loftq) {
        parity.loftq()?;
    }
    if wanted(Comparison::Adapter) {
        parity.adapter(&python.model_folder(&args.model)?, &train, &held_out)?;
    }
    if wanted(Comparison::Nf4) {
        parity.nf4(&python, &python.model_folder(&args.model)?, &quantize)?;
    }
    parity.verdict.finish()
}

struct Parity<'a> {
    temper: Program<'a>,
    peer: Program<'a>,
    scratch: &'a Path,
    verdict: Verdict,
}

impl Parity<'_> {
    /// Takes only the options from `expected.json`: both programs' numbers are computed afresh.
    fn steps(&mut self) -> Result<()> {
        #[derive(Deserialize)]
        struct Expected {
            cases: Vec<Case>,
        }
        #[derive(Deserialize)]
        struct Case {
            model: String,
            quantization: String,
            train: Run,
        }
        #[derive(Deserialize)]
        struct Run {
            args: Vec<String>,
        }
        let fixtures = workspace::path("crates/test-support/fixtures");
        let expected =
            fs::read(fixtures.join("expected.json")).context("run `cargo xtask fixtures` first")?;
        let Expected { cases } = serde_json::from_slice(&expected)?;
        ensure!(!cases.is_empty(), "expected.json has no cases; run `cargo xtask fixtures`");

        for Case { model, quantization, train } in cases {
            println!("\n{model}, quantization {quantization}: ten steps in f32");
            let options = Options::within(&fixtures, &train.args);
            let out = self.scratch.join(format!("{model}-{quantization}"));
            self.ten_steps(&options, &out)?;
        }
        Ok(())
    }

    /// Both start from temper's fit, on one packed checkpoint, since each would round its scales differently.
    fn loftq(&mut self) -> Result<()> {
        println!("\nqwen2 in NF4, from LoftQ's factors: ten steps in f32");
        let (fixtures, out) = (workspace::path("crates/test-support/fixtures"), self.scratch.join("loftq"));
        let inputs = Options::default()
            .with("--dataset", fixtures.join("chats.jsonl"))
            .and("--device cpu --dtype f32 --quantization nf4");
        let untrained = (inputs.with("--model", fixtures.join("qwen2")))
            .and("--init-lora-weights loftq --lora-r 4 --max-steps 1 --learning-rate 0");
        let start = self.temper.train(&untrained, &out.join("start"), 1)?.adapter;
        let training = inputs.with("--model", fixtures.join("qwen2-nf4")).with("--adapter", start).and(
            "--shuffle false --max-steps 10 --logging-steps 1 --per-device-train-batch-size 4
             --gradient-accumulation-steps 1 --learning-rate 0.005 --lr-scheduler-type linear",
        );
        self.ten_steps(&training, &out)
    }

    fn ten_steps(&mut self, options: &Options, out: &Path) -> Result<()> {
        let ours = self.temper.train(options, &out.join("temper"), 10)?.steps;
        let theirs = self.peer.train(options, &out.join("peer"), 10)?.steps;
        let pairs = |field: fn(&Step) -> f64| ours.iter().map(field).zip(theirs.iter().map(field));
        self.verdict.close("loss", pairs(|step| step.loss), 1e-4);
        self.verdict.close("gradient norm", pairs(|step| step.grad_norm), 1e-3);
        self.verdict.close("learning rate", pairs(|step| step.learning_rate), 1e-6);
        self.verdict.close("tokens", pairs(|step| step.num_tokens), 0.0);
        Ok(())
    }

    fn adapter(&mut self, model: &Path, train: &Path, held_out: &Path) -> Result<()> {
        println!("\nan adapter trained by temper on GSM8K, in NF4 and bf16, and loaded by PEFT");
        let model =
            Options::default().with("--model", model).and("--device cpu --quantization nf4 --dtype bf16");
        let training = model.with("--dataset", train).and(&format!(
            "--max-steps {ADAPTER_STEPS} --logging-steps 1 --per-device-train-batch-size {ADAPTER_BATCH}
             --learning-rate 1e-3"
        ));
        let run = self.temper.train(&training, &self.scratch.join("adapter-run"), ADAPTER_STEPS)?;

        let base = model.with("--dataset", held_out);
        let adapted = base.with("--adapter", &run.adapter);
        let (before, ours) = (self.temper.eval(&base)?, self.temper.eval(&adapted)?);
        let theirs = self.peer.eval(&adapted)?;
        // Otherwise PEFT could ignore the adapter and still agree.
        self.verdict.check(
            ours.loss < before.loss * (1.0 - 5.0 * ADAPTER_LIMIT),
            format!(
                "the adapter matters: held-out loss {:.4} without it, {:.4} with it",
                before.loss, ours.loss
            ),
        );
        let losses = format!("held-out loss, temper {:.4} and PEFT {:.4}", ours.loss, theirs.loss);
        self.verdict.close(&losses, [(ours.loss, theirs.loss)], ADAPTER_LIMIT);
        self.verdict.check(
            ours.num_tokens == theirs.num_tokens,
            format!("supervised tokens: temper {}, PEFT {}", ours.num_tokens, theirs.num_tokens),
        );
        Ok(())
    }

    fn nf4(&mut self, python: &Python, model: &Path, quantize: &Path) -> Result<()> {
        #[derive(Deserialize)]
        struct Counts {
            tensors: u64,
            weights: u64,
            stored_bytes: u64,
            different_nibbles: u64,
            different_values: u64,
            blocks: u64,
            different_absmax_codes: u64,
        }
        println!("\nthe real model's linear weights in NF4");
        let counts: Counts =
            process::run(python.script("compare_nf4.py").arg(model).arg(quantize))?.json()?;
        self.verdict.check(
            counts.weights > 0,
            format!(
                "{} weights in {} tensors, at {:.3} bits each",
                counts.weights,
                counts.tensors,
                8.0 * counts.stored_bytes as f64 / counts.weights as f64
            ),
        );
        self.verdict.check(
            counts.different_nibbles == 0,
            format!("{} nibbles differ from bitsandbytes'", counts.different_nibbles),
        );
        self.verdict.check(
            counts.different_values == 0,
            format!("{} values differ when bitsandbytes decodes temper's bytes", counts.different_values),
        );
        println!(
            "      {} of {} absmax codes differ; bitsandbytes' CPU encoder does not always take the nearest",
            counts.different_absmax_codes, counts.blocks
        );
        Ok(())
    }
}
