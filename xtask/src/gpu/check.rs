//! `cargo xtask gpu-check`: the GPU backends, on a machine that has no GPU.
//!
//! wgpu runs on lavapipe. CUDA runs through the real NVRTC, on the driver in `xtask/simulated-cuda`.

use std::path::PathBuf;
use std::sync::Mutex;
use std::thread;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::json;

use super::rig::Rig;
use super::{FEATURES, counts, spills};
use crate::program::{Options, Training};
use crate::verdict::Verdict;
use crate::workspace::{self, Binary};

const STEPS: usize = 10;

#[derive(clap::Args)]
pub struct Args {
    /// Runs only the checks whose names hold one of these.
    #[arg(long, value_name = "NAME", num_args = 1..)]
    only: Vec<String>,
    #[command(flatten)]
    binary: Binary,
}

type Check = fn(&Rig<'_>, &mut Verdict) -> Result<()>;

/// The slowest come first, as they run side by side.
const CHECKS: [(&str, Check); 15] = [
    ("lavapipe-suite", |rig, verdict| {
        rig.suite(verdict, "lavapipe", &rig.lavapipe().and("--dtype f16"), "f16", "cmma")
    }),
    ("sm_86-suite", |rig, verdict| rig.suite(verdict, "sm_86", &rig.card(86), "bf16", "mma")),
    ("lavapipe-training", |rig, verdict| rig.training(verdict, "lavapipe", &rig.lavapipe(), "f32", 1e-4)),
    ("sm_75-suite", |rig, verdict| rig.suite(verdict, "sm_75", &rig.card(75).and("--quick"), "f16", "mma")),
    ("sm_75-training", |rig, verdict| rig.training(verdict, "sm_75", &rig.card(75), "f16", 5e-3)),
    ("sm_90-training", |rig, verdict| rig.training(verdict, "sm_90", &rig.card(90), "f32", 1e-4)),
    ("sm_90-methods", |rig, verdict| rig.methods(verdict, "sm_90", &rig.card(90))),
    ("sm_90-savings", |rig, verdict| rig.savings(verdict, "sm_90", &rig.card(90))),
    ("sm_75-registers", |rig, verdict| rig.registers(verdict, 75)),
    ("sm_86-registers", |rig, verdict| rig.registers(verdict, 86)),
    ("sm_90-registers", |rig, verdict| rig.registers(verdict, 90)),
    ("sm_86-counts", counts::check),
    ("faulty-card", |rig, verdict| rig.faulty_card(verdict)),
    ("retry", |rig, verdict| rig.retry(verdict)),
    ("small-card", |rig, verdict| rig.small_card(verdict)),
];

pub fn run(args: &Args) -> Result<()> {
    let names = CHECKS.map(|(name, _)| name);
    for part in &args.only {
        ensure!(names.iter().any(|name| name.contains(part)), "--only {part}: the checks are {names:?}");
    }
    let is_wanted = |name: &str| args.only.is_empty() || args.only.iter().any(|part| name.contains(part));
    let checks: Vec<_> = CHECKS.into_iter().filter(|(name, _)| is_wanted(name)).collect();
    let temper = args.binary.build(&FEATURES)?;
    let rig = Rig::new(&temper)?;

    let (workers, queue) =
        (thread::available_parallelism()?.get().min(checks.len()), Mutex::new(checks.iter()));
    let work = || {
        let mut verdict = Verdict::default();
        while let Some((name, check)) = { || queue.lock().ok()?.next() }() {
            if let Err(error) = check(&rig, &mut verdict) {
                verdict.check(false, format!("{name}: {error:#}"));
            }
        }
        verdict
    };
    let verdicts: Vec<_> = thread::scope(|scope| {
        let threads: Vec<_> = (0..workers).map(|_| scope.spawn(work)).collect();
        threads.into_iter().map(|thread| thread.join().expect("a check panicked")).collect()
    });
    verdicts.into_iter().sum::<Verdict>().finish()
}

/// What `temper doctor --json` prints.
#[derive(Deserialize)]
struct Diagnosis {
    dtype: String,
    tensor_cores: Option<String>,
    kernels: Vec<KernelVerdict>,
}

#[derive(Deserialize)]
struct KernelVerdict {
    comparisons: usize,
    error: f64,
    tolerance: f64,
}

fn fixture(name: &str) -> PathBuf {
    workspace::path("crates/test-support/fixtures").join(name)
}

/// The bias of Qwen2 and the head norms of Qwen3, with accumulation and dropout.
fn training_options(model: &str) -> Options {
    Options::default()
        .with("--model", fixture(model))
        .with("--adapter", fixture(model).join("adapter"))
        .with("--dataset", fixture("chats.jsonl"))
        .and("--per-device-train-batch-size 2 --gradient-accumulation-steps 2")
        .and("--learning-rate 1e-3 --lora-dropout 0.1 --quantization nf4")
}

impl Rig<'_> {
    fn suite(
        &self,
        verdict: &mut Verdict,
        name: &str,
        device: &Options,
        dtype: &str,
        cores: &str,
    ) -> Result<()> {
        let found: Diagnosis = self.temper.run("doctor", &device.and("--json"))?.json()?;
        let comparisons: usize = found.kernels.iter().map(|kernel| kernel.comparisons).sum();
        let worst = found.kernels.iter().map(|kernel| kernel.error / kernel.tolerance).fold(0.0, f64::max);
        verdict.check(
            comparisons > 30 && worst <= 1.0 && found.dtype == dtype && found.tensor_cores.as_deref() == Some(cores),
            format!(
                "{name}: {comparisons} comparisons of {} kernels in {}, tensor cores by {}; the worst uses {:.0}% of its tolerance",
                found.kernels.len(),
                found.dtype,
                found.tensor_cores.as_deref().unwrap_or("nothing"),
                100.0 * worst
            ),
        );
        Ok(())
    }

    fn train(&self, device: &Options, model: &str, steps: usize) -> Result<Training> {
        let options = device.then(&training_options(model)).and(&format!("--max-steps {steps}"));
        self.temper.train(&options, &self.folder()?.join("run"), steps)
    }

    /// Holds a run, and what its adapter then generates, to the CPU's in f32.
    fn training(
        &self,
        verdict: &mut Verdict,
        name: &str,
        device: &Options,
        dtype: &str,
        limit: f64,
    ) -> Result<()> {
        let (device, cpu) =
            (device.with("--dtype", dtype), Options::default().and("--device cpu --dtype f32"));
        for model in ["qwen2", "qwen3"] {
            let (found, expected) = (self.train(&device, model, STEPS)?, self.train(&cpu, model, STEPS)?);
            let (pairs, name) =
                (|| found.steps.iter().zip(&expected.steps), format!("{name}, {model} in {dtype}"));
            verdict.check(
                !found.stderr.contains("gives way"),
                format!("{name}: no kernel gave way to its reference"),
            );
            verdict.close(&format!("{name}: {STEPS} losses"), pairs().map(|(a, b)| (a.loss, b.loss)), limit);
            verdict.close(
                &format!("{name}: gradient norms"),
                pairs().map(|(a, b)| (a.grad_norm, b.grad_norm)),
                limit,
            );
            if dtype == "f32" {
                let ask = Options::default()
                    .with("--adapter", &found.adapter)
                    .with("--prompt", "What is 7 times 8?");
                let ask = ask.and("--temperature 0 --max-new-tokens 12");
                let [found, expected] =
                    [&device, &cpu].map(|device| self.temper.run("generate", &device.then(&ask)));
                let (found, expected) = (found?.stdout, expected?.stdout);
                verdict.check(
                    found == expected && !found.trim().is_empty(),
                    format!("{name}: greedy text equals the CPU's"),
                );
            }
        }
        Ok(())
    }

    /// Every way of saving memory, on a model with a sliding window, against the CPU with none.
    fn savings(&self, verdict: &mut Verdict, name: &str, device: &Options) -> Result<()> {
        let lean = device.and("--dtype f32 --offload-embeddings --offload-activations --mlp-chunk-tokens 48");
        let found = self.train(&lean, "mistral", 3)?;
        let expected = self.train(&Options::default().and("--device cpu --dtype f32"), "mistral", 3)?;
        let pairs = found.steps.iter().zip(&expected.steps);
        let pairs = pairs.flat_map(|(a, b)| [(a.loss, b.loss), (a.grad_norm, b.grad_norm)]);
        verdict.close(&format!("{name}, offloaded and chunked: losses and gradient norms"), pairs, 1e-4);
        Ok(())
    }

    /// DPO and GRPO, whose sequences share prefixes, and whose samples come through the cache.
    fn methods(&self, verdict: &mut Verdict, name: &str, device: &Options) -> Result<()> {
        let grpo = "--method grpo --num-generations 4 --max-completion-length 6 --reward regex:^[a-m]";
        for (method, dataset) in [("--method dpo", "pairs.jsonl"), (grpo, "prompts.jsonl")] {
            let options =
                Options::default().with("--model", fixture("qwen3")).with("--dataset", fixture(dataset));
            let options = options.and(method).and("--dtype f32 --learning-rate 1e-3 --max-steps 3");
            let train =
                |device: &Options| self.temper.train(&device.then(&options), &self.folder()?.join("run"), 3);
            let (found, expected) = (train(device)?, train(&Options::default().and("--device cpu"))?);
            let name = format!("{name}, {dataset}");
            verdict.check(
                expected.steps.iter().any(|step| step.grad_norm > 0.0),
                format!("{name}: there is a gradient"),
            );
            let norms = found.steps.iter().zip(&expected.steps).map(|(a, b)| (a.grad_norm, b.grad_norm));
            verdict.close(&format!("{name}: gradient norms"), norms, 1e-4);
        }
        Ok(())
    }

    /// Two layers of a model with each size of head, as bare configs.
    fn shapes(&self) -> Result<Vec<PathBuf>> {
        let shapes = [
            ("qwen3", 2048, 6144, [16, 8, 128]),
            ("qwen2", 896, 4864, [14, 2, 64]),
            ("qwen3", 2048, 6144, [8, 2, 256]),
        ];
        let write = |(kind, hidden, width, [heads, keys, size]): (&str, u32, u32, [u32; 3])| {
            self.config(&json!({
                "model_type": kind, "hidden_size": hidden, "intermediate_size": width, "num_hidden_layers": 2,
                "num_attention_heads": heads, "num_key_value_heads": keys, "head_dim": size,
                "vocab_size": 32_768, "tie_word_embeddings": true,
            }))
        };
        shapes.into_iter().map(write).collect()
    }

    /// Assembles every kernel that training at real shapes and the short check launch.
    fn registers(&self, verdict: &mut Verdict, capability: u32) -> Result<()> {
        let folder = self.folder()?;
        let card = self.idle_card(capability, 16_384).env("SIMULATED_CUDA_MODULES", &folder);
        for (shape, dropout) in self.shapes()?.iter().zip(["0", "0.1", "0"]) {
            let options = card.with("--model", shape).with("--lora-dropout", dropout);
            self.temper.run("bench", &options.and("--per-device-train-batch-size 1 --max-steps 1"))?;
        }
        // This reaches the kernels of generation and loading. Its verdict on an idle card means nothing.
        drop(self.temper.run("doctor", &card.and("--quick")));

        let usages = spills::assemble(&self.tools.join("bin/ptxas"), &folder)?;
        let most = |start: &str| {
            usages.iter().filter(|it| it.kernel.starts_with(start)).map(|it| it.registers).max()
        };
        let hot = [
            "attend_kernel",
            "attend_backward",
            "low_rank",
            "nf4_decode",
            "nf4_matvec",
            "log_probs",
            "rms_norm",
            "rope",
            "swiglu",
            "adamw",
            "matmul",
        ];
        let counts = hot.iter().map(|start| {
            Ok(format!("{start} {}", most(start).with_context(|| format!("no {start} kernel"))?))
        });
        let counts = counts.collect::<Result<Vec<_>>>()?.join(", ");
        let is_hot = |usage: &&spills::Usage| hot.iter().any(|start| usage.kernel.starts_with(start));
        let spilling: Vec<_> = usages.iter().filter(is_hot).filter(|usage| usage.local_bytes > 0).collect();
        let kernels = usages.len();
        verdict.check(
            spilling.is_empty(),
            format!("sm_{capability}: {kernels} kernels assemble; hot ones that spill: {spilling:?}; most registers: {counts}"),
        );
        Ok(())
    }

    /// A card whose `ldmatrix` does nothing must still train, and say what it avoids.
    fn faulty_card(&self, verdict: &mut Verdict) -> Result<()> {
        // Its own size gives it its own cache, and so its own verdict.
        let card = self.card(86).env("SIMULATED_CUDA_SKIP", "ldmatrix").env("SIMULATED_CUDA_MIB", "1000");
        let found = self.train(&card, "qwen3", 2)?;
        let expected = self.train(&Options::default().and("--device cpu --dtype f32"), "qwen3", 2)?;
        verdict
            .check(found.stderr.contains("`mma` failed its check"), "a faulty card: the warning names `mma`");
        let pairs = found.steps.iter().zip(&expected.steps).map(|(a, b)| (a.loss, b.loss));
        verdict.close("a faulty card: losses in bf16", pairs, 2e-2);
        Ok(())
    }

    /// A run that is told of more memory than there is must run out, go back, and end as the CPU's does.
    fn retry(&self, verdict: &mut Verdict) -> Result<()> {
        let options =
            Options::default().with("--model", fixture("qwen3")).with("--dataset", fixture("chats.jsonl"));
        let options =
            options.and("--per-device-train-batch-size 24 --max-steps 2 --learning-rate 1e-3 --dtype f32");
        let train =
            |device: &Options| self.temper.train(&device.then(&options), &self.folder()?.join("run"), 2);
        let card =
            self.card(86).env("SIMULATED_CUDA_MIB", "12").env("TEMPER_GPU_DISABLE", "autotune,self-check");
        let found = train(&card.and("--memory 8GiB --max-retries 4"))?;
        verdict
            .check(found.stderr.contains("out of memory"), "a retry: the first attempt runs out of memory");
        let expected = train(&Options::default().and("--device cpu"))?;
        let norms = found.steps.iter().zip(&expected.steps).map(|(a, b)| (a.grad_norm, b.grad_norm));
        verdict.close("a retry: gradient norms", norms, 1e-4);
        Ok(())
    }

    fn small_card(&self, verdict: &mut Verdict) -> Result<()> {
        for (mebibytes, remedy) in [(128, "a smaller model"), (1024, "--per-device-train-batch-size")] {
            let options = self.idle_card(86, mebibytes).with("--model", &self.shapes()?[0]);
            let message =
                self.temper.run("bench", &options).err().map(|error| error.to_string()).unwrap_or_default();
            let last = message.lines().last().unwrap_or("no error");
            let clear = last.contains("MiB more was needed") && last.contains(remedy);
            let clean = message.contains("exit status: 1)") && !message.contains("panicked");
            verdict.check(clear && clean, format!("a card of {mebibytes} MiB: {last}"));
        }
        Ok(())
    }
}
