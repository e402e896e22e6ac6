use std::io;
use std::path::{Path, PathBuf};

use objectives::rewards::RewardError;

/// A result with this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a run could not start, or go on. Each message names the cause and the remedy.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Error {
    #[error("--{option}: {cause}")]
    Option { option: &'static str, cause: String },

    /// A setting in a file or the environment.
    #[error("{0}")]
    Setting(String),

    #[error("{0}")]
    Device(String),

    #[error("the GPU is out of memory: {cause}; {remedy}")]
    OutOfMemory { cause: String, remedy: String },

    #[error("{}: {cause}", .path.display())]
    File { path: PathBuf, cause: String },

    #[error(
        "token {token} is outside the model's {vocabulary} embeddings; \
         use the tokenizer that belongs to this model"
    )]
    UnknownToken { token: u32, vocabulary: usize },

    #[error(
        "the loss or its gradient was not finite in the last {steps} step(s), up to step {step}; \
         lower --learning-rate, or try --dtype f32"
    )]
    Diverged { step: u64, steps: u64 },

    #[error("the model's output is not finite; check its weights and the adapter, or try --dtype f32")]
    NotFinite,

    #[error("{}: a newer temper wrote it (format {version}); upgrade to read it", .path.display())]
    NewerFormat { path: PathBuf, version: u64 },

    #[error(
        "{} holds a run that this one cannot continue:\n  {}\n\
         choose another --output-dir, or add --overwrite to move that run aside",
        .folder.display(),
        .differences.join("\n  ")
    )]
    OtherRun { folder: PathBuf, differences: Vec<String> },

    #[error(
        "{model} has other weights than the adapter was trained on; give those as --model, \
         or add --allow-other-base if the change is meant"
    )]
    OtherBase { model: String },

    #[error(
        "this run needs {needed}, and there is {}; try {remedies}; if there is more, say so with --memory",
        crate::budget::size(*.available)
    )]
    DoesNotFit { needed: crate::MemoryParts, available: u64, remedies: String },

    #[error("stopped after step {step}, which is saved; the same command goes on from there")]
    Stopped { step: u64 },

    #[error(
        "{row}: the {reward} reward cannot score this row: {cause}; mend the row, or choose another --reward or --score"
    )]
    Unscorable { row: String, reward: String, cause: RewardError },

    #[error("the {reward} reward failed: {cause}")]
    Reward { reward: String, cause: RewardError },

    /// A call that the library's rules do not allow.
    #[error("{0}")]
    Misuse(String),

    #[error(transparent)]
    Adapter(#[from] lora::Error),

    #[error(transparent)]
    Data(#[from] chat_data::DataError),

    #[error(transparent)]
    Export(#[from] export::Error),

    #[error(transparent)]
    Synth(#[from] synth::Error),

    #[error(transparent)]
    Hub(#[from] hub::HubError),

    #[error(transparent)]
    Model(#[from] models::Error),

    #[error(transparent)]
    Tensors(#[from] tensor_file::Error),
}

impl Error {
    /// Whether the fault lies in the options, and not in a file or a device.
    pub fn is_usage(&self) -> bool {
        use lora::Error::{Pattern, Setting};
        match self {
            Self::Option { .. }
            | Self::Setting(_)
            | Self::Data(chat_data::DataError::Option { .. })
            | Self::Adapter(Setting { .. } | Pattern { .. }) => true,
            Self::Export(error) => error.is_usage(),
            Self::Synth(error) => error.is_usage(),
            _ => false,
        }
    }

    /// Whether the same work might succeed another time.
    pub(crate) fn may_pass(&self) -> bool {
        matches!(
            self,
            Self::Device(_)
                | Self::OutOfMemory { .. }
                | Self::Reward { .. }
                | Self::Tensors(tensor_file::Error::Write { .. })
        )
    }

    pub(crate) fn option(option: &'static str, cause: impl Into<String>) -> Self {
        Self::Option { option, cause: cause.into() }
    }

    pub(crate) fn file(path: &Path, cause: impl ToString) -> Self {
        Self::File { path: path.into(), cause: cause.to_string() }
    }
}

/// Names the path that an I/O error is about.
pub(crate) trait AtPath<T> {
    fn at(self, path: &Path) -> Result<T>;
}

impl<T> AtPath<T> for io::Result<T> {
    fn at(self, path: &Path) -> Result<T> {
        self.map_err(|cause| Error::file(path, cause))
    }
}
