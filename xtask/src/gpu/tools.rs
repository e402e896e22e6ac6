//! Mesa's lavapipe, and NVIDIA's compilers, from conda-forge.

use std::path::PathBuf;

use anyhow::{Result, ensure};

use crate::conda;

/// lavapipe has had cooperative matrices since Mesa 26.
const PACKAGES: &str = "mesa-lavapipe=26 libvulkan-loader cuda-version=13.0 cuda-nvrtc-dev cuda-cudart-dev cuda-crt-dev_linux-64 cuda-cccl cuda-nvcc-tools";

/// Installs the packages if need be, and returns their prefix.
pub fn set_up() -> Result<PathBuf> {
    ensure!(cfg!(all(target_os = "linux", target_arch = "x86_64")), "this task needs Linux on x86-64");
    conda::install("gpu-tools", PACKAGES)
}
