//! The settings that say what a file is.

use models::description::{GgufConfig, GgufValue};

use super::file::Metadata;
use crate::{Error, Result};

/// The first settings of a file of `kind`, unless llama.cpp cannot run the model.
pub(super) fn general(model: &GgufConfig, kind: &str, name: &str) -> Result<Metadata> {
    if let Some(what) = &model.refusal {
        return Err(Error::not_in_llama_cpp(what));
    }
    let mut metadata = Metadata::default();
    metadata.set("general.architecture", model.architecture);
    metadata.set("general.type", kind);
    metadata.set("general.name", name);
    Ok(metadata)
}

pub(super) fn add_architecture(model: &GgufConfig, metadata: &mut Metadata) {
    for (key, value) in &model.settings {
        let key = format!("{}.{key}", model.architecture);
        match value {
            GgufValue::Size(size) => metadata.set(&key, u32::try_from(*size).unwrap_or(u32::MAX)),
            GgufValue::Float(number) => metadata.set(&key, *number),
            GgufValue::Text(text) => metadata.set(&key, *text),
            GgufValue::Integers(numbers) => metadata.set(&key, numbers.clone()),
            GgufValue::Flags(flags) => metadata.set(&key, flags.clone()),
        }
    }
}
