//! What to upload, and where.

use std::path::PathBuf;

use clap::{ArgAction, Args};
use serde::{Deserialize, Serialize};

use crate::{Error, Result};

/// Where on the Hub a result goes, and in which form.
#[derive(Debug, Clone, PartialEq, Args, Serialize, Deserialize)]
#[command(about = None, long_about = None)]
#[serde(default)]
#[non_exhaustive]
pub struct RepositoryOptions {
    /// The repository on the Hub; with no owner, it is the token's user's
    #[arg(long, alias = "hub-model-id", value_name = "[OWNER/]NAME")]
    pub hub_id: Option<String>,

    /// Whether the repository is private. One that exists is never changed, and a public one needs false [default: true]
    #[arg(long, alias = "hub-private-repo", value_name = "BOOL", action = ArgAction::Set, num_args = 0..=1, default_missing_value = "true")]
    pub private: Option<bool>,

    /// Upload a run's adapter, and not the merged model
    #[arg(long, value_name = "BOOL", action = ArgAction::Set, num_args = 0..=1, default_value_t, default_missing_value = "true")]
    pub push_adapter: bool,
}

impl RepositoryOptions {
    pub(crate) fn name(&self) -> Result<&str> {
        match self.hub_id.as_deref() {
            Some(name) if hub::is_repo_name(name) => Ok(name),
            Some(name) => {
                Err(Error::option("hub-id", hub::HubError::InvalidName { name: name.into() }.to_string()))
            }
            None => Err(Error::option("hub-id", "is needed to upload; name a repository, as in owner/name")),
        }
    }
}

/// Uploading the result of a run.
#[derive(Debug, Clone, PartialEq, Args, Serialize, Deserialize)]
#[command(about = None, long_about = None)]
#[serde(default)]
#[non_exhaustive]
pub struct PushOptions {
    /// Upload the merged model to --hub-id when the run has finished
    #[arg(long, alias = "push-to-hub", value_name = "BOOL", action = ArgAction::Set, num_args = 0..=1, default_value_t, default_missing_value = "true")]
    pub push: bool,

    /// Where it goes.
    #[command(flatten)]
    #[serde(flatten)]
    pub repository: RepositoryOptions,
}

impl PushOptions {
    pub(crate) fn validate(&self) -> Result<()> {
        if self.push { self.repository.name().map(drop) } else { Ok(()) }
    }
}

/// Everything about an upload.
#[derive(Debug, Clone, PartialEq, Args)]
#[command(about = None, long_about = None)]
#[non_exhaustive]
pub struct PushConfig {
    /// A run's output folder, an adapter, a checkpoint, or an exported model
    #[arg(value_name = "DIR")]
    pub folder: PathBuf,

    /// Where it goes.
    #[command(flatten)]
    pub repository: RepositoryOptions,

    /// The output folder of the run that the model card describes [default: the one that DIR is part of]
    #[arg(long, value_name = "DIR")]
    pub run: Option<PathBuf>,

    /// A file of the folder to upload besides the model's own
    #[arg(long, value_name = "NAME")]
    pub include: Vec<String>,

    /// The commit's message
    #[arg(long, value_name = "TEXT")]
    pub commit_message: Option<String>,
}

impl PushConfig {
    /// Uploading `folder` to the repository `hub_id`, with the defaults.
    pub fn new(folder: impl Into<PathBuf>, hub_id: impl Into<String>) -> Self {
        let repository = RepositoryOptions { hub_id: Some(hub_id.into()), ..RepositoryOptions::default() };
        Self { folder: folder.into(), repository, run: None, include: Vec::new(), commit_message: None }
    }
}
