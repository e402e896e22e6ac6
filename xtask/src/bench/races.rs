//! Speed.

use std::fs;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::{Bench, SEQUENCES_PER_STEP};
use crate::families::Shape;
use crate::gsm8k::write_lines;
use crate::program::{Options, Program, Step, Training};
use crate::verdict::Verdict;

/// The two programs round to bf16 in different places, and the peer keeps even its adapter in bf16.
const LOSS_LIMIT: f64 = 2e-2;
const START_UP_LIMIT_S: f64 = 2.0;

impl Bench<'_> {
    fn steps(&self) -> usize {
        self.args.steps.into()
    }

    /// temper's run and the peer's. `own` has the options that only one of them gets.
    fn race(&self, shared: &Options, own: [&str; 2]) -> Result<[Training; 2]> {
        let (steps, peer_dtype) = (self.steps(), if self.processor.has_bf16 { "bf16" } else { "f32" });
        let shared = shared.and(&format!(
            "--gradient-checkpointing false --shuffle false --max-steps {steps} --logging-steps 1"
        ));
        let theirs = shared.and(own[1]).and(&format!("--tuned true --dtype {peer_dtype}"));
        Ok([
            self.temper.train(&shared.and(own[0]), &self.scratch.join("temper"), steps)?,
            Program::Peer(self.python).train(&theirs, &self.scratch.join("peer"), steps)?,
        ])
    }

    /// `goals` are the least ratios without bf16 instructions, and with them.
    fn judge(&mut self, name: &str, runs: &[Training; 2], goals: [f64; 2]) {
        let [ours, theirs] = runs.each_ref().map(|run| seconds_per_step(&run.steps));
        let [our_tokens, their_tokens] =
            runs.each_ref().map(|run| per_step(&run.steps, |step| step.num_tokens));
        // Not all of TRL's trainers count them.
        let theirs_too =
            if their_tokens > 0.0 { format!(", and the peer {their_tokens:.0}") } else { String::new() };
        println!("      tokens a step: {our_tokens:.0}{theirs_too}");
        let (ratio, goal) = (theirs / ours, goals[usize::from(self.processor.has_bf16)]);
        self.verdict.check(
            ratio.is_finite() && ratio >= goal,
            format!(
                "{name}: {ours:.2} s a step, and the tuned peer {theirs:.2} s: {ratio:.2} times as fast; the goal is {goal}"
            ),
        );
    }

    /// The goals of SFT and DPO, given the one for AVX2. Early Zens get half a point less, and bf16 half a point more.
    fn goals_around(&self, avx2: f64) -> [f64; 2] {
        [if self.processor.is_early_zen { avx2 - 0.5 } else { avx2 }, avx2 + 0.5]
    }

    /// With a `shape`, only the tokenizer is the model's, and the weights are random.
    pub(super) fn sft(&mut self, shape: Option<Shape>) -> Result<()> {
        let (batch, passes) = (self.args.peer_batch, SEQUENCES_PER_STEP / self.args.peer_batch.max(1));
        ensure!(batch * passes == SEQUENCES_PER_STEP, "--peer-batch must divide {SEQUENCES_PER_STEP}");
        let mut model = self.python.model_folder(&self.args.model)?;
        if let Some(shape) = shape {
            shape.save(self.python, &model, &self.scratch.join("model"))?;
            model = self.scratch.join("model");
        }
        let inputs = self
            .on_cpu()
            .with("--model", model)
            .with("--dataset", self.chats(self.steps() * SEQUENCES_PER_STEP)?);
        // From one starting adapter, every step's loss can be compared, and not only the first. Its B is not
        // zero, or the peer would round the first updates away in bf16.
        let start = self.scratch.join("start");
        Program::Peer(self.python).run("init", &inputs.with("--output-dir", &start))?;
        let shared = inputs
            .with("--adapter", start.join("adapter"))
            .and("--learning-rate 2e-4 --lr-scheduler-type constant");
        let splits = [
            format!("--per-device-train-batch-size {SEQUENCES_PER_STEP}"),
            format!("--per-device-train-batch-size {batch} --gradient-accumulation-steps {passes}"),
        ];
        let runs = self.race(&shared, [&splits[0], &splits[1]])?;
        compare_losses(&runs[0].steps, &runs[1].steps)
            .context("the runs did not do the same work, so no speed is given")?;
        let tokens = per_step(&runs[0].steps, |step| step.num_tokens);
        for (name, run) in ["temper", "peer"].into_iter().zip(&runs) {
            let peak = run.peak_bytes.map_or_else(|| "unknown".to_owned(), |bytes| (bytes >> 20).to_string());
            println!("      {name}: {:.0} tokens/s, {peak} MiB", tokens / seconds_per_step(&run.steps));
        }
        match shape {
            Some(shape) => {
                let goal = if matches!(shape, Shape::Hybrid | Shape::Mixture) { 1.5 } else { 2.0 };
                self.judge(&format!("SFT at the {shape:?} shape"), &runs, [goal; 2]);
            }
            None => self.judge("SFT, 8 GSM8K chats", &runs, self.goals_around(3.0)),
        }
        Ok(())
    }

    /// GSM8K's first chats: the user's turn and the assistant's.
    fn turns(&self, count: usize) -> Result<Vec<[Value; 2]>> {
        fs::read_to_string(self.chats(count)?)?
            .lines()
            .map(|line| Ok(serde_json::from_value(serde_json::from_str::<Value>(line)?["messages"].take())?))
            .collect()
    }

    pub(super) fn dpo(&mut self) -> Result<()> {
        let runs = self.race_on_pairs("dpo")?;
        self.judge("DPO, 4 pairs", &runs, self.goals_around(3.5));
        Ok(())
    }

    pub(super) fn orpo(&mut self) -> Result<()> {
        let runs = self.race_on_pairs("orpo")?;
        self.judge("ORPO, 4 pairs", &runs, [2.0; 2]);
        Ok(())
    }

    fn race_on_pairs(&self, method: &str) -> Result<[Training; 2]> {
        let turns = self.turns(4 * self.steps() + 1)?;
        let pair = |two: &[[Value; 2]]| json!({"prompt": [two[0][0]], "chosen": [two[0][1]], "rejected": [two[1][1]]});
        let pairs = write_lines(self.scratch, "pairs.jsonl", turns.windows(2).map(pair))?;
        let splits = [
            "--per-device-train-batch-size 4",
            "--per-device-train-batch-size 1 --gradient-accumulation-steps 4",
        ];
        self.race(&self.model()?.with("--dataset", pairs).with("--method", method), splits)
    }

    pub(super) fn kto(&mut self) -> Result<()> {
        let turns = self.turns(4 * self.steps() + 1)?;
        let row = |(index, two): (usize, &[[Value; 2]])| json!({"prompt": [two[0][0]], "completion": [two[index % 2][1]], "label": index % 2 == 0});
        let rows = write_lines(self.scratch, "labelled.jsonl", turns.windows(2).enumerate().map(row))?;
        // TRL refuses one at a time.
        let splits = [
            "--per-device-train-batch-size 4",
            "--per-device-train-batch-size 2 --gradient-accumulation-steps 2",
        ];
        let runs = self.race(&self.model()?.with("--dataset", rows).and("--method kto"), splits)?;
        self.judge("KTO, 4 answers", &runs, [2.0; 2]);
        Ok(())
    }

    /// The model is the teacher.
    pub(super) fn distill(&mut self) -> Result<()> {
        let shared = (self.on_cpu().with("--model", self.python.model_folder(crate::MODEL)?))
            .with("--teacher-model", self.python.model_folder(&self.args.model)?)
            .with("--dataset", self.chats(4 * self.steps())?)
            .and("--method distill --beta 0.5 --lmbda 0");
        let splits = [
            "--per-device-train-batch-size 4",
            "--per-device-train-batch-size 1 --gradient-accumulation-steps 4",
        ];
        let runs = self.race(&shared, splits)?;
        self.judge("distillation by JSD, 4 GSM8K chats", &runs, [2.0; 2]);
        Ok(())
    }

    pub(super) fn grpo(&mut self) -> Result<()> {
        let prompt = |[question, answer]: [Value; 2]| json!({"prompt": [question], "answer": answer["content"].as_str().and_then(|text| text.rsplit(' ').next())});
        let prompts = write_lines(
            self.scratch,
            "prompts.jsonl",
            self.turns(2 * self.steps())?.into_iter().map(prompt),
        )?;
        let shared = (self.model()?.with("--dataset", prompts))
            .and("--method grpo --beta 0 --num-generations 4 --max-completion-length 64");
        // A small model's sums are nearly all wrong, and temper would skip those groups' backward passes.
        // Rewards on the length's divisors keep them in the race.
        let splits = [
            r"--per-device-train-batch-size 8 --reward numeric regex:(?s)^(..)*$ regex:(?s)^(...)*$ regex:(?s)^(.....)*$",
            "--per-device-train-batch-size 1 --gradient-accumulation-steps 8",
        ];
        let runs = self.race(&shared, splits)?;
        self.judge("GRPO, 2 prompts of 4 completions of 64 tokens", &runs, [6.0; 2]);
        Ok(())
    }

    pub(super) fn share_of_peak(&mut self) -> Result<()> {
        let shape = format!(
            "--json --max-length 192 --batch-size {SEQUENCES_PER_STEP} --gradient-checkpointing false --max-steps 3"
        );
        let found: Value = self.temper.run("bench", &self.model()?.and(&shape))?.json()?;
        let rate =
            |name: &str| found[name].as_f64().context("the benchmark gave no rate").map(|rate| rate * 1e3);
        let (step, product) = (rate("tflops")?, rate("matmul_peak_tflops")?);
        println!("      a whole SFT step: {step:.0} GFLOP/s; the fastest product alone: {product:.0}");
        if let Some(peak) = self.processor.peak().map(|peak| peak / 1e9) {
            println!(
                "      the processor's peak: {peak:.0} GFLOP/s; the step has {:.0}%",
                100.0 * step / peak
            );
        }
        Ok(())
    }

    /// A whole command of one step, less that step. So saving the adapter and leaving count too.
    pub(super) fn start_up(&mut self) -> Result<()> {
        let folder = self.python.model_folder(crate::MODEL)?;
        let options = self
            .on_cpu()
            .with("--dataset", self.chats(1000)?)
            .and("--max-steps 1 --per-device-train-batch-size 1");
        let ours =
            options.with("--model", crate::MODEL).with("--dataset-cache-dir", self.scratch.join("cache"));
        let [ours, theirs] = [
            self.temper.train(&ours.and("--save-strategy no"), &self.scratch.join("temper"), 1)?,
            Program::Peer(self.python).train(
                &options.with("--model", folder),
                &self.scratch.join("peer"),
                1,
            )?,
        ]
        .map(|run| run.seconds - run.steps[0].elapsed_s);
        self.verdict.check(
            ours < START_UP_LIMIT_S,
            format!("start-up on 1,000 new chats: {ours:.2} s, and the peer {theirs:.1} s; the limit is {START_UP_LIMIT_S}"),
        );
        Ok(())
    }
}

