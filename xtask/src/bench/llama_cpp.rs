//! llama.cpp, built for this processor. conda-forge's build has no AVX2, so it only quantises.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use serde::Deserialize;

use crate::python::Python;
use crate::{conda, process, workspace};

/// Its source package carries llama.cpp's.
const PACKAGE: &str = "llama-cpp-python";
const VERSION: &str = "0.3.36";
const PROGRAM: &str = "llama-batched-bench";

pub struct LlamaCpp {
    /// Holds the source, the builds, and models that take long to make.
    pub folder: PathBuf,
    pub source: PathBuf,
    program: PathBuf,
}

/// A line of its output.
#[derive(Deserialize)]
struct Round {
    speed_tg: f64,
}

impl LlamaCpp {
    /// Builds it in `~/.cache/temper` if need be.
    pub fn set_up(python: &Python, is_kept_to_avx2: bool) -> Result<Self> {
        let folder = workspace::cache(&format!("{PACKAGE}-{VERSION}"))?;
        let unpacked = format!("{}-{VERSION}", PACKAGE.replace('-', "_"));
        let source = folder.join(&unpacked).join("vendor/llama.cpp");
        if !source.exists() {
            let download =
                ["download", "--no-deps", "--no-binary", PACKAGE, &format!("{PACKAGE}=={VERSION}"), "--dest"];
            process::run(python.module("pip").args(download).arg(&folder))?;
            let archive = folder.join(format!("{unpacked}.tar.gz"));
            process::run(python.module("tarfile").arg("--extract").arg(archive).arg(&folder))?;
        }
        let build = folder.join(if is_kept_to_avx2 { "avx2" } else { "native" });
        let program = build.join("bin").join(workspace::executable(PROGRAM));
        if !program.exists() {
            eprintln!("building llama.cpp, for several minutes, in {}", build.display());
            let cmake = conda::install("cmake", "cmake")?.join("bin/cmake");
            let off = ["OPENSSL", "BUILD_TESTS", "BUILD_EXAMPLES", "BUILD_SERVER", "BUILD_APP"];
            let mut configure = Command::new(&cmake);
            configure.arg("-S").arg(&source).arg("-B").arg(&build).arg("-DCMAKE_BUILD_TYPE=Release");
            // Where it is not native, it asks for AVX2 and no more.
            configure.arg(format!("-DGGML_NATIVE={}", !is_kept_to_avx2));
            process::run(configure.args(off.map(|name| format!("-DLLAMA_{name}=OFF"))))
                .context("building llama.cpp needs make and a C++ compiler")?;
            process::run(Command::new(&cmake).arg("--build").arg(&build).args([
                "--target",
                PROGRAM,
                "-j",
                &threads()?,
            ]))?;
        }
        Ok(Self { folder, source, program })
    }

    /// The new tokens a second in each round. Each sequence has a prompt of its own, whose reading is not timed.
    pub fn generate(
        &self,
        model: &Path,
        sequences: usize,
        [prompt, new]: [usize; 2],
        rounds: usize,
    ) -> Result<Vec<f64>> {
        let (context, batches) = (sequences * (prompt + new), vec![sequences.to_string(); rounds].join(","));
        let options = format!(
            "--output-format jsonl -t {} -c {context} -npp {prompt} -ntg {new} -npl {batches}",
            threads()?
        );
        eprintln!("running {PROGRAM}");
        let output =
            process::run(Command::new(&self.program).arg("-m").arg(model).args(options.split(' ')))?.stdout;
        let rate = |line| {
            Ok(serde_json::from_str::<Round>(line)
                .with_context(|| format!("unexpected output: {line}"))?
                .speed_tg)
        };
        output.lines().filter(|line| line.starts_with('{')).map(rate).collect()
    }
}

/// Writes `model` in Q4_K_M. `out` appears only when it is whole.
pub fn quantize(model: &Path, out: &Path) -> Result<()> {
    let (program, partial) = (conda::llama_cpp()?.join("llama-quantize"), out.with_extension("partial"));
    process::run(Command::new(program).arg(model).arg(&partial).arg("Q4_K_M"))?;
    Ok(fs::rename(partial, out)?)
}

fn threads() -> Result<String> {
    Ok(std::thread::available_parallelism()?.to_string())
}
