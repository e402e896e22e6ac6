//! `cargo xtask devices`: several processes, over real MPI on the CPU and over a stand-in for NCCL on simulated cards.

mod cards;
mod cases;
mod faults;
mod network;
mod running;
mod speed;

use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Result, ensure};

use crate::gpu::Rig;
use crate::program::Options;
use crate::verdict::Verdict;
use crate::workspace::Binary;
use crate::{conda, gpu};

#[derive(clap::Args)]
pub struct Args {
    /// Runs only these checks. `open-mpi`, `network` (which needs root), `speed` and `70b` run only if named.
    #[arg(long, value_name = "NAME", num_args = 1..)]
    only: Vec<String>,
    /// GSM8K's `gsm8k_train.jsonl`, for `speed`.
    #[arg(long, value_name = "FILE")]
    gsm8k: Option<PathBuf>,
    #[command(flatten)]
    binary: Binary,
}

struct Setting<'a> {
    temper: &'a Path,
    scratch: &'a Path,
    gsm8k: Option<&'a Path>,
}

type Check = fn(&Setting<'_>, &mut Verdict) -> Result<()>;

const USUAL: [(&str, Check); 6] = [
    ("mpich", |setting, verdict| cases::parity(setting, verdict, "MPICH", &mpich()?)),
    ("resuming", cases::resuming),
    ("kills", faults::kills),
    ("faults", faults::others),
    ("nccl", |setting, verdict| cards::parity(setting, &Rig::new(setting.temper)?, verdict)),
    ("nccl-faults", |setting, verdict| cards::faults(setting, &Rig::new(setting.temper)?, verdict)),
];

const NAMED: [(&str, Check); 4] = [
    ("open-mpi", |setting, verdict| {
        cases::parity(setting, verdict, "Open MPI", &conda::install("openmpi", "openmpi=5")?)
    }),
    ("network", network::check),
    ("speed", speed::check),
    ("70b", |setting, verdict| cards::large_model(&Rig::new(setting.temper)?, verdict)),
];

fn mpich() -> Result<PathBuf> {
    conda::install("mpich", "mpich=5")
}

/// The CPU in f32, with the MPI in `prefix` on the path.
fn on_cpu(prefix: &Path) -> Result<Options> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let path = std::env::join_paths([prefix.join("bin")].into_iter().chain(std::env::split_paths(&path)))?;
    Ok(Options::default().and("--device cpu --dtype f32").env("PATH", path))
}

impl Setting<'_> {
    /// An output folder that does not exist yet.
    fn folder(&self) -> Result<PathBuf> {
        Ok(tempfile::tempdir_in(self.scratch)?.keep().join("run"))
    }
}

pub fn run(args: &Args) -> Result<()> {
    let all = [&USUAL[..], &NAMED].concat();
    let names: Vec<_> = all.iter().map(|(name, _)| *name).collect();
    for name in &args.only {
        ensure!(names.contains(&name.as_str()), "--only {name}: the checks are {names:?}");
    }
    let (temper, scratch) = (args.binary.build(&gpu::FEATURES)?, tempfile::tempdir()?);
    let setting = Setting { temper: &temper, scratch: scratch.path(), gsm8k: args.gsm8k.as_deref() };
    let mut verdict = Verdict::default();
    for (index, (name, check)) in all.into_iter().enumerate() {
        if if args.only.is_empty() { index < USUAL.len() } else { args.only.iter().any(|only| only == name) }
        {
            let start = Instant::now();
            if let Err(error) = check(&setting, &mut verdict) {
                verdict.check(false, format!("{name}: {error:#}"));
            }
            eprintln!("{name} took {} s", start.elapsed().as_secs());
        }
    }
    verdict.finish()
}
