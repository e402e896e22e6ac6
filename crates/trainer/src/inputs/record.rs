//! `temper.json`: what an adapter's folder says about how it was trained, beyond PEFT's own files.

use std::path::Path;

use chat_data::TemplateOptions;
use serde::{Deserialize, Serialize};

use super::fingerprint::Fingerprint;
use super::objective::ObjectiveSettings;
use super::rows::RowSettings;
use crate::stored::{read_json, read_versioned, write_versioned};
use crate::{Error, Quantization, Result};

const FILE: &str = "temper.json";
const PEFT_FILE: &str = "adapter_config.json";
const VERSION: u64 = 1;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Record {
    /// The commit of a base model from the Hub. Earlier adapters have the revision asked for, or none.
    pub revision: Option<String>,
    /// Its weights. Earlier adapters lack this, and `rows`.
    pub base: Option<Fingerprint>,
    pub rows: Option<RowSettings>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub objective: Option<ObjectiveSettings>,
    pub quantization: Quantization,
    pub system_prompt: Option<String>,
    /// With these, the folder's own tokenizer and template load as they were in training.
    pub template: TemplateOptions,
    pub turn_end: Option<TurnEnd>,
}

/// Markers that are learnt as another token.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct TurnEnd {
    pub markers: Vec<u32>,
    pub eos: u32,
}

impl TurnEnd {
    /// The token to learn where `next` comes next.
    pub fn target(&self, next: u32) -> u32 {
        if self.markers.contains(&next) { self.eos } else { next }
    }
}

impl Record {
    /// An adapter that PEFT saved has none.
    pub fn read(adapter: &Path) -> Result<Option<Self>> {
        let path = adapter.join(FILE);
        path.exists().then(|| read_versioned(&path, VERSION)).transpose()
    }

    /// Writes it beside PEFT's files, and gives the commit to PEFT too.
    pub fn write(&self, adapter: &Path) -> Result<()> {
        if let Some(commit) = &self.revision {
            let path = adapter.join(PEFT_FILE);
            let mut config = read_json(&path)?;
            config["revision"] = commit.as_str().into();
            tensor_file::write_atomically(&path, format!("{config:#}\n").as_bytes())?;
        }
        write_versioned(&adapter.join(FILE), VERSION, self)
    }
}

/// What an adapter's PEFT config says about its base.
#[derive(Default)]
pub(crate) struct PeftBase {
    pub name: Option<String>,
    pub revision: Option<String>,
    /// Only Unsloth says.
    pub quantization: Option<Quantization>,
}

impl PeftBase {
    pub fn read(adapter: &Path) -> Result<Self> {
        let path = adapter.join(PEFT_FILE);
        if !adapter.exists() {
            return Err(Error::file(
                adapter,
                "there is no such folder; name a run's folder, or an adapter's",
            ));
        }
        if !path.exists() {
            return Err(lora::Error::NotAnAdapter { folder: adapter.into() }.into());
        }
        let config = read_json(&path)?;
        let text = |key: &str| config[key].as_str().filter(|text| !text.is_empty()).map(String::from);
        let quantization = match text("unsloth_training_method").as_deref() {
            Some("qlora") => Some(Quantization::Nf4),
            Some("lora") => Some(Quantization::None),
            _ => None,
        };
        Ok(Self { name: text("base_model_name_or_path"), revision: text("revision"), quantization })
    }
}
