use std::path::PathBuf;

/// Why a model could not be loaded.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Error {
    #[error("{} has no config.json; name a folder that transformers saved a model in", .folder.display())]
    NotAModel { folder: PathBuf },

    #[error("{}: {cause}", .path.display())]
    Json { path: PathBuf, cause: String },

    #[error("{}: the architecture {found:?} is not supported; temper has {}", .path.display(), .known.join(", "))]
    UnknownArchitecture { path: PathBuf, found: String, known: Vec<&'static str> },

    #[error("{}: `{setting}` is {value}, which temper does not implement", .path.display())]
    Unsupported { path: PathBuf, setting: String, value: String },

    #[error(
        "{} has no model.safetensors or pytorch_model.bin, whole or in shards; download the weights",
        .folder.display()
    )]
    NoWeights { folder: PathBuf },

    #[error("{}: tensor `{name}` {fault}; do the weights belong to this config.json?", .folder.display())]
    Mismatch { folder: PathBuf, name: String, fault: String },

    #[error("{}: tensor `{name}` cannot be used: {source}", .folder.display())]
    Quantized { folder: PathBuf, name: String, source: nf4_quant::Error },

    #[error(
        "{}: LoftQ compares weights with their quantised form, so it needs a checkpoint that is not \
         quantised, loaded as nf4 or int8",
        .folder.display()
    )]
    NoOriginalWeights { folder: PathBuf },

    #[error("LoftQ does not combine with DoRA; choose one")]
    LoftqWithDora,

    #[error(transparent)]
    File(#[from] tensor_file::Error),
}
