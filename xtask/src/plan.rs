//! `cargo xtask plan`: the memory that `temper plan` expects, against the peak of a real run.

use std::path::PathBuf;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::gsm8k;
use crate::program::{Options, Program};
use crate::verdict::Verdict;
use crate::workspace::Binary;

const LIMIT: f64 = 0.1;
const STEPS: usize = 2;

/// A model, the chats to read, and options that set the length of a pass.
const CASES: [(&str, usize, &str); 3] = [
    (crate::MODEL, 12, "--batch-size 6"),
    (
        crate::MODEL,
        17,
        "--packing --max-length 2048 --batch-size 1 --gradient-checkpointing true --lora-r 64",
    ),
    ("HuggingFaceTB/SmolLM2-360M-Instruct", 4, "--batch-size 2 --quantization none --optim adamw_8bit"),
];

#[derive(clap::Args)]
pub struct Args {
    /// The folder that holds datasets/gsm8k_train.jsonl.
    data: PathBuf,
    #[command(flatten)]
    binary: Binary,
}

pub fn run(args: &Args) -> Result<()> {
    let temper = args.binary.build(&[])?;
    let (temper, mut verdict) = (Program::Temper(&temper), Verdict::default());
    for (model, chats, more) in CASES {
        let scratch = tempfile::tempdir()?;
        let dataset = gsm8k::write_chats(&args.data, "train", chats, scratch.path())?;
        let options = Options::default()
            .with("--dataset", dataset)
            .and(&format!("--model {model} --device cpu --max-steps {STEPS} {more}"));
        let plan: Value = temper.run("plan", &options.and("--json"))?.json()?;
        let expected = plan["peak_bytes"].as_f64().context("the plan has no peak")?;
        let run = temper.train(&options, &scratch.path().join("run"), STEPS)?;
        let found = run.peak_bytes.context("this system does not report peak memory")? as f64;
        let [planned, measured] = [expected, found].map(|bytes| bytes / f64::from(1 << 20));
        verdict.close(
            &format!("{model} {more}: {planned:.0} MiB planned, {measured:.0} measured"),
            [(expected, found)],
            LIMIT,
        );
    }
    verdict.finish()
}
