//! The checkout, and the binaries built from it.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use crate::process;

/// A path in the checkout.
pub fn path(relative: &str) -> PathBuf {
    let xtask = env::var_os("CARGO_MANIFEST_DIR").unwrap_or_else(|| env!("CARGO_MANIFEST_DIR").into());
    Path::new(&xtask).with_file_name(relative)
}

/// A folder in `~/.cache/temper`.
pub fn cache(name: &str) -> Result<PathBuf> {
    let caches = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    let caches = caches.or_else(|| Some(env::home_dir()?.join(".cache")));
    Ok(caches.context("this user has no home folder; set XDG_CACHE_HOME")?.join("temper").join(name))
}

/// Which `temper` a task runs.
#[derive(clap::Args)]
pub struct Binary {
    /// Uses this `temper` as it is, and builds nothing.
    #[arg(long, value_name = "PATH")]
    temper: Option<PathBuf>,
}

impl Binary {
    pub fn is_given(&self) -> bool {
        self.temper.is_some()
    }

    /// The program's absolute path. `targets` are Cargo's options for anything else that the task runs.
    pub fn build(&self, targets: &[&str]) -> Result<PathBuf> {
        #[derive(Deserialize)]
        struct Metadata {
            target_directory: PathBuf,
        }
        if let Some(path) = &self.temper {
            ensure!(
                path.is_file(),
                "--temper {}: no such file; build it, or leave the option out",
                path.display()
            );
            return Ok(std::path::absolute(path)?);
        }
        // The whole workspace, so that features, and with them artefacts, are those of the tests.
        process::run_visibly(cargo("build").args(["--release", "--workspace"]).args(targets))?;
        let metadata = process::run(cargo("metadata").args(["--no-deps", "--format-version=1"]))?;
        let metadata: Metadata = metadata.json().context("reading `cargo metadata`")?;
        Ok(metadata.target_directory.join("release").join(executable("temper")))
    }
}

pub fn executable(name: &str) -> String {
    format!("{name}{}", env::consts::EXE_SUFFIX)
}

pub fn cargo(subcommand: &str) -> Command {
    let mut command = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    command.arg(subcommand).arg("--manifest-path").arg(path("Cargo.toml"));
    // `cargo run` describes xtask in these, and build scripts that watch them would run again.
    for (name, _) in env::vars_os() {
        if name
            .to_str()
            .is_some_and(|name| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_"))
        {
            command.env_remove(name);
        }
    }
    command
}
