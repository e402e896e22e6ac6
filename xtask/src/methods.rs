//! `cargo xtask methods`: DPO, GRPO and 8-bit AdamW on a real model, and the first two's speed.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::{Value, json};

use crate::bench::Processor;
use crate::gsm8k;
use crate::program::{Options, Program, Training};
use crate::python::Python;
use crate::verdict::Verdict;
use crate::workspace::Binary;

const TIMED_STEPS: usize = 4;

#[derive(clap::Args)]
pub struct Args {
    /// The folder that holds datasets/preference_alpaca.json and datasets/gsm8k_*.jsonl.
    data: PathBuf,
    /// A folder or a Hub name.
    #[arg(long, default_value = crate::MODEL)]
    model: String,
    /// Runs only these parts.
    #[arg(long, value_enum, num_args = 1..)]
    only: Vec<Part>,
    #[command(flatten)]
    binary: Binary,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Part {
    Dpo,
    Grpo,
    #[value(name = "adamw-8bit")]
    AdamW8Bit,
    DpoSpeed,
    GrpoSpeed,
}

struct Bench<'a> {
    args: &'a Args,
    temper: Program<'a>,
    scratch: &'a Path,
    verdict: Verdict,
}

pub fn run(args: &Args) -> Result<()> {
    let (temper, scratch) = (args.binary.build(&[])?, tempfile::tempdir()?);
    let mut bench = Bench {
        args,
        temper: Program::Temper(&temper),
        scratch: scratch.path(),
        verdict: Verdict::default(),
    };
    let parts = <Part as clap::ValueEnum>::value_variants();
    for part in parts.iter().filter(|part| args.only.is_empty() || args.only.contains(part)) {
        match part {
            Part::Dpo => bench.dpo_learns()?,
            Part::Grpo => bench.grpo_learns()?,
            Part::AdamW8Bit => bench.adamw_8bit_keeps_up()?,
            Part::DpoSpeed => bench.dpo_speed()?,
            Part::GrpoSpeed => bench.grpo_speed()?,
        }
    }
    bench.verdict.finish()
}

fn seconds_per_step(run: &Training) -> f64 {
    (run.steps[TIMED_STEPS - 1].elapsed_s - run.steps[0].elapsed_s) / (TIMED_STEPS - 1) as f64
}

