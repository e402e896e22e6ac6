//! Building the program against an old glibc, so that it runs on other machines than the builder's.

use std::env::consts::ARCH;
use std::path::PathBuf;

use anyhow::Result;

use crate::{conda, process, workspace};

/// That of CentOS 7, which is older than any cloud image or notebook.
const GLIBC: &str = "2.17";

/// Returns the program, which has the simulated driver beside it. It has a target folder of its own.
pub fn build() -> Result<PathBuf> {
    let platform = if ARCH == "x86_64" { "64" } else { ARCH };
    let packages = format!("gcc_impl_linux-{platform}=14 sysroot_linux-{platform}={GLIBC}");
    let compiler = conda::install("old-glibc", &packages)?.join(format!("bin/{ARCH}-conda-linux-gnu-gcc"));
    let (target, folder) = (format!("{ARCH}-unknown-linux-gnu"), workspace::cache("dist-target")?);
    let mut cargo = workspace::cargo("build");
    // With a target named, build scripts still use the machine's own compiler.
    cargo.args([
        "--release",
        "--locked",
        "--package",
        "temper-cli",
        "--package",
        "simulated-cuda",
        "--target",
        &target,
    ]);
    let key = target.replace('-', "_");
    cargo
        .env(format!("CC_{key}"), &compiler)
        .env(format!("CARGO_TARGET_{}_LINKER", key.to_uppercase()), &compiler);
    process::run_visibly(cargo.arg("--target-dir").arg(&folder))?;
    Ok(folder.join(target).join("release/temper"))
}
