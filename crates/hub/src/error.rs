use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

/// The result of this crate's functions.
pub type Result<T, E = HubError> = std::result::Result<T, E>;

/// Why a name could not be turned into local files, or an upload failed. Each message gives the remedy.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each variant's message documents it and its fields")]
pub enum HubError {
    #[error("there is no folder `{}`; give a model's folder, or a Hub name (owner/name)", .path.display())]
    NoSuchFolder { path: PathBuf },

    #[error("`{}` is a file; give the folder that holds the model's config.json", .path.display())]
    NotAFolder { path: PathBuf },

    #[error("`{}` is a local folder and has no revision `{revision}`; leave it out", .path.display())]
    RevisionOfFolder { path: PathBuf, revision: String },

    #[error("`{name}` is no Hub name; these have the form owner/name, in letters, digits, `-`, `_` and `.`")]
    InvalidName { name: String },

    #[error("{setting} is not valid; it must be {expected}")]
    InvalidSetting { setting: String, expected: &'static str },

    #[error(
        "`{repo}` is neither a local path nor a repository on the Hub; check the spelling, and if it is \
         private, set HF_TOKEN to a token that can read it"
    )]
    NotFound { repo: String },

    #[error("the Hub has no revision `{revision}` of `{repo}`; name one of its branches, tags or commits")]
    RevisionNotFound { repo: String, revision: String },

    #[error("`{repo}` is gated; ask for access at {page}, then set HF_TOKEN to a token of that account")]
    Gated { repo: String, page: String },

    #[error("the Hub does not accept the token; set HF_TOKEN to a current one, or run `hf auth login`")]
    TokenRejected,

    #[error(
        "the Hub says that the token has expired; run `hf auth login` again, or set HF_TOKEN to a current one"
    )]
    TokenExpired,

    #[error(
        "the Hub is limiting requests for `{repo}` ({}); try again later, when downloads go on from where they \
         stopped. Requests with an HF_TOKEN have higher limits", pause_asked(*.retry_after)
    )]
    RateLimited { repo: String, retry_after: Option<Duration> },

    #[error(
        "{file} of `{repo}` has over 50 GB, so the Hub serves it only through Xet, which temper lacks; fetch it \
         into the same cache with `hf download {repo}`"
    )]
    OnlyOnXet { repo: String, file: String },

    #[error(
        "the Hub refused `{repo}` with status {status}; check the name, HF_ENDPOINT, and that HF_TOKEN \
         may read it"
    )]
    Refused { repo: String, status: u16 },

    #[error("`{repo}` has no {file}; choose a repository in transformers' format that has")]
    MissingFile { repo: String, file: String },

    #[error("`{repo}` has no split `{split}`; name one with --dataset-train-split or --dataset-test-split. It has: {}", .available.join(", "))]
    NoSuchSplit { repo: String, split: String, available: Vec<String> },

    #[error("`{repo}` has no data files{}; JSON, JSONL, CSV, TSV, Parquet, Arrow, .xlsx and .txt files count",
        .subset.as_ref().map(|subset| format!(" in a folder `{subset}`")).unwrap_or_default())]
    NoDataFiles { repo: String, subset: Option<String> },

    #[error("`{repo}` needs a subset, given with --dataset-config; choose one of: {}", .subsets.join(", "))]
    AmbiguousSubset { repo: String, subsets: Vec<String> },

    #[error("`{repo}`: {cause}")]
    DatasetLayout { repo: String, cause: String },

    #[error(
        "`{repo}` is not a local path, and the cache at {} lacks {missing}; check the spelling, or \
         download it once without --local-files-only and HF_HUB_OFFLINE", .cache.display()
    )]
    NotCached { repo: String, missing: String, cache: PathBuf },

    #[error(
        "could not get `{repo}` from the Hub: {reason}; check the connection, the proxy and HF_ENDPOINT, \
         then try again (downloads go on from where they stopped)"
    )]
    Unreachable { repo: String, reason: String },

    #[error(
        "no secure connection to the Hub: {reason}; behind a proxy with its own certificate, name that \
         certificate in SSL_CERT_FILE"
    )]
    Tls { reason: String },

    #[error("unusable reply about `{repo}`: {reason}; check HF_ENDPOINT and the repository")]
    BadReply { repo: String, reason: String },

    #[error(
        "`{repo}` names the file {file:?}, which could lead out of the cache; do not use this repository"
    )]
    UnsafeFileName { repo: String, file: String },

    #[error("{file} of `{repo}` arrived damaged and was discarded; try again, and check any proxy or mirror")]
    Corrupt { repo: String, file: String },

    #[error("{}: {cause}; check its permissions and the free space, or change HF_HOME", .path.display())]
    Io { path: PathBuf, cause: io::Error },

    #[error("uploading needs a token; set HF_TOKEN to one that may write, or run `hf auth login`")]
    NoToken,

    #[error("nothing can be uploaded offline; unset HF_HUB_OFFLINE and TRANSFORMERS_OFFLINE")]
    Offline,

    #[error(
        "the token may not write to `{repo}`: {reason}; check the owner's name, or set HF_TOKEN to a token \
         that may write there"
    )]
    NotWritable { repo: String, reason: String },

    #[error("the Hub refused the upload to `{repo}`: {reason}")]
    UploadRefused { repo: String, reason: String },

    #[error("could not upload to `{repo}`: {reason}; check the connection, the proxy and HF_ENDPOINT")]
    UploadInterrupted { repo: String, reason: String, retry_after: Option<Duration> },

    #[error("cannot upload {file}: {reason}")]
    UnfitFile { file: String, reason: String },
}

pub(crate) fn pause_asked(pause: Option<Duration>) -> String {
    pause.map_or("too many requests".into(), |pause| format!("it asks for a pause of {} s", pause.as_secs()))
}

/// Attaches the path to an I/O error.
pub(crate) trait At<T> {
    fn at(self, path: &Path) -> Result<T>;
}

impl<T> At<T> for io::Result<T> {
    fn at(self, path: &Path) -> Result<T> {
        self.map_err(|cause| HubError::Io { path: path.to_owned(), cause })
    }
}
