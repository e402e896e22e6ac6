//! What a benchmark found.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::config::spelling;
use crate::text::grouped;
use crate::{Method, Precision, Quantization};

/// The result of [`bench`](crate::bench()). Its `Display` is a report for a person to read.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Benchmark {
    /// The device.
    pub device: String,
    /// Whether the weights were random, for want of real ones.
    pub random_weights: bool,
    /// The model's own parameters.
    pub parameters: usize,
    /// How they were held.
    pub quantization: Quantization,
    /// The type of activations.
    pub dtype: Precision,
    /// Whether layers were computed again in the backward pass.
    pub gradient_checkpointing: bool,
    /// What a step does.
    pub method: Method,
    /// The new tokens a second while GRPO generates, its prompts' reading included.
    pub generated_per_s: Option<f64>,
    /// The length of every sequence.
    pub sequence_length: usize,
    /// The tokens of one optimiser step, on all devices. A shared prompt counts for each of its sequences.
    pub tokens_per_step: usize,
    /// The first step, which compiles and tunes and so does not count.
    pub first_step_s: f64,
    /// Each step that counts.
    pub step_s: Vec<f64>,
    /// What the first step and those gave. A seed's steps are the same on every device, to rounding.
    pub steps: Vec<StepResult>,
    /// At the median step.
    pub tokens_per_s: f64,
    /// The most that was reserved on a GPU, or resident for the CPU.
    pub peak_memory_bytes: Option<u64>,
    /// The arithmetic that the model needs, in TFLOP/s. Recomputation does not count.
    pub tflops: f64,
    /// The best of `matmuls`, of which `--smoke` times none.
    pub matmul_peak_tflops: Option<f64>,
    /// The one over the other.
    pub share_of_peak: Option<f64>,
    /// The products that were timed on their own.
    pub matmuls: Vec<MatmulRate>,
    /// One more step, in which the device finished each kernel before it began the next. Slowest first.
    pub kernels: Vec<KernelTime>,
}

/// A step's loss, and its gradient's norm before clipping.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct StepResult {
    pub loss: f64,
    pub grad_norm: f64,
}

/// The rate of `[rows, inputs]·[outputs, inputs]ᵀ`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct MatmulRate {
    pub rows: usize,
    pub inputs: usize,
    pub outputs: usize,
    pub tflops: f64,
}

/// A kernel's part in one step. `other` is the time outside all kernels.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct KernelTime {
    pub name: String,
    pub calls: u64,
    pub seconds: f64,
    pub share: f64,
    /// On a GPU, the sizes of what its launches read or write, each counted once a launch.
    pub operand_bytes: Option<u64>,
}

impl fmt::Display for Benchmark {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut line = |label: &str, text: String| writeln!(formatter, "{label:<13}{text}");
        let weights = if self.random_weights { "random " } else { "" };
        let (quantization, dtype) = (spelling(&self.quantization), spelling(&self.dtype));
        let recomputation = if self.gradient_checkpointing { "on" } else { "off" };
        line("device", self.device.clone())?;
        let parameters = grouped(self.parameters as u64);
        line(
            "model",
            format!("{parameters} {weights}parameters, quantization {quantization}, dtype {dtype}"),
        )?;
        let (sequences, length) = (self.tokens_per_step / self.sequence_length, self.sequence_length);
        line(
            "step",
            format!(
                "{}, {sequences} x {length} tokens, recomputation {recomputation}",
                spelling(&self.method)
            ),
        )?;
        let (speed, steps) = (grouped(self.tokens_per_s.round() as u64), self.step_s.len());
        let which = match self.kernels.is_empty() {
            true => "in the first step, which may have waited for kernels to compile".into(),
            false => format!("the median of {steps} steps after one of {:.1} s", self.first_step_s),
        };
        line("speed", format!("{speed} tokens/s, {which}"))?;
        if let Some(speed) = self.generated_per_s {
            line("generation", format!("{} new tokens/s", grouped(speed.round() as u64)))?;
        }
        if let Some(bytes) = self.peak_memory_bytes {
            line("peak memory", format!("{} MiB", grouped(bytes.div_ceil(1 << 20))))?;
        }
        let against_peak = (self.share_of_peak.zip(self.matmul_peak_tflops))
            .map(|(share, peak)| format!(", {:.0}% of the measured matmul peak of {peak:.3}", 100.0 * share));
        line("arithmetic", format!("{:.3} TFLOP/s{}", self.tflops, against_peak.unwrap_or_default()))?;
        if self.kernels.is_empty() {
            return Ok(());
        }
        write!(formatter, "\n{:<20}{:>7}{:>12}{:>8}", "kernel", "calls", "ms a step", "share")?;
        if self.kernels.iter().any(|kernel| kernel.operand_bytes.is_some()) {
            write!(formatter, "{:>14}", "operand MiB")?;
        }
        self.kernels.iter().try_for_each(|KernelTime { name, calls, seconds, share, operand_bytes }| {
            write!(formatter, "\n{name:<20}{calls:>7}{:>12.2}{:>7.1}%", 1e3 * seconds, 100.0 * share)?;
            operand_bytes
                .map_or(Ok(()), |bytes| write!(formatter, "{:>14}", grouped(bytes.div_ceil(1 << 20))))
        })
    }
}
