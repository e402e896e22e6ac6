//! The wheel, which carries the program. Its extras bring NVIDIA's own wheels.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::gpu::{Rig, fixture};
use crate::program::{Options, Program};
use crate::python::Python;
use crate::verdict::Verdict;
use crate::{process, quick_start};

/// NVRTC, the headers that kernels include, cuBLASLt and NCCL. Each is left to PyTorch's pins where it has them.
const EXTRAS: [(&str, [&str; 5]); 2] = [
    (
        "cuda12",
        [
            "nvidia-cuda-nvrtc-cu12",
            "nvidia-cuda-runtime-cu12",
            "nvidia-cuda-nvcc-cu12",
            "nvidia-cublas-cu12",
            "nvidia-nccl-cu12",
        ],
    ),
    (
        "cuda13",
        [
            "nvidia-cuda-nvrtc==13.*",
            "nvidia-cuda-runtime==13.*",
            "nvidia-cuda-crt==13.*",
            "nvidia-cublas==13.*",
            "nvidia-nccl-cu13",
        ],
    ),
];

/// The oldest glibc that pip has a tag for on every processor.
const OLDEST_GLIBC: u32 = 17;

/// The newest minor version of glibc that is named in what `objdump -T` prints.
fn glibc_needed(symbols: &str) -> u32 {
    let minor = |rest: &str| rest.split(|it: char| !it.is_ascii_digit()).next()?.parse().ok();
    symbols.split("GLIBC_2.").skip(1).filter_map(minor).fold(OLDEST_GLIBC, u32::max)
}

/// Packs what the archive has in `prefix`, and returns the wheel's place in `out`.
pub fn pack(python: &Python, prefix: &Path, version: &str, out: &Path) -> Result<PathBuf> {
    let symbols = process::run(Command::new("objdump").arg("-T").arg(prefix.join("bin/temper")))?.stdout;
    let tag = format!("py3-none-manylinux_2_{}_{}", glibc_needed(&symbols), std::env::consts::ARCH);
    let root = tempfile::tempdir()?;
    let [data, about] =
        ["data", "dist-info"].map(|kind| root.path().join(format!("temper-{version}.{kind}")));
    fs::create_dir_all(data.join("data"))?;
    fs::create_dir(&about)?;
    let copy =
        |from: &str, to: PathBuf| process::run(Command::new("cp").arg("-R").arg(prefix.join(from)).arg(to));
    copy("bin", data.join("scripts"))?;
    copy("share", data.join("data/share"))?;
    copy("share/doc/temper", about.join("licenses"))?;

    let mut metadata = format!(
        "Metadata-Version: 2.4\nName: temper\nVersion: {version}\nSummary: LoRA and QLoRA fine-tuning of language models\n\
         License-Expression: Apache-2.0\nLicense-File: LICENSE\nLicense-File: THIRD-PARTY-LICENSES\n"
    );
    for (extra, packages) in EXTRAS {
        metadata += &format!("Provides-Extra: {extra}\n");
        metadata.extend(packages.map(|package| format!("Requires-Dist: {package}; extra == \"{extra}\"\n")));
    }
    fs::write(about.join("METADATA"), metadata)?;
    fs::write(
        about.join("WHEEL"),
        format!("Wheel-Version: 1.0\nGenerator: xtask\nRoot-Is-Purelib: false\nTag: {tag}\n"),
    )?;
    process::run(python.module("wheel").arg("pack").arg(root.path()).arg("--dest-dir").arg(out))?;
    Ok(out.join(format!("temper-{version}-{tag}.whl")))
}

/// Installs it with pip and with uv, and runs the quick start.
pub fn check(python: &Python, wheel: &Path, verdict: &mut Verdict) -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let mut uv = python.module("uv");
    uv.env("UV_TOOL_DIR", scratch.path().join("tools")).env("UV_TOOL_BIN_DIR", scratch.path().join("bin"));
    process::run(uv.args(["tool", "install", "--offline"]).arg(wheel))?;
    let version = process::run(Command::new(scratch.path().join("bin/temper")).arg("--version"))?.stdout;
    verdict.check(version.starts_with("temper "), format!("uv installs {}", version.trim()));
    quick_start::check(&install(wheel, "", scratch.path())?, verdict)
}

/// Installs each extra, and takes a step on a simulated card with nothing set and nothing activated. `built` is the
/// program that has the simulated driver beside it.
pub fn check_extras(wheel: &Path, built: &Path, verdict: &mut Verdict) -> Result<()> {
    let rig = Rig::new(built)?;
    for (extra, _) in EXTRAS {
        let scratch = tempfile::tempdir()?;
        let program = install(wheel, &format!("[{extra}]"), scratch.path())?;
        let card = rig.unchecked_card(86).env("CUDA_PATH", "").env("PATH", "/usr/bin");
        // A real card gets machine code. This one interprets PTX, so its driver must be as new as any NVRTC 13.
        let card = card.env("SIMULATED_CUDA_DRIVER", "13090");
        // The real cuBLASLt loads, but needs a real driver to multiply.
        let mut doctor = Command::new(&program);
        card.env("TEMPER_CUBLASLT", "")
            .without("--device")
            .apply(doctor.args(["doctor", "--device", "cpu", "--quick"]));
        let report = process::run(&mut doctor)?.stdout;
        let folder =
            scratch.path().file_name().and_then(|name| name.to_str()).context("the folder has a name")?;
        for piece in ["NVRTC", "CUDA headers", "cuBLASLt", "NCCL"] {
            let line = report.lines().find(|line| line.starts_with(&format!("found   {piece}:")));
            verdict.check(line.is_some_and(|line| line.contains(folder)), format!("{extra} brings {piece}"));
        }
        let step =
            Options::default().with("--model", fixture("qwen3")).with("--dataset", fixture("chats.jsonl"));
        let step = step.and("--max-steps 1 --per-device-train-batch-size 2");
        let loss = |device: &Options, out| {
            Program::Temper(&program)
                .train(&device.then(&step), &scratch.path().join(out), 1)
                .map(|it| it.steps[0].loss)
        };
        verdict.close(
            &format!("{extra}: a step's loss"),
            [(loss(&card, "card")?, loss(&rig.cpu(), "cpu")?)],
            2e-2,
        );
    }
    Ok(())
}

/// Returns the program, in a new virtual environment in `folder`.
fn install(wheel: &Path, extras: &str, folder: &Path) -> Result<PathBuf> {
    let (venv, mut name) = (folder.join("venv"), wheel.as_os_str().to_owned());
    name.push(extras);
    process::run(Command::new("python3").args(["-m", "venv"]).arg(&venv))?;
    process::run(Command::new(venv.join("bin/pip")).args(["install", "--no-compile"]).arg(name))?;
    Ok(venv.join("bin/temper"))
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_tag_follows_the_newest_symbol() {
        assert_eq!(super::glibc_needed("(GLIBC_2.3.4) a\n(GLIBC_2.35) b\n(GCC_4.2.0) c\nGLIBC_2.9 d"), 35);
        assert_eq!(super::glibc_needed("(GLIBC_2.2.5) a"), 17);
    }
}
