use std::path::{Path, PathBuf};

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a model could not be written.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Error {
    /// Options that do not go together.
    #[error("{0}")]
    Usage(String),

    #[error(
        "{} is in the way, and an export replaces nothing; choose another output folder, or move it",
        .path.display()
    )]
    Occupied { path: PathBuf },

    #[error("another export is writing into {}; wait for it, or choose another output folder", .folder.display())]
    Busy { folder: PathBuf },

    #[error("{}: {cause}", .path.display())]
    File { path: PathBuf, cause: String },

    #[error("tensor `{name}` holds a NaN or an infinity; copy the model again")]
    NotFinite { name: String },

    #[error("tensor `{name}` has values too large for the type asked for; choose bf16")]
    Overflow { name: String },

    #[error(
        "this form loses the fine-tune, so nothing was written: at best it {0}. Choose a finer type, such as \
         Q8_0, or serve the adapter unmerged; --min-kept 0 writes it all the same"
    )]
    FineTuneLost(crate::Fidelity),

    #[error("llama.cpp cannot run {what}; {remedy}")]
    NotInLlamaCpp { what: String, remedy: &'static str },

    #[error(transparent)]
    Adapter(#[from] lora::Error),

    #[error(transparent)]
    Model(#[from] models::Error),

    #[error(transparent)]
    Tensors(#[from] tensor_file::Error),

    #[error(transparent)]
    Tokenizer(#[from] chat_data::DataError),
}

impl Error {
    /// Whether the fault lies in the options.
    pub fn is_usage(&self) -> bool {
        matches!(self, Self::Usage(_))
    }

    /// For a model that llama.cpp has no form of.
    pub(crate) fn not_in_llama_cpp(what: impl Into<String>) -> Self {
        Self::NotInLlamaCpp { what: what.into(), remedy: "export it with --format merged" }
    }

    /// Names the path that another error is about.
    pub(crate) fn at<Cause: ToString>(path: &Path) -> impl Fn(Cause) -> Self {
        move |cause| Self::File { path: path.into(), cause: cause.to_string() }
    }
}
