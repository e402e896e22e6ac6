//! Several processes must take the steps that one takes.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::{Map, Value};

use super::running::Running;
use super::{Setting, mpich, on_cpu};
use crate::gpu::fixture;
use crate::program::{Options, Program};
use crate::verdict::Verdict;

/// A whole step is this many batches, however many processes share it.
const BATCHES: usize = 6;
const LIMIT: f64 = 1e-5;

/// A name, a model, a dataset and options. Epochs end on steps that leave some processes with nothing.
pub const CASES: [(&str, &str, &str, &str); 8] = [
    (
        "SFT with dropout",
        "qwen3",
        "chats",
        "--lora-dropout 0.1 --neftune-noise-alpha 5 --train-limit 13 --score f1",
    ),
    ("DPO", "qwen3", "pairs", "--method dpo --train-limit 13"),
    (
        "GRPO",
        "qwen3",
        "prompts",
        "--method grpo --reward length --num-generations 3 --lora-dropout 0.1 --beta 0.04 --num-iterations 2 \
         --loss-type bnpo --train-limit 9",
    ),
    ("a mixture", "qwen3_moe", "chats", "--router-aux-loss-coef 0 --micro-batch-tokens 100"),
    ("KTO", "qwen3", "pairs", "--method kto"),
    ("ORPO", "qwen3", "pairs", "--method orpo --train-limit 13"),
    ("distillation", "qwen3", "chats", "--method distill --lmbda 0.5 --train-limit 13"),
    ("packed SFT", "qwen2", "chats", "--packing --max-length 128"),
];

pub fn training(model: &str, data: &str, options: &str) -> Options {
    let data = fixture(&format!("{data}.jsonl"));
    let teacher = match options.contains("distill") {
        true => Options::default().with("--teacher-model", fixture(model)),
        false => Options::default(),
    };
    let limit = if ["grpo", "score", "lmbda"].iter().any(|word| options.contains(word)) {
        "--max-completion-length 8"
    } else {
        ""
    };
    (Options::default().with("--model", fixture(model)).with("--adapter", fixture(model).join("adapter")))
        .with("--dataset", &data)
        .with("--eval-dataset", &data)
        .and("--quantization nf4 --learning-rate 1e-4 --per-device-train-batch-size 2 --max-steps 10")
        .and("--eval-limit 7 --eval-steps 5 --save-steps 5 --sample-answers 1")
        .and(options)
        .and(limit)
        .then(&teacher)
}

pub fn spread(options: &Options, processes: usize) -> Options {
    options.and(&format!("--gradient-accumulation-steps {}", BATCHES / processes))
}

/// Every figure of a run's `metrics.jsonl` that does not depend on the machine, in order.
pub fn figures(folder: &Path) -> Result<Vec<(String, f64)>> {
    let (text, mut figures) = (fs::read_to_string(folder.join("metrics.jsonl"))?, Vec::new());
    for line in text.lines() {
        let numbers = serde_json::from_str::<Map<_, _>>(line)?
            .into_iter()
            .filter_map(|(name, it)| Some((name, it.as_f64()?)));
        figures.extend(
            numbers.filter(|(name, _)| !["elapsed_s", "tokens_per_s", "memory_bytes"].contains(&&name[..])),
        );
    }
    Ok(figures)
}

/// Holds one run's losses, gradient norms, counts and scores to another's. Figures near 0, such as GRPO's loss, are
/// differences of terms near 1, and are compared as such.
pub fn compare(verdict: &mut Verdict, what: &str, [found, expected]: [&Path; 2], limit: f64) -> Result<()> {
    let (found, expected) = (figures(found)?, figures(expected)?);
    let is_alike = found.iter().map(|it| &it.0).eq(expected.iter().map(|it| &it.0));
    // A perplexity repeats the loss, and the routers' loss is by definition that of each micro-batch.
    let is_compared = |name: &str| !name.ends_with("perplexity") && name != "aux_loss";
    let pairs = found.iter().zip(&expected).filter(|(own, _)| is_alike && is_compared(&own.0));
    let pairs = pairs.map(|((name, own), (_, other))| match name == "grad_norm" || other.abs() >= 1.0 {
        true => (*own, *other),
        false => (1.0 + own - other, 1.0),
    });
    verdict.close(&format!("{what}: {} figures", expected.len()), pairs, limit);
    Ok(())
}

