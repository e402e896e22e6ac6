//! What a training step asks of a card, counted by a driver that runs no kernel.

use std::path::Path;

use anyhow::{Context, Result};
use serde::Deserialize;
use serde_json::Value;

use super::rig::Rig;
use super::shapes;
use super::tally::Tally;
use crate::verdict::Verdict;

const MIB: f64 = (1 << 20) as f64;
/// The steps that are counted, after one that warms up.
const STEPS: u64 = 2;

/// A way to train a model's shape, and its limits.
struct Case {
    name: &'static str,
    shape: fn() -> Value,
    options: &'static str,
    card_gibibytes: u32,
    most_gibibytes: f64,
    /// A step's launches, the head's and the optimizer's among them, stay under this many for each layer.
    launches_per_layer: u64,
    /// The times that a step may idle the card. One is the read of its loss.
    waits: u64,
}

const COMMON: &str =
    "--quantization nf4 --lora-r 16 --per-device-train-batch-size 1 --gradient-accumulation-steps 1 --json";
const FASTEST: &str = "--max-length 2048 --gradient-checkpointing false";

const DENSE: [Case; 3] = [
    Case {
        name: "Qwen2.5-7B, 2,048 tokens",
        shape: shapes::qwen2_5_7b,
        options: "--max-length 2048 --optim adamw_8bit --gradient-checkpointing true",
        card_gibibytes: 8,
        most_gibibytes: 7.0,
        launches_per_layer: 120,
        waits: 1,
    },
    Case {
        name: "Qwen2.5-7B, 16,384 tokens, offloaded",
        shape: shapes::qwen2_5_7b,
        options: "--max-length 16384 --optim adamw_8bit --gradient-checkpointing true --offload-embeddings \
                  --offload-activations --mlp-chunk-tokens 2048",
        card_gibibytes: 8,
        most_gibibytes: 7.5,
        launches_per_layer: 500,
        waits: 1,
    },
    Case {
        name: "Qwen3-1.7B",
        shape: shapes::qwen3_1_7b,
        options: FASTEST,
        card_gibibytes: 24,
        most_gibibytes: 8.0,
        launches_per_layer: 80,
        waits: 1,
    },
];

const HYBRID: Case = Case {
    name: "Qwen3.5-2B",
    shape: shapes::qwen3_5_2b,
    options: FASTEST,
    card_gibibytes: 24,
    most_gibibytes: 8.0,
    launches_per_layer: 100,
    waits: 1,
};

/// Making up the weights of all 48 layers would take minutes.
const MIXTURE: Case = Case {
    name: "Qwen3-30B-A3B, 8 layers",
    shape: || shapes::with_layers(shapes::qwen3_30b_a3b(), 8),
    options: FASTEST,
    card_gibibytes: 24,
    most_gibibytes: 12.0,
    launches_per_layer: 80,
    waits: 1,
};

/// Their weights take too long to make up for `gpu-check`.
const LARGE: [Case; 2] = [
    Case {
        name: "Gemma 3 4B, 2,048 tokens",
        shape: shapes::gemma3_4b,
        options: "--max-length 2048 --gradient-checkpointing true",
        card_gibibytes: 8,
        most_gibibytes: 7.0,
        launches_per_layer: 140,
        waits: 1,
    },
    // Its experts are multiplied in turn, once their counts have reached the host. Each layer is routed twice. This
    // check routes on the host, so the router's backward pass waits too.
    Case {
        name: "gpt-oss-20b, 2,048 tokens",
        shape: shapes::gpt_oss_20b,
        options: "--max-length 2048 --gradient-checkpointing true",
        card_gibibytes: 16,
        most_gibibytes: 15.0,
        launches_per_layer: 1200,
        waits: 3 * 24,
    },
];

/// Routing, the experts and their adapters stay under this many launches a layer, forward and backward. The rest of
/// the layer is a dense model's.
const EXPERT_LAUNCHES: f64 = 60.0;
const EXPERT_KERNELS: [&str; 4] = ["route", "experts", "blend", "glu"];

/// What `temper bench --json` prints.
#[derive(Deserialize)]
struct Benchmark {
    peak_memory_bytes: u64,
    kernels: Vec<Kernel>,
}

#[derive(Deserialize)]
struct Kernel {
    operand_bytes: Option<u64>,
}

