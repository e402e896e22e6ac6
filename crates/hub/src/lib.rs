//! Hugging Face Hub names to local files, in the cache that the Python libraries use, and uploads.
//!
//! ```
//! use hub::{HubOptions, Needs};
//!
//! # let folder = tempfile::tempdir()?;
//! # let name = folder.path();
//! // `name` is a folder, or a name on the Hub such as "HuggingFaceTB/SmolLM2-135M-Instruct".
//! let options = HubOptions::from_env()?;
//! let model = hub::model(name, Needs::Weights, &options, |progress| eprintln!("{progress}"))?;
//! assert!(model.is_dir());
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! - A file enters the cache only once its size and hash are those that the Hub lists. An interrupted
//!   download goes on from where it stopped.
//! - Threads and processes, `huggingface_hub` among them, can share one cache at the same time.
//! - When the Hub gives no answer, a complete copy in the cache is used.
//! - An upload to a [`Repository`] is one commit, which appears whole or not at all.
//! - The token goes to the Hub's own origin only, and appears in no message and no file.
//! - Servers are checked against the system's certificates; on Linux, `SSL_CERT_FILE` and `SSL_CERT_DIR`
//!   replace them. `HTTPS_PROXY` and `NO_PROXY` are honoured.
//!
//! A repository may list up to 100,000 files, and a listing or a shard index may take up to 64 MiB.

#![forbid(unsafe_code)]

mod cache;
mod client;
mod dataset;
mod download;
mod error;
mod listing;
mod model;
mod options;
mod progress;
mod repo;
mod retry;
mod snapshot;
mod upload;

pub use dataset::{dataset, dataset_files};
pub use error::{HubError, Result};
pub use model::{Needs, model};
pub use options::{HubOptions, Token};
pub use progress::Progress;
pub use repo::is_repo_name;
pub use upload::{Commit, Repository, Visibility};
