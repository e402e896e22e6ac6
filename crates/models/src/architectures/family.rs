use crate::json::Settings;
use crate::{Error, ModelConfig};

type Describe = fn(&Settings) -> Result<ModelConfig, Error>;

pub(super) struct Family {
    /// Without the `_text` that marks the text model of a multimodal one.
    pub model_type: &'static str,
    /// Takes the text model's settings, and refuses each that it does not implement.
    pub describe: Describe,
    /// What its checkpoints may hold beside the text model.
    pub auxiliary_modules: &'static [&'static str],
}

impl Family {
    pub const fn new(model_type: &'static str, describe: Describe) -> Self {
        Self { model_type, describe, auxiliary_modules: &[] }
    }

    /// Sets [`auxiliary_modules`](Self::auxiliary_modules), for a family that transformers has a multimodal class for.
    pub const fn beside(self, auxiliary_modules: &'static [&'static str]) -> Self {
        Self { auxiliary_modules, ..self }
    }
}