fn compare_losses(ours: &[Step], theirs: &[Step]) -> Result<()> {
    println!("\n{:>4}{:>10}{:>14}{:>12}", "step", "tokens", "temper's loss", "peer's loss");
    for (our, their) in ours.iter().zip(theirs) {
        println!("{:>4}{:>10}{:>14.4}{:>12.4}", our.step, our.num_tokens, our.loss, their.loss);
    }
    let pairs = |field: fn(&Step) -> f64| ours.iter().map(field).zip(theirs.iter().map(field));
    let mut verdict = Verdict::default();
    verdict.close("tokens", pairs(|step| step.num_tokens), 0.0);
    verdict.close("loss", pairs(|step| step.loss), LOSS_LIMIT);
    verdict.finish()
}

/// How much a running total rises in a step, over all steps but the first.
fn per_step(steps: &[Step], total: fn(&Step) -> f64) -> f64 {
    let [first, .., last] = steps else { return f64::NAN };
    (total(last) - total(first)) / (steps.len() - 1) as f64
}

fn seconds_per_step(steps: &[Step]) -> f64 {
    per_step(steps, |step| step.elapsed_s)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_step_is_not_timed() {
        let step = |elapsed_s| Step { elapsed_s, ..Step::default() };
        assert_eq!(seconds_per_step(&[step(60.0), step(61.0), step(63.0)]), 1.5);
    }
}
