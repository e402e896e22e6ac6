//! One file a family. Each assembles its description from the standard decoder's parts and its own.

mod family;
mod gemma3;
mod gemma4;
mod glm4;
mod gpt_oss;
mod granite;
mod lfm2;
mod llama;
mod ministral3;
mod mistral;
mod olmo2;
mod phi3;
mod qwen2;
mod qwen3;
mod qwen3_5;
mod qwen3_moe;
mod smollm3;
mod standard;
mod windows;

use std::path::Path;

use crate::description::packing::Packing;
use crate::json::Settings;
use crate::{Error, ModelConfig};
use family::Family;

const FAMILIES: &[Family] = &[
    gemma3::FAMILY,
    gemma4::FAMILY,
    gemma4::UNIFIED_FAMILY,
    glm4::FIRST_FAMILY,
    glm4::FAMILY,
    gpt_oss::FAMILY,
    granite::FAMILY,
    granite::FUSED_FAMILY,
    lfm2::FAMILY,
    llama::FAMILY,
    ministral3::FAMILY,
    mistral::FAMILY,
    ministral3::WRAPPER_FAMILY,
    olmo2::FAMILY,
    olmo2::WINDOWED_FAMILY,
    phi3::FAMILY,
    qwen2::FAMILY,
    qwen3::FAMILY,
    qwen3_moe::FAMILY,
    qwen3_5::FAMILY,
    qwen3_5::MIXTURE_FAMILY,
    smollm3::FAMILY,
];

/// The modules that any family's checkpoints may hold beside the text model, such as a vision tower.
pub fn auxiliary_modules() -> Vec<&'static str> {
    let mut modules = Vec::new();
    for module in FAMILIES.iter().flat_map(|family| family.auxiliary_modules) {
        if !modules.contains(module) {
            modules.push(*module);
        }
    }
    modules
}

impl ModelConfig {
    /// Reads the config in a model's folder, or one that is named itself. It needs no weights.
    pub fn load(folder: &Path) -> Result<Self, Error> {
        if folder.is_file() {
            return Self::from_file(folder);
        }
        let (path, generation) = (folder.join("config.json"), folder.join("generation_config.json"));
        if !path.exists() {
            return Err(Error::NotAModel { folder: folder.into() });
        }
        let mut config = Self::from_file(&path)?;
        if generation.exists() {
            config.stop_tokens.extend(standard::stop_tokens(&Settings::open(&generation)?)?);
            config.stop_tokens.sort_unstable();
            config.stop_tokens.dedup();
        }
        Ok(config)
    }

    /// Reads a `config.json` on its own, under any name.
    pub fn from_file(path: &Path) -> Result<Self, Error> {
        let settings = Settings::open(path)?;
        let packing = Packing::read(&settings)?;
        let found: String = settings.required("model_type")?;
        let Some(family) = FAMILIES.iter().find(|own| own.model_type == found.trim_end_matches("_text"))
        else {
            let known = FAMILIES.iter().map(|family| family.model_type).collect();
            return Err(Error::UnknownArchitecture { path: path.into(), found, known });
        };
        let mut model =
            (family.describe)(&settings.child("text_config")?.unwrap_or_else(|| settings.clone()))?;
        model.architecture = family.model_type.into();
        model.tied_head |= settings.flag("tie_word_embeddings")?;
        model.has_multimodal_class = !family.auxiliary_modules.is_empty();
        for token in standard::stop_tokens(&settings)? {
            if !model.stop_tokens.contains(&token) {
                model.stop_tokens.push(token);
            }
        }
        model.is_merged = settings.flag("temper_merged")?;
        model.packing = packing;
        Ok(model)
    }
}