pub fn parity(setting: &Setting<'_>, verdict: &mut Verdict, mpi: &str, prefix: &Path) -> Result<()> {
    let (temper, cpu) = (Program::Temper(setting.temper), on_cpu(prefix)?);
    for (name, model, data, options) in CASES {
        let (options, alone) = (cpu.then(&training(model, data, options)), setting.folder()?);
        temper.train(&spread(&options, 1), &alone, 10)?;
        for (processes, sharded) in [(2, false), (3, false), (2, true), (3, true)] {
            let (options, out) =
                (spread(&options, processes).with("--shard-weights", sharded.to_string()), setting.folder()?);
            // temper starts the one, and the launcher the other.
            if processes == 2 {
                temper.train(&options.and("--nproc-per-node 2"), &out, 10)?;
            } else {
                let mut launcher = vec![prefix.join("bin/mpiexec"), "-n".into(), "3".into()];
                launcher.extend(
                    ["--oversubscribe".into(), "--allow-run-as-root".into()]
                        .into_iter()
                        .filter(|_| mpi != "MPICH"),
                );
                Running::start(&launcher, setting.temper, &options.with("--output-dir", &out))?.succeed()?;
            }
            let what =
                format!("{mpi}, {name}, {processes} processes{}", if sharded { ", sharded" } else { "" });
            compare(verdict, &what, [&out, &alone], LIMIT)?;
        }
    }

    let model =
        Options::default().with("--model", fixture("qwen3")).with("--dataset", fixture("chats.jsonl"));
    let loss = |more| {
        Ok::<_, anyhow::Error>(
            temper.eval(&cpu.then(&model).and("--per-device-eval-batch-size 5").and(more))?.loss,
        )
    };
    verdict.close(
        &format!("{mpi}, `temper eval`"),
        [(loss("--nproc-per-node 3 --shard-weights")?, loss("")?)],
        LIMIT,
    );

    // Deeper than the fixtures, so that both slots are used again in each direction.
    let mut config: Value = serde_json::from_slice(&fs::read(fixture("llama/config.json"))?)?;
    config["num_hidden_layers"] = 5.into();
    let path = setting.folder()?.with_extension("json");
    fs::write(&path, config.to_string())?;
    // The hybrid's gradient is too sensitive for the comparison above, even between two splits on one process.
    for (name, model) in [("five layers", path), ("a hybrid", fixture("qwen3_5_moe"))] {
        let options = cpu
            .with("--model", model)
            .and("--max-length 24 --max-steps 2 --method dpo --nproc-per-node 2 --json");
        let steps = |more| {
            let mut report: Value = temper.run("bench", &options.and(more))?.json()?;
            report.get_mut("steps").map(Value::take).context("a benchmark has steps")
        };
        verdict.check(
            steps("--shard-weights")? == steps("")?,
            format!("{mpi}, `temper bench`, {name}: sharding changes no bit"),
        );
    }
    Ok(())
}

/// Four steps on three processes, three on one, and the rest on two, in the middle of a rollout's updates too.
pub fn resuming(setting: &Setting<'_>, verdict: &mut Verdict) -> Result<()> {
    let (temper, cpu) = (Program::Temper(setting.temper), on_cpu(&mpich()?)?);
    for (name, model, data, options) in &CASES[..3] {
        let options =
            cpu.then(&training(model, data, options)).and("--lr-scheduler-type constant --eval-strategy no");
        let options = options.without("--eval-steps").without("--score");
        let (alone, moved) = (setting.folder()?, setting.folder()?);
        temper.train(&spread(&options, 1), &alone, 10)?;
        for (processes, steps) in [(3, 4), (1, 7), (2, 10)] {
            let part = format!("--nproc-per-node {processes} --max-steps {steps}");
            temper.train(&spread(&options, processes).without("--max-steps").and(&part), &moved, steps)?;
        }
        compare(verdict, &format!("{name}, resumed on other numbers of processes"), [&moved, &alone], LIMIT)?;
        let refusal = temper.train(&spread(&options, 2).and("--nproc-per-node 3"), &moved, 10).err();
        let is_refused = refusal.is_some_and(|it| {
            it.to_string().contains("a step had 12 examples on 2 device(s), and now has 18")
        });
        verdict.check(is_refused, format!("{name}: another whole batch is refused"));
    }
    Ok(())
}