impl Bench<'_> {
    fn write(&self, name: &str, rows: impl Iterator<Item = Value>) -> Result<PathBuf> {
        let path = self.scratch.join(name);
        fs::write(&path, rows.map(|row| format!("{row}\n")).collect::<String>())?;
        Ok(path)
    }

    fn model(&self) -> Options {
        Options::default().with("--model", &self.args.model).and("--quantization nf4")
    }

    /// An evaluation before and after training.
    fn before_and_after(
        &self,
        name: &str,
        held_out: &Options,
        training: &Options,
        steps: usize,
    ) -> Result<[Value; 2]> {
        let training = training.and(&format!("--max-steps {steps} --eval-strategy no --sample-answers 0"));
        let run = self.temper.train(&training, &self.scratch.join(name), steps)?;
        let evaluate = |options: Options| self.temper.run("eval", &options.and("--json"))?.json();
        Ok([evaluate(held_out.clone())?, evaluate(held_out.with("--adapter", run.adapter))?])
    }

    fn dpo_learns(&mut self) -> Result<()> {
        let pairs = self
            .model()
            .with("--dataset", self.args.data.join("datasets/preference_alpaca.json"))
            .and("--method dpo --eval-split 100");
        let results = self.before_and_after("dpo", &pairs, &pairs.and("--learning-rate 5e-4"), 30)?;
        // TRL's `rewards/accuracies` starts at 0 by its definition, so it must beat chance instead.
        let [before, after] =
            results.each_ref().map(|result| result["logps/accuracies"].as_f64().unwrap_or(f64::NAN));
        let by_reward = results[1]["rewards/accuracies"].as_f64().unwrap_or(f64::NAN);
        self.verdict.check(
            after > before && by_reward > 0.5,
            format!("DPO, 30 steps: the chosen answer is likelier in {before:.2} -> {after:.2} of held-out pairs; rewards/accuracies {by_reward:.2}"),
        );
        Ok(())
    }

    fn grpo_learns(&mut self) -> Result<()> {
        // Every pair of numbers from 1 to 20, once.
        let sum = |index: u32| {
            let (a, b) = (index / 20 + 1, index % 20 + 1);
            json!({"prompt": [{"role": "user", "content": format!("What is {a} + {b}?")}], "answer": (a + b).to_string()})
        };
        let sums = self.model().with("--dataset", self.write("sums.jsonl", (0..400).map(sum))?);
        let sums = sums.and(
            "--method grpo --reward numeric --num-generations 8 --max-completion-length 16 --eval-split 24",
        );
        let training =
            sums.and("--per-device-train-batch-size 16 --learning-rate 3e-4 --lr-scheduler-type constant");
        let [before, after] = self
            .before_and_after("grpo", &sums, &training, 30)?
            .map(|result| result["reward"].as_f64().unwrap_or(f64::NAN));
        self.verdict.check(
            after >= before + 0.4,
            format!("GRPO, 30 steps: held-out reward {before:.2} -> {after:.2}; it must rise by 0.4"),
        );
        Ok(())
    }

    fn adamw_8bit_keeps_up(&mut self) -> Result<()> {
        let [train, test] = [("train", 60), ("test", 24)]
            .map(|(split, count)| gsm8k::write_chats(&self.args.data, split, count, self.scratch));
        let (training, held_out) =
            (self.model().with("--dataset", train?), self.model().with("--dataset", test?));
        let result = |optimizer: &str| -> Result<(f64, f64)> {
            let (options, out) = (
                format!("--optim {optimizer} --batch-size 2 --max-steps 30 --learning-rate 5e-4"),
                self.scratch.join(optimizer),
            );
            let run = self.temper.train(&training.and(&options), &out, 30)?;
            let bytes = out.join("checkpoint-30/optimizer.safetensors").metadata()?.len();
            Ok((self.temper.eval(&held_out.with("--adapter", run.adapter))?.loss, bytes as f64))
        };
        let ((loss, bytes), (f32_loss, f32_bytes)) = (result("adamw_8bit")?, result("adamw_torch")?);
        self.verdict.close(
            &format!("8-bit AdamW's held-out loss {loss:.4}, and f32's {f32_loss:.4}"),
            [(loss, f32_loss)],
            0.01,
        );
        self.verdict
            .check(bytes / f32_bytes < 0.27, format!("its state is {:.3} of f32's", bytes / f32_bytes));
        Ok(())
    }

    /// GSM8K's first chats: the user's turn and the assistant's.
    fn gsm8k_turns(&self, count: usize) -> Result<Vec<[Value; 2]>> {
        let chats = fs::read_to_string(gsm8k::write_chats(&self.args.data, "train", count, self.scratch)?)?;
        chats
            .lines()
            .map(|line| Ok(serde_json::from_value(serde_json::from_str::<Value>(line)?["messages"].take())?))
            .collect()
    }

    fn dpo_speed(&mut self) -> Result<()> {
        let turns = self.gsm8k_turns(4 * TIMED_STEPS + 1)?;
        let pair = |two: &[[Value; 2]]| json!({"prompt": [two[0][0]], "chosen": [two[0][1]], "rejected": [two[1][1]]});
        let shared = Options::default()
            .with("--dataset", self.write("pairs.jsonl", turns.windows(2).map(pair))?)
            .and("--method dpo");
        let splits = [
            "--per-device-train-batch-size 4",
            "--per-device-train-batch-size 1 --gradient-accumulation-steps 4",
        ];
        self.race("DPO, 4 pairs a step", &shared, splits, 2.0)
    }

    fn grpo_speed(&mut self) -> Result<()> {
        let prompt = |[question, answer]: [Value; 2]| json!({"prompt": [question], "answer": answer["content"].as_str().and_then(|text| text.rsplit(' ').next())});
        let prompts =
            self.write("prompts.jsonl", self.gsm8k_turns(2 * TIMED_STEPS)?.into_iter().map(prompt))?;
        let shared = Options::default()
            .with("--dataset", prompts)
            .and("--method grpo --beta 0 --num-generations 4 --max-completion-length 64");
        // This model's sums are nearly all wrong, and temper would skip those groups' backward passes.
        // Rewards on the length's divisors keep them in the race.
        let splits = [
            r"--per-device-train-batch-size 8 --reward numeric regex:(?s)^(..)*$ regex:(?s)^(...)*$ regex:(?s)^(.....)*$",
            "--per-device-train-batch-size 1 --gradient-accumulation-steps 8",
        ];
        self.race("GRPO, 2 prompts of 4 completions of 64 tokens", &shared, splits, 3.0)
    }

    /// `own` has temper's options, and the peer's.
    fn race(&mut self, name: &str, shared: &Options, own: [&str; 2], least_ratio: f64) -> Result<()> {
        let (python, processor) = (Python::set_up()?, Processor::detect());
        let shared = shared.with("--model", python.model_folder(&self.args.model)?).and(&format!(
            "--device cpu --quantization nf4 --gradient-checkpointing false --shuffle false --max-steps {TIMED_STEPS}"
        ));
        let peer_dtype = if processor.has_bf16 { "bf16" } else { "f32" };
        let out = tempfile::tempdir_in(self.scratch).context("making an output folder")?;
        let ours = self.temper.train(&shared.and(own[0]), &out.path().join("temper"), TIMED_STEPS)?;
        let theirs = shared.and(own[1]).and(&format!("--tuned true --dtype {peer_dtype}"));
        let theirs = Program::Peer(&python).train(&theirs, &out.path().join("peer"), TIMED_STEPS)?;
        let (ours, theirs) = (seconds_per_step(&ours), seconds_per_step(&theirs));
        self.verdict.check(
            theirs / ours >= least_ratio,
            format!(
                "{name}, on {}: {ours:.2} s against the tuned peer's {theirs:.2} s, {:.2} times as fast; the least allowed is {least_ratio}",
                processor.name,
                theirs / ours
            ),
        );
        Ok(())
    }
}
