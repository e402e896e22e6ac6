//! `cargo xtask calculator`: GRPO teaches a small model to use a tool for sums that it cannot do alone.
//!
//! A short SFT shows the form of a call, in a minority of its chats. The others answer at once, and are just as
//! right, so only the reward tells the model that its own arithmetic is not to be trusted.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::{Value, json};

use crate::program::{Options, Program};
use crate::verdict::Verdict;
use crate::workspace::{self, Binary};

const SFT_STEPS: usize = 24;
const SFT_BATCH: usize = 6;
/// One chat in so many calls the tool.
const CALL_EVERY: usize = 3;
const GRPO_STEPS: usize = 8;
const GROUPS: usize = 3;
const GROUP_SIZE: usize = 6;
const HELD_OUT: usize = 64;
const LEAST_GAIN: f64 = 0.3;
/// The share of right answers that counts as being unable.
const MOST_ALONE: f64 = 0.1;

#[derive(clap::Args)]
pub struct Args {
    /// Keeps the data and the runs in this folder.
    #[arg(long, value_name = "DIR")]
    output_dir: Option<PathBuf>,
    /// Of both runs and of the evaluations.
    #[arg(long, default_value_t = 42)]
    seed: u64,
    #[command(flatten)]
    binary: Binary,
}

/// Three numbers of five digits, and their total. No two sums have the same first number.
fn sum(index: usize) -> (String, usize) {
    let terms = [48_271, 16_807, 69_623].map(|stride| 10_000 + (index + 1) * stride % 89_989);
    (terms.map(|term| term.to_string()).join(" + "), terms.iter().sum())
}

fn prompt(index: usize) -> Value {
    let (expression, total) = sum(index);
    json!({"prompt": [{"role": "user", "content": format!("What is {expression}?")}], "answer": format!("It is {total}.")})
}

fn chat(index: usize) -> Value {
    let ((expression, total), mut turns) = (sum(index), vec![prompt(index)["prompt"][0].take()]);
    if index.is_multiple_of(CALL_EVERY) {
        let function = json!({"name": "calculator", "arguments": {"expression": expression}});
        turns.push(json!({"role": "assistant", "tool_calls": [{"type": "function", "function": function}]}));
        turns.push(json!({"role": "tool", "content": total.to_string()}));
    }
    turns.push(json!({"role": "assistant", "content": prompt(index)["answer"]}));
    let parameters = json!({"type": "object", "properties": {"expression": {"type": "string"}}});
    let function =
        json!({"name": "calculator", "description": "Adds whole numbers.", "parameters": parameters});
    json!({"messages": turns, "tools": [{"type": "function", "function": function}]})
}

fn write(path: PathBuf, rows: impl Iterator<Item = Value>) -> Result<PathBuf> {
    let text: String = rows.map(|row| format!("{row}\n")).collect();
    fs::write(&path, text).with_context(|| format!("cannot write {}", path.display()))?;
    Ok(path)
}

/// The completions of a GRPO run that called no tool, and those of them that were right.
fn unaided(run: &Path) -> Result<(usize, usize)> {
    let text = fs::read_to_string(run.join("completions.jsonl"))?;
    let mut lines = text.lines().map(serde_json::from_str).collect::<Result<Vec<Value>, _>>()?;
    lines.retain(|line| line["tool_spans"] == json!([]));
    Ok((lines.len(), lines.iter().filter(|line| line["reward"] == 1.0).count()))
}

pub fn run(args: &Args) -> Result<()> {
    let temper = args.binary.build(&[])?;
    let (temper, scratch) = (Program::Temper(&temper), tempfile::tempdir()?);
    let folder = args.output_dir.as_deref().unwrap_or(scratch.path());
    fs::create_dir_all(folder).with_context(|| format!("cannot make {}", folder.display()))?;
    let mut indices = 0..;
    let chats = write(folder.join("chats.jsonl"), indices.by_ref().take(SFT_STEPS * SFT_BATCH).map(chat))?;
    let prompts =
        write(folder.join("prompts.jsonl"), indices.by_ref().take(GRPO_STEPS * GROUPS).map(prompt))?;
    let held_out = write(folder.join("held-out.jsonl"), indices.take(HELD_OUT).map(prompt))?;

    let common = Options::default().and(&format!("--device cpu --seed {}", args.seed));
    let options = (common.with("--model", crate::MODEL).with("--dataset", chats))
        .with("--chat-template", workspace::path("examples/tools/chatml_tools.jinja"))
        .and(&format!("--batch-size {SFT_BATCH} --learning-rate 1e-3"));
    let sft = temper.train(&options, &folder.join("sft"), SFT_STEPS)?;

    let agent = common
        .with("--tools", workspace::path("examples/tools/calculator.py"))
        .and("--method grpo --reward exact --max-completion-length 96 --max-prompt-length 96");
    let options = agent.with("--adapter", &sft.adapter).with("--dataset", prompts).and(&format!(
        "--num-generations {GROUP_SIZE} --batch-size {} --learning-rate 2e-4 --lr-scheduler-type constant",
        GROUPS * GROUP_SIZE
    ));
    let grpo = temper.train(&options, &folder.join("grpo"), GRPO_STEPS)?;

    let measure = |name: &str, adapter: &Path| -> Result<f64> {
        let options = agent.with("--adapter", adapter).with("--dataset", &held_out);
        let once = format!("--num-generations 1 --per-device-eval-batch-size {HELD_OUT} --json");
        let found: Value = temper.run("eval", &options.and(&once))?.json()?;
        let [reward, calls] = ["reward", "tools/call_frequency"].map(|name| found[name].as_f64());
        let (reward, calls) = reward.zip(calls).context("the evaluation has no reward")?;
        println!("{name}: held-out reward {reward:.2}, with {calls:.2} calls for each sum");
        Ok(reward)
    };
    let (before, after) = (measure("after SFT", &sft.adapter)?, measure("after GRPO", &grpo.adapter)?);
    println!("SFT took {:.0} s, and GRPO {:.0} s", sft.seconds, grpo.seconds);

    let (mut verdict, (tries, right)) = (Verdict::default(), unaided(&folder.join("grpo"))?);
    verdict.check(
        tries > 0 && right as f64 <= MOST_ALONE * tries as f64,
        format!("without the tool, {right} of {tries} answers were right"),
    );
    verdict.check(
        after >= before + LEAST_GAIN,
        format!("GRPO took the held-out reward from {before:.2} to {after:.2}; it must rise by {LEAST_GAIN}"),
    );
    verdict.finish()
}
