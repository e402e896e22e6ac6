//! An adapter's size, before there is one.

use std::path::Path;

use lora::{LayerKind, LoraConfig, SavedAdapter};
use models::Footprint;

use crate::Result;

/// A chunk of a table's logits or gradient, as it goes through its few forms in f32.
const TABLE_SCRATCH_BYTES: usize = 80 << 20;

/// What an adapter adds to a run's memory.
#[derive(Clone, Copy, Default)]
pub(crate) struct AdapterSize {
    pub parameters: usize,
    /// The values that a token leaves for the backward pass in all adapted layers: `x·Aᵀ` in each, and
    /// DoRA's unscaled output.
    pub kept: usize,
    /// The values in frozen tables that came with it.
    pub frozen: usize,
    /// Those that a pass copies into the activations' type: modules that are trained whole, and an adapted head.
    pub copied: usize,
    /// The most bytes that the gradient of one of those takes on its way into the buffer.
    pub scratch_bytes: usize,
}

impl AdapterSize {
    /// A new adapter. A token goes through only `active` of a stack's experts.
    pub fn of_new(lora: &LoraConfig, footprint: &Footprint, active: usize) -> Result<Self> {
        let extent = lora.extent(&footprint.linears)?;
        let (lora, mut size) = (&extent.config, Self { parameters: extent.parameters, ..Self::default() });
        for ((layer, &rank), &is_whole) in footprint.linears.iter().zip(&extent.ranks).zip(&extent.is_whole) {
            let [outputs, inputs] = layer.dims;
            if rank > 0 {
                size.kept += layer.copies().min(active) * rank + usize::from(lora.decomposed) * outputs;
            }
            let has_rows = match layer.kind {
                LayerKind::Head => !lora.head_tokens.is_empty(),
                LayerKind::TiedHead => !lora.embedding_tokens.is_empty(),
                _ => false,
            };
            let (values, is_adapted_table) = (outputs * inputs, layer.is_table() && (is_whole || rank > 0));
            if (is_whole || is_adapted_table || has_rows) && layer.kind != LayerKind::Embedding {
                size.copied += values + outputs * rank;
            }
            let scratch = match is_adapted_table {
                true => TABLE_SCRATCH_BYTES.min(20 * values),
                false => 8 * usize::from(is_whole) * values,
            };
            size.scratch_bytes = size.scratch_bytes.max(scratch);
        }
        Ok(size)
    }

    /// The adapter in `folder`. A fault in it is left for its loader to name.
    pub fn of_stored(folder: &Path, footprint: &Footprint, active: usize) -> Result<Self> {
        let Ok(saved) = SavedAdapter::open(folder, &footprint.linears) else { return Ok(Self::default()) };
        let tables = footprint.linears.iter().enumerate();
        let tables = tables
            .filter(|(index, layer)| saved.has_saved_table(*index) && layer.kind != LayerKind::TiedHead);
        let frozen = tables.map(|(_, table)| table.dims[0] * table.dims[1]).sum();
        Ok(Self { frozen, ..Self::of_new(saved.config(), footprint, active)? })
    }
}
