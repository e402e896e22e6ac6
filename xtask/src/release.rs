//! `cargo xtask release`: the last commit as a stranger meets it, by its git URL and outside the checkout.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result};
use clap::ValueEnum;

use crate::python::Python;
use crate::verdict::Verdict;
use crate::{process, quick_start, workspace};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    /// `cargo install`, and then the quick start.
    Install,
    Trainer,
    Nf4Quant,
    Lora,
    ChatData,
    Objectives,
    /// `lora`, `nf4-quant` and `objectives` on burn's `NdArray`, and then PEFT on what they save.
    Qlora,
}

#[derive(clap::Args)]
pub struct Args {
    /// Tries only these parts.
    #[arg(long, value_enum, num_args = 1..)]
    only: Vec<Part>,
    /// The one target folder of all the builds [default: ~/.cache/temper/release-target].
    #[arg(long, value_name = "DIR")]
    target_dir: Option<PathBuf>,
    /// Leaves CUDA out, which is most of a build's time.
    #[arg(long)]
    cpu_only: bool,
}

/// A scratch crate, whose program is `examples/alone/NAME.rs`.
struct Dependant {
    name: &'static str,
    /// Each a package, or `package/feature`.
    from_git: &'static [&'static str],
    from_registry: &'static str,
    files: Files,
}

/// What a program's arguments name.
enum Files {
    None,
    ModelAndDataset,
    /// The folder for its adapter, which PEFT then reads.
    Adapter,
}

const BURN: &str = r#"burn = { version = "0.21", default-features = false, features = ["std", "autodiff"] }"#;
const ND_ARRAY: &str = r#"burn = { version = "0.21", default-features = false, features = ["std", "autodiff"] }
burn-ndarray = { version = "0.21", default-features = false }
serde_json = "1""#;

impl Part {
    fn dependant(self) -> Option<Dependant> {
        let (name, from_git, from_registry, files): (_, &[_], _, _) = match self {
            Self::Install => return None,
            Self::Trainer => ("use_trainer", &["trainer"], "", Files::ModelAndDataset),
            Self::Nf4Quant => ("use_nf4_quant", &["nf4-quant", "kernels"], BURN, Files::None),
            Self::Lora => ("use_lora", &["lora", "kernels"], BURN, Files::None),
            Self::ChatData => ("use_chat_data", &["chat-data"], "", Files::ModelAndDataset),
            Self::Objectives => ("use_objectives", &["objectives"], "", Files::None),
            Self::Qlora => ("use_qlora", &["lora", "nf4-quant", "objectives/burn"], ND_ARRAY, Files::Adapter),
        };
        Some(Dependant { name, from_git, from_registry, files })
    }
}

struct Release {
    url: String,
    commit: String,
    target_dir: PathBuf,
    cpu_only: bool,
}

pub fn run(args: &Args) -> Result<()> {
    if !git(&["status", "--porcelain"])?.is_empty() {
        eprintln!("warning: the checkout has changes, and only what is committed is tried");
    }
    let target_dir = args.target_dir.clone().map_or_else(|| workspace::cache("release-target"), Ok)?;
    let release = Release {
        url: file_url(git(&["rev-parse", "--show-toplevel"])?.trim_end()),
        commit: git(&["rev-parse", "HEAD"])?.trim_end().to_owned(),
        target_dir: std::path::absolute(target_dir)?,
        cpu_only: args.cpu_only,
    };
    let mut verdict = Verdict::default();
    for part in Part::value_variants().iter().filter(|part| args.only.is_empty() || args.only.contains(part))
    {
        let scratch = tempfile::tempdir()?;
        let (what, result) = match part.dependant() {
            None => ("cargo install", release.install(scratch.path(), &mut verdict)),
            Some(dependant) => (dependant.name, release.depend(scratch.path(), &dependant)),
        };
        // The builds are long, so a failure does not stop those after it.
        let cause = result.as_ref().err().map_or(String::new(), |error| format!(": {error:#}"));
        verdict.check(result.is_ok(), format!("{what}, from {}{cause}", release.url));
    }
    verdict.finish()
}

impl Release {
    fn install(&self, scratch: &Path, verdict: &mut Verdict) -> Result<()> {
        let mut install = self.cargo("install", scratch);
        install
            .args(["--locked", "--git", &self.url, "--rev", &self.commit, "temper-cli", "--root"])
            .arg(scratch);
        process::run_visibly(install.args(self.cpu_only.then_some("--no-default-features")))?;
        quick_start::check(&scratch.join("bin").join(workspace::executable("temper")), verdict)
    }

    fn depend(&self, scratch: &Path, dependant: &Dependant) -> Result<()> {
        let Dependant { name, from_git, from_registry, files } = dependant;
        let Self { url, commit, cpu_only, .. } = self;
        let mut manifest = format!(
            "[package]\nname = \"{name}\"\nedition = \"2024\"\n\n[workspace]\n\n[dependencies]\n{from_registry}\n"
        );
        for package in *from_git {
            let (package, feature) =
                package.split_once('/').map_or((*package, None), |(name, own)| (name, Some(own)));
            let features = format!("default-features = {}, features = {:?}", !cpu_only, feature.as_slice());
            manifest += &format!("{package} = {{ git = \"{url}\", rev = \"{commit}\", {features} }}\n");
        }
        let committed = |path: &str| git(&["show", &format!("{commit}:{path}")]);
        fs::create_dir(scratch.join("src"))?;
        fs::write(scratch.join("Cargo.toml"), manifest)?;
        fs::write(scratch.join("src/main.rs"), committed(&format!("examples/alone/{name}.rs"))?)?;
        // The same versions as the workspace's, so that the builds share what they can.
        fs::write(scratch.join("Cargo.lock"), committed("Cargo.lock")?)?;

        let mut run = self.cargo("run", scratch);
        run.args(["--release", "--"]);
        match files {
            Files::None => process::run_visibly(&mut run),
            Files::ModelAndDataset => process::run_visibly(run.args(
                ["crates/test-support/fixtures/qwen3", "examples/data/train.jsonl"].map(workspace::path),
            )),
            Files::Adapter => {
                let adapter = scratch.join("adapter");
                process::run_visibly(run.arg(&adapter))?;
                process::run_visibly(Python::set_up()?.script("check_own_module.py").arg(&adapter))
            }
        }
    }

    fn cargo(&self, subcommand: &str, folder: &Path) -> Command {
        let mut command = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
        command.arg(subcommand).arg("--target-dir").arg(&self.target_dir).current_dir(folder);
        command
    }
}

fn git(words: &[&str]) -> Result<String> {
    let finished = process::run(Command::new("git").args(words).current_dir(workspace::path("xtask")));
    Ok(finished.context("this task needs a git checkout")?.stdout)
}

fn file_url(path: &str) -> String {
    let encoded = path.trim_start_matches('/').bytes().map(|byte| match byte {
        _ if byte.is_ascii_alphanumeric() || b"/:-_.".contains(&byte) => char::from(byte).to_string(),
        _ => format!("%{byte:02X}"),
    });
    format!("file:///{}", encoded.collect::<String>())
}

#[cfg(test)]
mod tests {
    #[test]
    fn any_path_makes_a_url_that_a_manifest_can_quote() {
        assert_eq!(super::file_url("/my \"é\"/temper-0.1"), "file:///my%20%22%C3%A9%22/temper-0.1");
    }
}
