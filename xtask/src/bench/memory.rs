//! Memory.

use std::fs;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::{Bench, SEQUENCES_PER_STEP};
use crate::program::Program;
use crate::workspace;

const MIB: f64 = (1 << 20) as f64;
const RECOMPUTING_LIMIT_MIB: f64 = 520.0;

fn mebibytes(bytes: Option<u64>) -> Result<f64> {
    Ok(bytes.context("this system does not report memory")? as f64 / MIB)
}

impl Bench<'_> {
    pub(super) fn memory_beside_the_peer(&mut self) -> Result<()> {
        let options = (self.model()?.with("--dataset", self.chats(2 * SEQUENCES_PER_STEP)?))
            .and("--gradient-checkpointing true --shuffle false --max-steps 2 --dtype bf16");
        let batch = |size: usize| options.and(&format!("--per-device-train-batch-size {size}"));
        let ours = self.temper.train(&batch(SEQUENCES_PER_STEP), &self.scratch.join("temper"), 2)?;
        let theirs = Program::Peer(self.python).train(&batch(1), &self.scratch.join("peer"), 2)?;
        let (ours, theirs) = (mebibytes(ours.peak_bytes)?, mebibytes(theirs.peak_bytes)?);
        self.verdict.check(
            ours <= RECOMPUTING_LIMIT_MIB && 4.0 * ours <= theirs,
            format!(
                "with recomputation: {ours:.0} MiB for 8 chats at once, and the peer {theirs:.0} for one: {:.3} of it; \
                 the limits are {RECOMPUTING_LIMIT_MIB} MiB and a quarter",
                ours / theirs
            ),
        );
        Ok(())
    }

    /// The peak of one step on one sequence, with random weights for `config`.
    fn peak_at(&self, config: &Value, tokens: usize, more: &str) -> Result<f64> {
        let path = self.scratch.join("config.json");
        fs::write(&path, config.to_string())?;
        let options = self.on_cpu().with("--model", path).and(more);
        let options = options.and(&format!("--smoke --json --batch-size 1 --max-length {tokens}"));
        mebibytes(self.temper.run("bench", &options)?.json::<Value>()?["peak_memory_bytes"].as_u64())
    }

    pub(super) fn growth(&mut self) -> Result<()> {
        // SmolLM2-135M's widths. Few layers make anything quadratic stand out the more.
        let config = json!({
            "model_type": "llama", "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 4,
            "num_attention_heads": 9, "num_key_value_heads": 3, "vocab_size": 8192,
        });
        // Two halves, since the allocator's gaps move a peak by tens of mebibytes either way.
        let lengths = [1024, 5632, 10_240];
        let peaks =
            lengths.iter().map(|tokens| self.peak_at(&config, *tokens, "")).collect::<Result<Vec<_>>>()?;
        let rises: Vec<f64> = peaks.windows(2).map(|two| two[1] - two[0]).collect();
        self.verdict.check(
            rises[1] <= 1.15 * rises[0],
            format!("at {lengths:?} tokens: {peaks:.0?} MiB; the second rise may exceed the first by 15%"),
        );
        Ok(())
    }

    /// A tiny model, beside which the least leak shows.
    pub(super) fn flatness(&mut self) -> Result<()> {
        let options = self.on_cpu().with("--model", workspace::path("crates/test-support/fixtures/qwen3"));
        let options = options.with("--dataset", self.chats(100)?).and("--batch-size 2 --max-steps 1000");
        let steps = self.temper.train(&options, &self.scratch.join("run"), 1000)?.steps;
        let most = |first: usize| {
            mebibytes(steps[first..first + 200].iter().filter_map(|step| step.memory_bytes).max())
        };
        let (early, late) = (most(0)?, most(800)?);
        self.verdict.check(
            late <= 1.05 * early,
            format!("over 1,000 steps: {early:.1} MiB in the first 200, and {late:.1} in the last; 5% more is allowed"),
        );
        Ok(())
    }

    pub(super) fn seven_billion(&mut self) -> Result<()> {
        let config = json!({
            "model_type": "qwen2", "hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28,
            "num_attention_heads": 28, "num_key_value_heads": 4, "vocab_size": 152_064,
        });
        let peak = self.peak_at(&config, 2048, "--optim adamw_8bit")? / 1024.0;
        self.verdict
            .check(peak <= 7.0, format!("Qwen2.5-7B's shape, 2,048 tokens: {peak:.2} GiB; the limit is 7.0"));
        Ok(())
    }
}