/// Prints the counts of each kind of model's step, and holds them to their limits. `temper` must have CUDA.
pub fn report(temper: &Path, verdict: &mut Verdict) -> Result<()> {
    let rig = Rig::new(temper)?;
    [dense, hybrid, mixture].iter().try_for_each(|check| check(&rig, verdict))?;
    LARGE.iter().try_for_each(|case| case.check(&rig, verdict))
}

pub(super) fn dense(rig: &Rig<'_>, verdict: &mut Verdict) -> Result<()> {
    DENSE.iter().try_for_each(|case| case.check(rig, verdict))
}

pub(super) fn hybrid(rig: &Rig<'_>, verdict: &mut Verdict) -> Result<()> {
    HYBRID.check(rig, verdict)
}

pub(super) fn mixture(rig: &Rig<'_>, verdict: &mut Verdict) -> Result<()> {
    MIXTURE.check(rig, verdict)
}

fn each_step(total: u64) -> f64 {
    total as f64 / STEPS as f64
}

fn gibibytes(bytes: u64) -> f64 {
    bytes as f64 / MIB / 1024.0
}

fn copies(counts: &Tally) -> String {
    let [uploaded, downloaded] =
        [counts.uploaded_bytes, counts.downloaded_bytes].map(|it| each_step(it) / MIB);
    let [uploads, downloads, allocations] =
        [counts.uploads, counts.downloads, counts.allocations].map(each_step);
    format!(
        "{uploads} uploads of {uploaded:.2} MiB, {downloads} downloads of {downloaded:.2} MiB, {allocations} allocations"
    )
}

impl Case {
    fn check(&self, rig: &Rig<'_>, verdict: &mut Verdict) -> Result<()> {
        let Self { name, most_gibibytes, launches_per_layer, waits, .. } = *self;
        let shape = (self.shape)();
        let card = rig.idle_card(86, self.card_gibibytes << 10).with("--model", rig.config(&shape)?);
        // An idle card's routing gives no expert any rows, so where the host reads that, the host routes.
        let card = if waits > 1 { card.env("TEMPER_GPU_DISABLE", "autotune,self-check,route") } else { card };
        let options = card.and(COMMON).and(self.options).with("--max-steps", STEPS.to_string());
        let (benchmark, counts) =
            rig.count(&options, |options| rig.temper.run("bench", options)?.json::<Benchmark>())?;

        let launches = each_step(counts.kernels());
        let per_layer = launches / shape["num_hidden_layers"].as_f64().context("it has no layers")?;
        let operands = gibibytes(benchmark.kernels.iter().filter_map(|kernel| kernel.operand_bytes).sum());
        verdict.check(
            counts.products() > 0 && per_layer < launches_per_layer as f64,
            format!(
                "{name}: a step has {launches} launches, {} of them cuBLASLt's, with {operands:.1} GiB of operands; \
                 {per_layer:.1} a layer, limit {launches_per_layer}",
                each_step(counts.products())
            ),
        );
        if shape["num_experts"].is_number() {
            let is_own = |kernel: &str| EXPERT_KERNELS.iter().any(|start| kernel.starts_with(start));
            let own =
                counts.launches.iter().filter(|(kernel, _)| is_own(kernel)).map(|(_, count)| count).sum();
            let own = each_step(own) / launches * per_layer;
            let message =
                format!("{name}: routing and the experts take {own:.1} a layer, limit {EXPERT_LAUNCHES}");
            verdict.check(own > 0.0 && own < EXPERT_LAUNCHES, message);
        }
        verdict.check(
            (STEPS..=STEPS * waits).contains(&counts.waits),
            format!(
                "{name}: a step has {}, {} waits with work queued and {} that leave the card idle, limit {waits}",
                copies(&counts),
                each_step(counts.throttles),
                each_step(counts.waits)
            ),
        );
        let [reserved, pinned] = [counts.most_reserved_bytes, counts.pinned_bytes].map(gibibytes);
        verdict.check(
            reserved <= most_gibibytes,
            format!("{name}: {reserved:.2} GiB reserved, limit {most_gibibytes:.1}; {pinned:.2} GiB pinned on the host"),
        );
        let reported = [(benchmark.peak_memory_bytes as f64, counts.most_reserved_bytes as f64)];
        verdict.close(&format!("{name}: the peak that temper reports, against the driver's"), reported, 1e-3);
        Ok(())
    }
}
