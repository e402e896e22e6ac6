//! Which matrices a checkpoint has already packed, found without reading any.

use super::tensors::MatrixSpec;
use crate::Error;
use crate::fp8::Fp8Config;
use crate::json::Settings;

/// A packed weight's size, with its share of the scales.
pub(crate) const NESTED_NF4_BITS: f64 = 4.127;
const PLAIN_NF4_BITS: f64 = 4.5;
pub(crate) const INT8_BITS: f64 = 8.0;

/// What a config's `quantization_config` says, for when the weights are not at hand.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Packing {
    bits: f64,
    /// The modules that were left as floats, by a part of their names.
    skipped: Vec<String>,
    /// bitsandbytes packs only linear modules, and from transformers 5 on, experts are none.
    skips_experts: bool,
    /// Whether it is the experts that are packed, in MXFP4, and nothing else.
    pub is_mxfp4: bool,
}

impl Packing {
    pub fn read(settings: &Settings) -> Result<Option<Self>, Error> {
        let Some(own) = settings.child("quantization_config")? else { return Ok(None) };
        // FP8 is decoded as it is read, and is then floats like any others.
        if Fp8Config::read(&own)?.is_some() {
            return Ok(None);
        }
        if own.get::<String>("quant_method")?.is_some_and(|method| method == "mxfp4") {
            return Ok(Some(Self { bits: 0.0, skipped: Vec::new(), skips_experts: false, is_mxfp4: true }));
        }
        own.only("quant_method", "bitsandbytes".to_owned())?;
        let nf4_bits = if own.flag("bnb_4bit_use_double_quant")? { NESTED_NF4_BITS } else { PLAIN_NF4_BITS };
        let skipped: Vec<String> = own.get("llm_int8_skip_modules")?.unwrap_or_default();
        let version = settings.get::<String>("transformers_version").ok().flatten();
        Ok(Some(Self {
            bits: if own.flag("load_in_8bit")? { INT8_BITS } else { nf4_bits },
            skipped: skipped
                .iter()
                .map(|name| format!(".{name}.").replace(".language_model.", "."))
                .collect(),
            skips_experts: !version.is_some_and(|version| version.starts_with("4.")),
            is_mxfp4: false,
        }))
    }

    /// The bits of each of a matrix's weights, unless they are floats.
    pub fn bits(&self, matrix: &MatrixSpec, copy: usize) -> Option<f64> {
        let name = format!(".{}", first_tensor(matrix, copy));
        let is_skipped = self.skipped.iter().any(|part| name.contains(part));
        (matrix.is_packable() && !is_skipped && !(matrix.is_stack() && self.skips_experts))
            .then_some(self.bits)
    }
}

/// An expert that is part of a whole stack has no tensor of this name. Such a stack is never packed.
fn first_tensor(matrix: &MatrixSpec, copy: usize) -> String {
    matrix.expert_tensor_names(copy).into_iter().next().unwrap_or_else(|| matrix.tensor_name())
}

/// The same as [`Packing::bits`], by the tensors that a checkpoint `has` beside the matrix.
pub(crate) fn stored_bits(matrix: &MatrixSpec, copy: usize, has: impl Fn(&str) -> bool) -> Option<f64> {
    let name = first_tensor(matrix, copy);
    let signs = [
        (format!("{name}.nested_absmax"), NESTED_NF4_BITS),
        (format!("{name}.absmax"), PLAIN_NF4_BITS),
        (format!("{}SCB", name.trim_end_matches("weight")), INT8_BITS),
    ];
    signs.into_iter().find(|(tensor, _)| has(tensor)).map(|(_, bits)| bits)
}
