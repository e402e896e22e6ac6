//! Programs from conda-forge.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};

use crate::{process, workspace};

/// Installs `packages` in `~/.cache/temper/NAME` if need be, and returns that prefix.
pub fn install(name: &str, packages: &str) -> Result<PathBuf> {
    let prefix = workspace::cache(name)?;
    let stamp = prefix.join("installed.txt");
    if fs::read_to_string(&stamp).is_ok_and(|installed| installed == packages) {
        return Ok(prefix);
    }
    let runs = |program: &&str| process::run(Command::new(program).arg("--version")).is_ok();
    let installer = ["micromamba", "mamba", "conda"].into_iter().find(runs);
    let mut install =
        Command::new(installer.context("this task needs micromamba, mamba or conda; install one")?);
    eprintln!("installing {packages} in {}", prefix.display());
    install
        .args(["create", "--yes", "--override-channels", "--channel", "conda-forge", "--prefix"])
        .arg(&prefix);
    process::run(install.args(packages.split(' ')))?;
    fs::write(stamp, packages)?;
    Ok(prefix)
}

/// The folder of llama.cpp's programs.
pub fn llama_cpp() -> Result<PathBuf> {
    Ok(install("llama-cpp", "llama.cpp=9222=cpu*")?.join("bin"))
}
