//! What `temper serve` takes.

use std::path::PathBuf;

use clap::{ArgAction, Args};
pub use serve::{ApiKey, ServerOptions};

use super::ModelOptions;

/// A model, the adapters to serve over it, and where.
#[derive(Debug, Clone, Default, Args)]
#[command(about = None, long_about = None, mut_arg("adapter", several))]
#[non_exhaustive]
pub struct ServeConfig {
    /// What requests call the adapters, in their order, and then the base [default: each one's folder, or its
    /// run's, or its Hub name]
    #[arg(long, value_name = "NAME", num_args = 1..)]
    pub served_model_name: Vec<String>,

    /// The adapters that follow the model's own. On a command line they are the later values of `--adapter`.
    #[arg(skip)]
    pub more_adapters: Vec<PathBuf>,

    /// Where to listen, and the limits.
    #[command(flatten)]
    pub server: ServerOptions,

    /// The base, and the first adapter.
    #[command(flatten)]
    pub model: ModelOptions,
}

fn several(adapter: clap::Arg) -> clap::Arg {
    adapter.action(ArgAction::Append).num_args(1..).help("PEFT adapters of one base, to serve beside it")
}
