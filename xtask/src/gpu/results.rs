//! What the GPU backends compute, held to the reference kernels and to the CPU.

use anyhow::Result;
use serde::Deserialize;

use super::rig::{Rig, fixture};
use crate::program::{Options, Training};
use crate::verdict::Verdict;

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

/// A device, by the name that the verdicts give it.
pub struct Device<'a> {
    pub rig: &'a Rig<'a>,
    pub name: &'a str,
    pub options: Options,
}

/// Trains a fixture from its adapter, with accumulation and dropout.
pub fn train_fixture(rig: &Rig<'_>, device: &Options, model: &str, steps: usize) -> Result<Training> {
    // Adapters on experts allow none.
    let dropout = if model.ends_with("_moe") { "0" } else { "0.1" };
    let options = Options::default()
        .with("--model", fixture(model))
        .with("--adapter", fixture(model).join("adapter"))
        .with("--dataset", fixture("chats.jsonl"))
        .and("--per-device-train-batch-size 2 --gradient-accumulation-steps 2")
        .and(&format!(
            "--learning-rate 1e-3 --lora-dropout {dropout} --quantization nf4 --max-steps {steps}"
        ));
    rig.train(device, &options, steps)
}

pub fn losses(found: &Training, expected: &Training) -> impl Iterator<Item = (f64, f64)> {
    found.steps.iter().zip(&expected.steps).map(|(a, b)| (a.loss, b.loss))
}

pub fn norms(found: &Training, expected: &Training) -> impl Iterator<Item = (f64, f64)> {
    found.steps.iter().zip(&expected.steps).map(|(a, b)| (a.grad_norm, b.grad_norm))
}

impl Device<'_> {
    pub fn suite(&self, verdict: &mut Verdict, options: &str, dtype: &str, cores: &str) -> Result<()> {
        let found: Diagnosis =
            self.rig.temper.run("doctor", &self.options.and(options).and("--json"))?.json()?;
        let comparisons: usize = found.kernels.iter().map(|kernel| kernel.comparisons).sum();
        let worst = found.kernels.iter().map(|kernel| kernel.error / kernel.tolerance).fold(0.0, f64::max);
        verdict.check(
            comparisons > 30 && worst <= 1.0 && found.dtype == dtype && found.tensor_cores.as_deref() == Some(cores),
            format!(
                "{}: {comparisons} comparisons of {} kernels in {}, tensor cores by {}; the worst uses {:.0}% of its tolerance",
                self.name,
                found.kernels.len(),
                found.dtype,
                found.tensor_cores.as_deref().unwrap_or("nothing"),
                100.0 * worst
            ),
        );
        Ok(())
    }

    /// Holds ten steps of each model, and in f32 what its adapter then generates, to the CPU's in f32.
    pub fn training(&self, verdict: &mut Verdict, models: &[&str], dtype: &str, limit: f64) -> Result<()> {
        const STEPS: usize = 10;
        let (rig, devices) = (self.rig, [self.options.with("--dtype", dtype), self.rig.cpu()]);
        for model in models {
            let [found, expected] = devices.each_ref().map(|device| train_fixture(rig, device, model, STEPS));
            let (found, expected, name) = (found?, expected?, format!("{}, {model} in {dtype}", self.name));
            verdict.check(!found.stderr.contains("gives way"), format!("{name}: no kernel gave way"));
            verdict.close(&format!("{name}: {STEPS} losses"), losses(&found, &expected), limit);
            verdict.close(&format!("{name}: gradient norms"), norms(&found, &expected), limit);
            if dtype == "f32" {
                let ask = Options::default()
                    .with("--adapter", &found.adapter)
                    .with("--prompt", "What is 7 times 8?");
                let ask = ask.and("--temperature 0 --max-new-tokens 12");
                let [found, expected] =
                    devices.each_ref().map(|device| rig.temper.run("generate", &device.then(&ask)));
                let (found, expected) = (found?.stdout, expected?.stdout);
                verdict.check(
                    found == expected && !found.trim().is_empty(),
                    format!("{name}: greedy text equals the CPU's"),
                );
            }
        }
        Ok(())
    }

    /// The order in which blocks and warps run must not change a bit of the adapter.
    pub fn reversed(&self, verdict: &mut Verdict, models: &[&str]) -> Result<()> {
        for model in models {
            let adapter = |reverse| {
                let run =
                    train_fixture(self.rig, &self.options.env("SIMULATED_CUDA_REVERSE", reverse), model, 2)?;
                anyhow::Ok(std::fs::read(run.adapter.join("adapter_model.safetensors"))?)
            };
            let claim = format!("{}, {model}: blocks and warps in reverse give the same adapter", self.name);
            verdict.check(adapter("")? == adapter("1")?, claim);
        }
        Ok(())
    }

    /// Every way of saving memory, on a model with a sliding window, against the CPU with none.
    pub fn savings(&self, verdict: &mut Verdict) -> Result<()> {
        let lean =
            self.options.and("--dtype f32 --offload-embeddings --offload-activations --mlp-chunk-tokens 48");
        let found = train_fixture(self.rig, &lean, "mistral", 3)?;
        let expected = train_fixture(self.rig, &self.rig.cpu(), "mistral", 3)?;
        let pairs = losses(&found, &expected).chain(norms(&found, &expected));
        verdict.close(
            &format!("{}, offloaded and chunked: losses and gradient norms", self.name),
            pairs,
            1e-4,
        );
        Ok(())
    }

    /// DPO and GRPO, whose sequences share prefixes, and whose samples come through the cache.
    pub fn methods(&self, verdict: &mut Verdict) -> Result<()> {
        let grpo = "--method grpo --num-generations 4 --max-completion-length 6 --reward regex:^[a-m]";
        for (method, dataset) in [("--method dpo", "pairs.jsonl"), (grpo, "prompts.jsonl")] {
            let options =
                Options::default().with("--model", fixture("qwen3")).with("--dataset", fixture(dataset));
            let options = options.and(method).and("--learning-rate 1e-3 --max-steps 3");
            let found = self.rig.train(&self.options.and("--dtype f32"), &options, 3)?;
            let expected = self.rig.train(&self.rig.cpu(), &options, 3)?;
            let name = format!("{}, {dataset}", self.name);
            verdict.check(
                expected.steps.iter().any(|step| step.grad_norm > 0.0),
                format!("{name}: there is a gradient"),
            );
            verdict.close(&format!("{name}: gradient norms"), norms(&found, &expected), 1e-4);
        }
        Ok(())
    }
}
