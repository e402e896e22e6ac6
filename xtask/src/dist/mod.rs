//! `cargo xtask dist`: the release archive, and on Linux the wheel. They are kept only if the quick start runs from them.

mod notices;
mod old_glibc;
mod wheel;

use std::env::consts::{ARCH, OS};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::program::{Options, Program};
use crate::python::Python;
use crate::verdict::Verdict;
use crate::workspace::{self, Binary};
use crate::{process, quick_start};

/// Where each shell looks under a prefix such as /usr/local.
const COMPLETIONS: [(&str, &str); 3] = [
    ("bash", "share/bash-completion/completions/temper"),
    ("fish", "share/fish/vendor_completions.d/temper.fish"),
    ("zsh", "share/zsh/site-functions/_temper"),
];

#[derive(clap::Args)]
pub struct Args {
    /// Where they go.
    #[arg(long, value_name = "DIR", default_value = "target/dist")]
    output_dir: PathBuf,
    /// Tries the wheel's extras for CUDA on a simulated card too, which downloads about 2 GB.
    #[arg(long)]
    check_extras: bool,
    #[command(flatten)]
    binary: Binary,
}

pub fn run(args: &Args) -> Result<()> {
    let is_linux = cfg!(target_os = "linux");
    let temper =
        if is_linux && !args.binary.is_given() { old_glibc::build()? } else { args.binary.build(&[])? };
    let version = process::run(Command::new(&temper).arg("--version"))?.stdout;
    let name = format!("{}-{ARCH}-{OS}", version.trim().replace(' ', "-"));
    let (packed, unpacked) = (tempfile::tempdir()?, tempfile::tempdir()?);
    lay_out(&temper, &packed.path().join(&name))?;

    let out = &args.output_dir;
    fs::create_dir_all(out).with_context(|| format!("cannot make {}", out.display()))?;
    let staging = tempfile::tempdir_in(out)?;
    let staged = staging.path().join(format!("{name}.tar.gz"));
    process::run(Command::new("tar").arg("-czf").arg(&staged).arg("-C").arg(packed.path()).arg(&name))?;
    process::run(Command::new("tar").arg("-xzf").arg(&staged).arg("-C").arg(unpacked.path()))?;
    let mut verdict = Verdict::default();
    quick_start::check(&program(&unpacked.path().join(&name)), &mut verdict)?;
    let mut files = vec![staged];
    if is_linux {
        let (python, number) = (Python::set_up_packaging()?, version.trim().trim_start_matches("temper "));
        let file =
            wheel::pack(&python, &packed.path().join(&name), number, &std::path::absolute(staging.path())?)?;
        wheel::check(&python, &file, &mut verdict)?;
        if args.check_extras {
            wheel::check_extras(&file, &temper, &mut verdict)?;
        }
        files.push(file);
    }
    verdict.finish()?;

    for staged in files {
        let file = out.join(staged.file_name().context("a file has a name")?);
        fs::rename(&staged, &file)?;
        println!("{}: {:.1} MiB", file.display(), fs::metadata(&file)?.len() as f64 / 1_048_576.0);
    }
    Ok(())
}

fn program(prefix: &Path) -> PathBuf {
    prefix.join("bin").join(workspace::executable("temper"))
}

fn lay_out(temper: &Path, prefix: &Path) -> Result<()> {
    fs::create_dir_all(prefix.join("bin"))?;
    process::run(Command::new("strip").arg("-o").arg(program(prefix)).arg(temper))?;
    let temper = Program::Temper(temper);
    temper.run("manual", &Options::default().with("--output-dir", prefix.join("share/man/man1")))?;

    let write = |name: &str, text: String| {
        let path = prefix.join(name);
        fs::create_dir_all(path.parent().unwrap_or(prefix)).and_then(|()| fs::write(&path, text))
    };
    write("share/doc/temper/LICENSE", fs::read_to_string(workspace::path("LICENSE"))?)?;
    write("share/doc/temper/THIRD-PARTY-LICENSES", notices::gather()?)?;
    for (shell, name) in COMPLETIONS {
        write(name, temper.run("completions", &Options::default().and(shell))?.stdout)?;
    }
    Ok(())
}
