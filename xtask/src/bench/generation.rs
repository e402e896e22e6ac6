//! Generation, beside llama.cpp's Q4_K_M of the same model.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use serde::Deserialize;

use super::Bench;
use super::llama_cpp::{self, LlamaCpp};
use crate::gpu::shapes;
use crate::process;
use crate::program::Options;

/// Numbers of sequences, each with the least ratio.
const GOALS: [(usize, f64); 2] = [(1, 1.0), (16, 1.5)];
/// Each sequence's prompt, and its new tokens.
const TOKENS: [usize; 2] = [32, 64];

#[derive(Deserialize)]
struct Benchmark {
    batches: Vec<Batch>,
}

#[derive(Deserialize)]
struct Batch {
    tokens_per_s: Vec<f64>,
}

impl Bench<'_> {
    pub(super) fn generation(&mut self) -> Result<()> {
        let (llama_cpp, model) =
            (LlamaCpp::set_up(self.python, self.args.avx2)?, self.python.model_folder(&self.args.model)?);
        let (exported, quantized) = (self.scratch.join("exported"), self.scratch.join("model.gguf"));
        let export = Options::default().with("--model", &model).with("--output-dir", &exported);
        self.temper.run("export", &export.and("--device cpu --format gguf --gguf-type f16"))?;
        llama_cpp::quantize(&exported.join("model-F16.gguf"), &quantized)?;
        self.race_llama_cpp(&llama_cpp, &self.args.model, [&model, &quantized])
    }

    pub(super) fn generation_at_a_larger_shape(&mut self) -> Result<()> {
        let (llama_cpp, config) =
            (LlamaCpp::set_up(self.python, self.args.avx2)?, self.scratch.join("config.json"));
        fs::write(&config, shapes::qwen3_1_7b().to_string())?;
        let quantized = llama_cpp.folder.join("Qwen3-1.7B-Q4_K_M.gguf");
        if !quantized.exists() {
            let (mut script, random) =
                (self.python.script("make_gguf_shape.py"), self.scratch.join("random.gguf"));
            process::run(
                script.env("PYTHONPATH", llama_cpp.source.join("gguf-py")).arg(&config).arg(&random),
            )?;
            llama_cpp::quantize(&random, &quantized)?;
        }
        self.race_llama_cpp(&llama_cpp, "Qwen3-1.7B's shape", [&config, &quantized])
    }

    /// Each program's best round counts, since whatever else the machine does can only slow one down.
    fn race_llama_cpp(&mut self, llama_cpp: &LlamaCpp, name: &str, [ours, theirs]: [&Path; 2]) -> Result<()> {
        let ([prompt, new], rounds) = (TOKENS, usize::from(self.args.steps));
        for (sequences, goal) in GOALS {
            let options = self.on_cpu().with("--model", ours).and(&format!(
                "--json --generate {sequences} --max-steps {rounds} --max-prompt-length {prompt} --max-completion-length {new}"
            ));
            let ours = self.temper.run("bench", &options)?.json::<Benchmark>()?.batches;
            let theirs = llama_cpp.generate(theirs, sequences, TOKENS, rounds)?;
            let [ours, theirs] = [ours.into_iter().flat_map(|batch| batch.tokens_per_s).collect(), theirs]
                .map(|rates: Vec<f64>| rates.into_iter().reduce(f64::max).context("no round was timed"));
            let (ours, theirs) = (ours?, theirs?);
            self.verdict.check(
                ours >= goal * theirs,
                format!(
                    "{name}, {sequences} sequence(s): {ours:.1} new tokens/s, and llama.cpp {theirs:.1}: {:.2} times as fast; the goal is {goal}",
                    ours / theirs
                ),
            );
        }
        Ok(())
    }
}
