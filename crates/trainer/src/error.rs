use std::io;
use std::path::{Path, PathBuf};

use engine::{Failure, FailureKind};
use objectives::rewards::RewardError;

use crate::text::size;

/// A result with this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a run could not start, or go on. Each message names the cause and the remedy.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Error {
    /// `option` is spelt as its flag is, without the dashes. The message names the config's field.
    #[error("`{}`: {cause}", .option.replace('-', "_"))]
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
        "this run needs {} ({parts}), and there is {}, less a margin of {}; try {remedies}; if there is more, \
         say so with --memory",
        size(*.needed),
        size(*.available),
        size(*.margin)
    )]
    DoesNotFit { needed: u64, parts: String, available: u64, margin: u64, remedies: String },

    #[error("stopped after step {step}, which is saved; the same command goes on from there")]
    Stopped { step: u64 },

    #[error(
        "{row}: the {reward} reward cannot score this row: {cause}; mend the row, or choose another --reward or --score"
    )]
    Unscorable { row: String, reward: String, cause: RewardError },

    #[error("the {reward} reward failed: {cause}")]
    Reward { reward: String, cause: RewardError },

    /// One of several processes failed, and the others have ended with it.
    #[error(transparent)]
    Process(Failure),

    /// One of several processes died or stalled.
    #[error("{0}")]
    Lost(String),

    #[error("a tool or the environment failed: {cause}")]
    Environment { cause: RewardError },

    /// A call that the library's rules do not allow.
    #[error("{0}")]
    Misuse(String),

    #[error(transparent)]
    Adapter(#[from] lora::Error),

    #[error(transparent)]
    Data(chat_data::DataError),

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

impl From<chat_data::DataError> for Error {
    fn from(error: chat_data::DataError) -> Self {
        match error {
            chat_data::DataError::Option { option, cause } => Self::Option { option, cause },
            other => Self::Data(other),
        }
    }
}

impl From<engine::Error> for Error {
    fn from(error: engine::Error) -> Self {
        use engine::Error as Engine;
        match error {
            Engine::Option { option, cause } => Self::Option { option, cause },
            Engine::Setting(cause) => Self::Setting(cause),
            Engine::Device(cause) => Self::Device(cause),
            Engine::OutOfMemory { cause, remedy } => Self::OutOfMemory { cause, remedy },
            Engine::File { path, cause } => Self::File { path, cause },
            Engine::UnknownToken { token, vocabulary } => Self::UnknownToken { token, vocabulary },
            Engine::NotFinite => Self::NotFinite,
            Engine::Process(failure) => Self::Process(failure),
            Engine::Lost(cause) => Self::Lost(cause),
            Engine::Misuse(cause) => Self::Misuse(cause),
            Engine::Adapter(error) => error.into(),
            Engine::Model(error) => error.into(),
            Engine::Tensors(error) => error.into(),
        }
    }
}

impl Error {
    /// Whether the fault lies in the options, and not in a file or a device.
    pub fn is_usage(&self) -> bool {
        use lora::Error::{Pattern, Setting};
        match self {
            Self::Option { .. } | Self::Setting(_) | Self::Adapter(Setting { .. } | Pattern { .. }) => true,
            Self::Process(failure) => failure.kind == FailureKind::Usage,
            Self::Export(error) => error.is_usage(),
            Self::Synth(error) => error.is_usage(),
            _ => false,
        }
    }

    /// Whether the same work might succeed another time, and how.
    pub(crate) fn kind(&self) -> FailureKind {
        match self {
            Self::Process(failure) => failure.kind,
            Self::Reward { .. } | Self::Environment { .. } => FailureKind::BeforeStep,
            Self::Device(_) | Self::Tensors(tensor_file::Error::Write { .. }) => FailureKind::Passing,
            Self::OutOfMemory { .. } => FailureKind::OutOfMemory,
            _ if self.is_usage() => FailureKind::Usage,
            _ => FailureKind::Lasting,
        }
    }

    /// The message, with an option named by its flag instead of its field.
    pub fn with_flags(&self) -> String {
        match self {
            Self::Option { option, cause } => format!("--{option}: {cause}"),
            other => other.to_string(),
        }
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
