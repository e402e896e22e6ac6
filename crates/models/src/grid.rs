//! Whether a checkpoint's floats lie on NF4's grid, as those of a merged QLoRA model do.
//!
//! Such a weight is one of NF4's levels plus an adapter's small change, so quantising it again rounds the
//! change away. An ordinary weight is equally likely to lie anywhere between two levels.

use std::f64::consts::TAU;
use std::path::Path;

use nf4_quant::Nf4Matrix;

use crate::checkpoint::Checkpoint;
use crate::{Error, ModelConfig};

/// The matrices that are looked at, and the weights of each.
const MATRICES: usize = 4;
const WEIGHTS: usize = 1 << 16;
/// Rounding takes about twice this share of a change away.
const NEAR: f64 = 0.05;

/// How near weights lie to the levels: 1 on them, and 0 if they are spread evenly.
#[derive(Default)]
struct Nearness {
    sum: f64,
    count: f64,
}

impl Nearness {
    fn add(&mut self, weights: &[f32]) {
        let levels = Nf4Matrix::LEVELS;
        for block in weights.chunks_exact(Nf4Matrix::BLOCK) {
            let scale = block.iter().fold(0f32, |largest, weight| largest.max(weight.abs()));
            for value in block.iter().map(|weight| weight / scale) {
                // Ordinary weights crowd at zero, and a block's largest is always on a level.
                let below = levels.partition_point(|level| *level <= value).saturating_sub(1);
                if matches!(below, 1..=5 | 8..=13) {
                    let place = (value - levels[below]) / (levels[below + 1] - levels[below]);
                    self.sum += (TAU * f64::from(place)).cos();
                    self.count += 1.0;
                }
            }
        }
    }

    /// It must also be well beyond what chance gives so many weights.
    fn is_near(&self) -> bool {
        self.sum > (NEAR * self.count).max(4.0 * self.count.sqrt())
    }
}

/// Whether the model in `folder` is in floats that NF4 would round a fine-tune out of.
pub fn lies_on_nf4_grid(folder: &Path) -> Result<bool, Error> {
    let (config, mut checkpoint) = (ModelConfig::load(folder)?, Checkpoint::open(folder)?);
    if checkpoint.is_quantized() {
        return Ok(false);
    }
    // A mixer's output is among each layer's smaller matrices.
    let outputs: Vec<_> = config.decoder.iter().map(|layer| layer.mixer.output()).collect();
    let mut nearness = Nearness::default();
    for layer in outputs.iter().step_by(outputs.len().div_ceil(MATRICES).max(1)) {
        let data = checkpoint.take_floats(&layer.tensor_name(), &layer.dims)?;
        nearness.add(&data.iter().take(WEIGHTS).collect::<Vec<f32>>());
    }
    Ok(nearness.is_near())
}
