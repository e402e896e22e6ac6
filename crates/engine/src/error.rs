use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// A result with this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a device could not do its work.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum Error {
    /// `option` is a field's name, with hyphens for its underscores.
    #[error("`{}`: {cause}", .option.replace('-', "_"))]
    Option { option: &'static str, cause: String },

    /// A variable of the environment.
    #[error("{0}")]
    Setting(String),

    #[error("{0}")]
    Device(String),

    #[error("out of GPU memory: {cause}; {remedy}")]
    OutOfMemory { cause: String, remedy: String },

    #[error("{}: {cause}", .path.display())]
    File { path: PathBuf, cause: String },

    #[error("there is no token {token} in a vocabulary of {vocabulary}")]
    UnknownToken { token: u32, vocabulary: usize },

    #[error("the model's output is not finite")]
    NotFinite,

    /// Every process of the job knows of it.
    #[error(transparent)]
    Process(Failure),

    /// Some of the job's processes have died or stalled.
    #[error("{0}")]
    Lost(String),

    /// A call that the library's rules do not allow.
    #[error("{0}")]
    Misuse(String),

    #[error(transparent)]
    Adapter(#[from] lora::Error),

    #[error(transparent)]
    Model(#[from] models::Error),

    #[error(transparent)]
    Tensors(#[from] tensor_file::Error),
}

/// What a failure allows, the mildest first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum FailureKind {
    /// It may pass, and came before any of the step's gradient.
    BeforeStep,
    /// It may pass.
    Passing,
    /// It may pass with less memory.
    OutOfMemory,
    /// It would happen again.
    Lasting,
    /// The same, and the options are at fault.
    Usage,
}

/// One process's failure, which all the others know of.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("process {rank}: {cause}")]
#[allow(missing_docs)]
pub struct Failure {
    pub rank: usize,
    pub kind: FailureKind,
    pub cause: String,
}
