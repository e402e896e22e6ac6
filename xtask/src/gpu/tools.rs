//! Mesa's lavapipe, and NVIDIA's compiler and headers, from conda-forge.

use std::path::PathBuf;

use anyhow::{Result, ensure};

use crate::conda;

/// lavapipe has had cooperative matrices since Mesa 26.
const PACKAGES: &str = "mesa-lavapipe=26 libvulkan-loader cuda-version=13.0 cuda-nvrtc-dev cuda-cudart-dev cuda-crt-dev_linux-64 cuda-cccl cuda-nvcc-tools";

/// A header and a reader of cubins. With their dependencies they would take 400 MB.
const INSPECTION: &str = "--no-deps libcublas-dev=13.1.0 cuda-cuobjdump=13.0";

/// Installs the packages if need be, and returns the prefix of each set.
pub fn set_up() -> Result<[PathBuf; 2]> {
    ensure!(cfg!(all(target_os = "linux", target_arch = "x86_64")), "this task needs Linux on x86-64");
    Ok([conda::install("gpu-tools", PACKAGES)?, conda::install("gpu-inspection", INSPECTION)?])
}
