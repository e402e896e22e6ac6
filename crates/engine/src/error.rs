use std::path::PathBuf;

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
