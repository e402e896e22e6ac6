//! `cargo xtask methods`: the methods beyond SFT, and 8-bit AdamW, on a real model.

use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::{Value, json};

use crate::gsm8k;
use crate::program::{Options, Program};
use crate::verdict::Verdict;
use crate::workspace::Binary;

#[derive(clap::Args)]
pub struct Args {
    /// The folder that holds datasets/preference_alpaca.json and datasets/gsm8k_*.jsonl.
    data: PathBuf,
    /// A folder or a Hub name.
    #[arg(long, default_value = crate::MODEL)]
    model: String,
    /// The teacher for distillation. It must have the model's tokenizer.
    #[arg(long, default_value = "HuggingFaceTB/SmolLM2-360M-Instruct")]
    teacher_model: String,
    /// Runs only these parts.
    #[arg(long, value_enum, num_args = 1..)]
    only: Vec<Part>,
    #[command(flatten)]
    binary: Binary,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Part {
    Dpo,
    Kto,
    Distill,
    Grpo,
    #[value(name = "adamw-8bit")]
    AdamW8Bit,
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
            Part::Kto => bench.kto_learns()?,
            Part::Distill => bench.distillation_beats_sft()?,
            Part::Grpo => bench.grpo_learns()?,
            Part::AdamW8Bit => bench.adamw_8bit_keeps_up()?,
        }
    }
    bench.verdict.finish()
}

impl Bench<'_> {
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
        self.learns_preferences("dpo", "")
    }

    /// A pair is two of its examples.
    fn kto_learns(&mut self) -> Result<()> {
        self.learns_preferences("kto", "--per-device-train-batch-size 16")
    }

    /// Whatever the method, the held-out pairs are measured as DPO measures them.
    fn learns_preferences(&mut self, method: &str, more: &str) -> Result<()> {
        let pairs = self
            .model()
            .with("--dataset", self.args.data.join("datasets/preference_alpaca.json"))
            .and("--eval-split 100");
        let training = pairs.with("--method", method).and("--learning-rate 5e-4").and(more);
        let results = self.before_and_after(method, &pairs.and("--method dpo"), &training, 30)?;
        // TRL's `rewards/accuracies` starts at 0 by its definition, so it must beat chance instead.
        let [before, after] =
            results.each_ref().map(|result| result["logps/accuracies"].as_f64().unwrap_or(f64::NAN));
        let by_reward = results[1]["rewards/accuracies"].as_f64().unwrap_or(f64::NAN);
        self.verdict.check(
            after > before && by_reward > 0.5,
            format!("{}, 30 steps: the chosen answer is likelier in {before:.2} -> {after:.2} of held-out pairs; rewards/accuracies {by_reward:.2}", method.to_uppercase()),
        );
        Ok(())
    }

    /// The two adapters get the same rows, steps and rate.
    fn distillation_beats_sft(&mut self) -> Result<()> {
        const STEPS: usize = 20;
        let [train, test] = [("train", 4 * STEPS), ("test", 24)]
            .map(|(split, count)| gsm8k::write_chats(&self.args.data, split, count, self.scratch));
        let teacher = Options::default().with("--teacher-model", &self.args.teacher_model);
        let teacher = teacher.and("--method distill --teacher-quantization none");
        let (held_out, training) =
            (self.model().with("--dataset", test?).then(&teacher), self.model().with("--dataset", train?));
        let training = training
            .and(&format!("--per-device-train-batch-size 4 --max-steps {STEPS} --learning-rate 5e-4"));
        let kl_after = |name: &str, options: Options| -> Result<f64> {
            let run = self.temper.train(&options, &self.scratch.join(name), STEPS)?;
            Ok(self.temper.eval(&held_out.with("--adapter", run.adapter))?.loss)
        };
        let before = self.temper.eval(&held_out)?.loss;
        let (distilled, imitated) =
            (kl_after("distill", training.then(&teacher))?, kl_after("sft", training)?);
        self.verdict.check(
            distilled < before && distilled < imitated,
            format!("held-out KL from the teacher, {STEPS} steps: {before:.3} -> {distilled:.3} by distillation, and {imitated:.3} by SFT"),
        );
        Ok(())
    }

    fn grpo_learns(&mut self) -> Result<()> {
        // Every pair of numbers from 1 to 20, once.
        let sum = |index: u32| {
            let (a, b) = (index / 20 + 1, index % 20 + 1);
            json!({"prompt": [{"role": "user", "content": format!("What is {a} + {b}?")}], "answer": (a + b).to_string()})
        };
        let sums = self
            .model()
            .with("--dataset", gsm8k::write_lines(self.scratch, "sums.jsonl", (0..400).map(sum))?);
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
}
