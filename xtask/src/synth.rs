//! `cargo xtask synth`: makes data with a real `llama-server`, and trains on it by each method.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::llama_server::{KEY, Server};
use crate::program::{Options, Program};
use crate::verdict::Verdict;
use crate::workspace::Binary;

const TASK: &str = "Answer simple questions about world geography in a few words.";
/// The name that the server gives its model.
const ALIAS: &str = "teacher";
const STEPS: usize = 2;

#[derive(clap::Args)]
pub struct Args {
    /// The folder that holds `llama-server`, if it is not on the PATH.
    #[arg(long, value_name = "DIR")]
    llama_cpp: Option<PathBuf>,
    /// The model to serve: a folder or a Hub name, which is exported first, or a GGUF file.
    #[arg(long, default_value = "HuggingFaceTB/SmolLM2-360M-Instruct")]
    teacher: String,
    /// The model to train: a folder or a Hub name.
    #[arg(long, default_value = crate::MODEL)]
    model: String,
    /// The methods to check.
    #[arg(long, num_args = 1.., default_values = ["sft", "dpo", "grpo"], value_parser = ["sft", "dpo", "grpo"])]
    methods: Vec<String>,
    /// The records for each.
    #[arg(long, default_value_t = 2)]
    records: usize,
    /// Keeps the records in this folder, and goes on from those that are there.
    #[arg(long, value_name = "DIR")]
    keep: Option<PathBuf>,
    #[command(flatten)]
    binary: Binary,
}

pub fn run(args: &Args) -> Result<()> {
    let temper = args.binary.build(&[])?;
    let temper = Program::Temper(&temper);
    let scratch = tempfile::tempdir()?;
    let gguf = gguf(&temper, &args.teacher, &scratch.path().join("teacher"))?;
    let options = ["--model".as_ref(), &*gguf, "--alias".as_ref(), ALIAS.as_ref()];
    let server = Server::start(args.llama_cpp.as_deref(), &options, &scratch.path().join("server.log"))?;

    let mut verdict = Verdict::default();
    for method in &args.methods {
        let file = args.keep.as_deref().unwrap_or(scratch.path()).join(format!("{method}.jsonl"));
        let options = Options::default()
            .with("--task", TASK)
            .with("--synthetic-path", &file)
            .and(&format!(
                "--method {method} --num-synthetic {} --teacher-url http://{}/v1",
                args.records, server.address
            ))
            .and("--teacher-max-tokens 128 --max-calls 400");
        let began = Instant::now();
        let made: Value = temper.run("synth", &options.and("--json").env("TEACHER_API_KEY", KEY))?.json()?;
        println!("{method}, in {:.0} s: {made}", began.elapsed().as_secs_f64());
        let rows = fs::read_to_string(&file)?
            .lines()
            .map(serde_json::from_str)
            .collect::<Result<Vec<Value>, _>>()?;
        let sound = rows.iter().filter(|row| is_sound(row, method)).count();
        verdict.check(
            sound == args.records && rows.len() == sound,
            format!("{method}: {sound} of {} records are scored, signed and in form", rows.len()),
        );

        // Without the key, so that any further call would fail.
        let mut training = options.with("--model", &args.model).and(&format!(
            "--use-agentic --max-steps {STEPS} --logging-steps 1 --per-device-train-batch-size 4"
        ));
        if method == "grpo" {
            // Completions that are all cut off before an answer tie at zero, and teach nothing.
            training = training.and("--num-generations 4 --max-completion-length 96");
        }
        let steps = temper.train(&training, &scratch.path().join(method), STEPS)?.steps;
        let norms: Vec<_> = steps.iter().map(|step| step.grad_norm).collect();
        verdict.check(
            norms.iter().any(|norm| *norm > 0.0),
            format!("{method}: trained on them, with gradient norms {norms:.3?}"),
        );
    }
    verdict.finish()
}

fn is_sound(row: &Value, method: &str) -> bool {
    let score = row["score"].as_u64().unwrap_or(0);
    let has_form = match method {
        "sft" => row["messages"][1]["role"] == "assistant",
        "dpo" => {
            row["rejected_score"].as_u64().is_some_and(|lower| lower < score)
                && row["chosen"] != row["rejected"]
        }
        _ => (row["completion"][0]["content"].as_str().zip(row["answer"].as_str()))
            .is_some_and(|(turn, answer)| turn.ends_with(&format!("</reasoning><answer>{answer}</answer>"))),
    };
    has_form && (2..=4).contains(&score) && row["teacher"] == ALIAS && row["judge"] == ALIAS
}

fn gguf(temper: &Program<'_>, teacher: &str, folder: &Path) -> Result<PathBuf> {
    let is_gguf = |path: &PathBuf| path.extension().is_some_and(|ending| ending == "gguf");
    if is_gguf(&teacher.into()) {
        return Ok(teacher.into());
    }
    let options = Options::default().with("--model", teacher).with("--output-dir", folder);
    temper.run("export", &options.and("--format gguf --gguf-type q8_0"))?;
    fs::read_dir(folder)?
        .flatten()
        .map(|entry| entry.path())
        .find(is_gguf)
        .context("the export has no GGUF file")
}
