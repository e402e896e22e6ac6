//! Which encoding each matrix gets in each type of file.

use lora::LayerKind;
use models::description::MatrixSpec;

use super::tensors::GgufMatrix;
use crate::GgufType;
use crate::encoding::Encoding;
use crate::weights::Weights;

const VALUES: [&str; 2] = ["attn_v", "attn_qkv"];

impl GgufType {
    /// llama.cpp's name for it, and its number for `general.file_type`.
    pub(super) fn label(self) -> (&'static str, u32) {
        match self {
            Self::F16 => ("F16", 1),
            Self::Bf16 => ("BF16", 32),
            Self::Q8_0 => ("Q8_0", 7),
            Self::Q4KM => ("Q4_K_M", 15),
        }
    }

    pub(crate) fn file_name(self, stem: &str) -> String {
        format!("{stem}-{}.gguf", self.label().0)
    }

    pub(super) fn encoding(self, tensor: &GgufMatrix, weights: &Weights) -> Encoding {
        let choices: &[Encoding] = match self {
            // A small error in a router changes which experts run.
            _ if tensor.role.starts_with("ffn_gate_inp") => &[Encoding::F32],
            // Any other type would be larger, and no more exact.
            _ if weights.is_unchanged_mxfp4(tensor.layer) => &[Encoding::Mxfp4],
            // llama-quantize leaves it as it is.
            _ if tensor.role == "per_layer_model_proj" => &[Encoding::F16],
            Self::F16 => &[Encoding::F16],
            Self::Bf16 => &[Encoding::Bf16],
            Self::Q8_0 => &[Encoding::Q8_0],
            Self::Q4KM if is_sensitive(tensor, weights) => &[Encoding::Q6K, Encoding::Q8_0],
            Self::Q4KM => &[Encoding::Q4K, Encoding::Q5_0],
        };
        let width = weights.layers[tensor.layer].dims[1];
        choices.iter().copied().find(|own| width.is_multiple_of(own.block().0)).unwrap_or(Encoding::F16)
    }
}

/// The matrices that `llama-quantize` gives more bits in Q4_K_M.
fn is_sensitive(tensor: &GgufMatrix, weights: &Weights) -> bool {
    let spec = &weights.layers[tensor.layer];
    let Some(block) = spec.layer else {
        return spec.kind == LayerKind::Head || weights.is_tied;
    };
    let blocks = weights.config.model.layers;
    // The first and last eighths, and every third between.
    let is_favoured =
        |at: usize, count: usize| at < count / 8 || at >= 7 * count / 8 || (at - count / 8) % 3 == 2;
    // Not every block has values of its own.
    let has_values = |own: &&MatrixSpec| own.gguf_names.iter().any(|role| VALUES.contains(role));
    let values = || weights.layers.iter().filter(has_values);
    // Beside eight experts, or in a model of 70B's depth, these cost next to nothing.
    let has_eight_experts = weights.config.model.router().is_some_and(|router| router.experts == 8);
    match tensor.role {
        role if VALUES.contains(&role) => {
            let earlier = values().filter(|own| own.layer < spec.layer).count();
            is_favoured(earlier, values().count()) || has_eight_experts || blocks == 80
        }
        "attn_k" | "attn_output" => has_eight_experts,
        role => role.starts_with("ffn_down") && is_favoured(block, blocks),
    }
}
