//! Mesa's lavapipe, and NVIDIA's compilers, from conda-forge.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::{process, workspace};

/// lavapipe has had cooperative matrices since Mesa 26.
const PACKAGES: &str = "mesa-lavapipe=26 libvulkan-loader cuda-version=13.0 cuda-nvrtc-dev cuda-cudart-dev cuda-crt-dev_linux-64 cuda-cccl cuda-nvcc-tools";

/// Installs the packages if need be, and returns their prefix.
pub fn set_up() -> Result<PathBuf> {
    ensure!(cfg!(all(target_os = "linux", target_arch = "x86_64")), "this task needs Linux on x86-64");
    let prefix = workspace::cache("gpu-tools")?;
    let stamp = prefix.join("installed.txt");
    if fs::read_to_string(&stamp).is_ok_and(|installed| installed == PACKAGES) {
        return Ok(prefix);
    }
    let runs = |program: &&str| process::run(Command::new(program).arg("--version")).is_ok();
    let installer = ["micromamba", "mamba", "conda"].into_iter().find(runs);
    let mut install =
        Command::new(installer.context("this task needs micromamba, mamba or conda; install one")?);
    eprintln!("installing lavapipe and NVIDIA's compilers in {}", prefix.display());
    install
        .args(["create", "--yes", "--override-channels", "--channel", "conda-forge", "--prefix"])
        .arg(&prefix);
    process::run(install.args(PACKAGES.split(' ')))?;
    fs::write(stamp, PACKAGES)?;
    Ok(prefix)
}
