//! `config.json`, as the model's description and as it is written.

use std::path::Path;

use models::ModelConfig;
use serde_json::Value;

use crate::{Error, Result};

/// Far above the largest tokenizers and indexes, which have some tens of megabytes.
const MAX_JSON_BYTES: u64 = 256 << 20;

pub(crate) fn read_json(path: &Path) -> Result<Value> {
    tensor_file::read_json(path, MAX_JSON_BYTES).map(Value::Object).map_err(Error::at(path))
}

pub(crate) struct Config {
    pub model: ModelConfig,
    pub json: Value,
}

impl Config {
    pub fn load(folder: &Path) -> Result<Self> {
        Ok(Self { model: ModelConfig::load(folder)?, json: read_json(&folder.join("config.json"))? })
    }

    /// The text model's settings, which a multimodal config nests.
    pub fn text(&self) -> &Value {
        Some(&self.json["text_config"]).filter(|text| text.is_object()).unwrap_or(&self.json)
    }
}
