//! What a teacher adds to a run's memory.

use std::path::Path;

use engine::{Divergence, Precision};
use models::{Footprint, ModelConfig};

use super::adapter::AdapterSize;
use crate::inputs::ModelSource;
use crate::methods::Teaching;
use crate::{ModelOptions, Quantization, Result};

#[derive(Clone, Copy)]
pub(crate) struct TeacherSize {
    /// Its adapter, and its weights unless they are the student's.
    pub bytes: u64,
    pub is_separate: bool,
    /// The bytes of a token in its widest layer, which is the most that a pass with no gradient holds.
    passing: usize,
    /// Those of a token's last state, which waits through the student's pass.
    kept: usize,
    vocabulary: usize,
}

/// A teacher's description and footprint, and how it is held. It may be a bare `config.json`.
fn describe(options: &ModelOptions) -> Result<(ModelConfig, Footprint, Quantization)> {
    let bare = options.model.as_deref().map(Path::new);
    let (config, weights, quantization) =
        match bare.filter(|it| it.exists() && !it.join("tokenizer.json").exists()) {
            Some(path) => (ModelConfig::load(path)?, None, options.quantization.unwrap_or_default()),
            None => {
                let source = ModelSource::open(options, &mut drop)?;
                let weights = source.weights_at_hand();
                (source.config, weights, source.quantization)
            }
        };
    let footprint = config.checkpoint_footprint(weights.as_deref());
    Ok((config, footprint, quantization))
}

impl TeacherSize {
    pub fn of(
        teaching: &Teaching,
        student: (&ModelConfig, &Footprint),
        precision: Precision,
    ) -> Result<Self> {
        let (separate, dtype) = (teaching.separate.as_ref().map(describe).transpose()?, precision.dtype());
        let (model, footprint) =
            separate.as_ref().map_or(student, |(model, footprint, _)| (model, footprint));
        let weights =
            separate.as_ref().map_or(0, |(.., form)| footprint.weight_bytes(form.for_loader(), dtype));
        let adapter = teaching.adapter.as_deref().map(|folder| AdapterSize::of_stored(folder, footprint, 1));
        let adapter = adapter.transpose()?.unwrap_or_default();
        Ok(Self {
            bytes: (weights + 4 * adapter.parameters + adapter.frozen * dtype.size()) as u64,
            is_separate: separate.is_some(),
            passing: footprint.kept.iter().max().unwrap_or(&0) * dtype.size(),
            kept: model.hidden * dtype.size(),
            vocabulary: model.vocabulary,
        })
    }

    /// The peak of a pass of `tokens`, in which the student's activations take `student` bytes.
    pub fn activations(self, tokens: usize, student: f64, is_gpu: bool) -> f64 {
        let beside = tokens * self.kept + Divergence::working_bytes(tokens, self.vocabulary, is_gpu);
        (student + beside as f64).max((tokens * self.passing) as f64)
    }
}
