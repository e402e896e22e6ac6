//! An adapter's size, before there is one.

use std::collections::BTreeMap;

use lora::LoraConfig;
use models::Footprint;
use tensor_file::TensorFile;

use crate::Result;

/// What an adapter adds to a run's memory.
#[derive(Clone, Copy, Default)]
pub(crate) struct AdapterSize {
    pub parameters: usize,
    /// The values that a token leaves for the backward pass in all adapted layers: `x·Aᵀ` in each, and
    /// DoRA's unscaled output.
    pub kept: usize,
}

impl AdapterSize {
    /// A new adapter. A token goes through only `active` of a stack's experts.
    pub fn of_new(lora: &LoraConfig, footprint: &Footprint, active: usize) -> Result<Self> {
        let (parameters, ranks) = lora.size_over(&footprint.linears)?;
        let kept = footprint.linears.iter().zip(ranks).filter(|(_, rank)| *rank > 0).map(|(layer, rank)| {
            layer.copies().min(active) * rank + usize::from(lora.decomposed) * layer.dims[0]
        });
        Ok(Self { parameters, kept: kept.sum() })
    }

    /// An adapter in PEFT's file.
    pub fn of_stored(file: &TensorFile) -> Self {
        let mut size = Self::default();
        // A tensor may be there under both of its names.
        let once = |name: &String| Some((name.replacen(".language_model.", ".", 1), file.shape(name)?));
        for (name, shape) in file.names().iter().filter_map(once).collect::<BTreeMap<_, _>>() {
            size.parameters += shape.iter().product::<usize>();
            if name.contains("lora_A") || name.contains("lora_magnitude_vector") {
                size.kept += shape.first().unwrap_or(&0);
            }
        }
        size
    }
}
