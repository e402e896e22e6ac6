//! `cargo xtask orders`: the README's result. A small model learns to turn orders into JSON, on a CPU.

pub mod data;
mod plot;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::program::{Options, Program};
use crate::verdict::Verdict;
use crate::workspace::Binary;
use data::{HELD_OUT, Order, TRAIN};

const INSTRUCTION: &str =
    "Write the order as JSON with the keys item, quantity, city and time (24-hour HH:MM).";
const STEPS: usize = 80;
const BATCH: usize = 8;
const SCORED_EVERY: usize = 20;
const HELD_OUT_ORDERS: usize = 100;
/// By how much training must beat examples in the prompt: several times the error of so few orders.
const LEAST_GAIN: f64 = 0.25;

#[derive(clap::Args)]
pub struct Args {
    /// Keeps the data, the run and the answers in this folder.
    #[arg(long, value_name = "DIR")]
    output_dir: Option<PathBuf>,
    /// Writes the plot; the README's is docs/orders.svg.
    #[arg(long, value_name = "FILE")]
    plot: Option<PathBuf>,
    #[command(flatten)]
    binary: Binary,
}

pub fn run(args: &Args) -> Result<()> {
    let temper = args.binary.build(&[])?;
    let (temper, scratch) = (Program::Temper(&temper), tempfile::tempdir()?);
    let folder = args.output_dir.as_deref().unwrap_or(scratch.path());
    fs::create_dir_all(folder).with_context(|| format!("cannot make {}", folder.display()))?;
    let (training, held_out) = (TRAIN.orders(STEPS * BATCH, 1), HELD_OUT.orders(HELD_OUT_ORDERS, 3));

    let model = Options::default().with("--model", crate::MODEL).and("--device cpu");
    let options =
        model.with("--dataset", write_chats(&folder.join("train.jsonl"), &training, &[])?).and(&format!(
            "--batch-size {BATCH} --learning-rate 1e-3 --save-steps {SCORED_EVERY} --save-total-limit 0"
        ));
    let run = temper.train(&options, &folder.join("run"), STEPS)?;
    println!("{STEPS} steps in {:.0} s", run.steps[STEPS - 1].elapsed_s);

    let score = |name: &str, options: &Options| {
        let answers = temper.run("generate", &options.and("--max-completion-length 64"))?.stdout;
        fs::write(folder.join(format!("answers-{name}.jsonl")), &answers)?;
        share_right(&answers, &held_out).inspect(|share| println!("{name}: {:.0}% right", share * 100.0))
    };
    let with_examples = write_chats(&folder.join("held-out-prompted.jsonl"), &held_out, &training[..3])?;
    let prompted = score("prompted", &model.with("--prompts", with_examples))?;
    let plain = model.with("--prompts", write_chats(&folder.join("held-out.jsonl"), &held_out, &[])?);
    let mut scores = vec![(0, score("step-0", &plain)?)];
    for step in (SCORED_EVERY..=STEPS).step_by(SCORED_EVERY) {
        let checkpoint = folder.join(format!("run/checkpoint-{step}"));
        scores.push((step, score(&format!("step-{step}"), &plain.with("--adapter", checkpoint))?));
    }
    if let Some(path) = &args.plot {
        fs::write(path, plot::svg(&scores, prompted))
            .with_context(|| format!("cannot write {}", path.display()))?;
    }

    let (before, after) = (prompted.max(scores[0].1), scores[scores.len() - 1].1);
    let mut verdict = Verdict::default();
    verdict.check(
        after >= before + LEAST_GAIN,
        format!(
            "held-out score {before:.2} at best untrained, {after:.2} trained; it must rise by {LEAST_GAIN}"
        ),
    );
    verdict.finish()
}

/// A chat for each order, in which `examples` have been answered first.
fn write_chats(path: &Path, orders: &[Order], examples: &[Order]) -> Result<PathBuf> {
    let turn = |role: &str, content: &str| json!({ "role": role, "content": content });
    let exchange = |order: &Order| [turn("user", &order.text), turn("assistant", &order.record.to_string())];
    let chat = |order| {
        let mut turns = vec![turn("system", INSTRUCTION)];
        turns.extend(examples.iter().chain([order]).flat_map(exchange));
        format!("{}\n", json!({ "messages": turns }))
    };
    let text: String = orders.iter().map(chat).collect();
    fs::write(path, text).with_context(|| format!("cannot write {}", path.display()))?;
    Ok(path.to_owned())
}

/// `answers` is what `temper generate --prompts` printed.
fn share_right(answers: &str, orders: &[Order]) -> Result<f64> {
    ensure!(answers.lines().count() == orders.len(), "expected {} answers:\n{answers}", orders.len());
    let mut right = 0;
    for (line, order) in answers.lines().zip(orders) {
        let answer: Value = serde_json::from_str(line)?;
        let completion = answer["completion"].as_str().context("an answer has no completion")?;
        right += u32::from(data::is_right(completion, &order.record));
    }
    Ok(f64::from(right) / orders.len() as f64)
}
