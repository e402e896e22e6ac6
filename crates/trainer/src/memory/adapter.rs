//! An adapter's size, before there is one.

use std::collections::BTreeMap;

use lora::LoraConfig;
use models::Footprint;
use tensor_file::TensorFile;

/// What an adapter adds to a run's memory.
#[derive(Clone, Copy, Default)]
pub(crate) struct AdapterSize {
    pub parameters: usize,
    /// The values that a token leaves for the backward pass in all adapted layers: `x·Aᵀ` in each, and
    /// DoRA's unscaled output.
    pub kept: usize,
}

impl AdapterSize {
    /// A new adapter on the model's plain linear layers.
    pub fn of_new(lora: &LoraConfig, footprint: &Footprint) -> Self {
        // Targets that match nothing here get their error from the loaded model, which knows more names.
        let chosen = lora.targets.select(&footprint.linears).unwrap_or_default();
        let mut size = Self::default();
        for (layer, _) in footprint.linears.iter().zip(chosen).filter(|(_, chosen)| *chosen) {
            let [outputs, inputs] = layer.dims;
            size.parameters += lora.rank * (outputs + inputs);
            size.kept += lora.rank + usize::from(lora.decomposed) * outputs;
        }
        size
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
