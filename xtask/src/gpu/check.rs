//! `cargo xtask gpu-check`: the GPU backends, on a machine that has no GPU.
//!
//! wgpu runs on lavapipe. CUDA runs through the real NVRTC, on the driver in `xtask/simulated-cuda`.

use std::sync::Mutex;
use std::thread;
use std::time::Instant;

use anyhow::{Result, ensure};

use super::results::Device;
use super::rig::Rig;
use super::{FEATURES, counts, faults, first_contact, generation, header, real_model, spills};
use crate::program::Options;
use crate::verdict::Verdict;
use crate::workspace::Binary;

#[derive(clap::Args)]
pub struct Args {
    /// Runs only the checks whose names hold one of these. `real-model` runs only if it is named.
    #[arg(long, value_name = "NAME", num_args = 1..)]
    only: Vec<String>,
    #[command(flatten)]
    binary: Binary,
}

type Check = fn(&Rig<'_>, &mut Verdict) -> Result<()>;

/// The bias of Qwen2, and the head norms of Qwen3.
const DENSE: [&str; 2] = ["qwen2", "qwen3"];
/// A dense model and a mixture.
const KINDS: [&str; 2] = ["qwen3", "qwen3_moe"];

/// It needs the Python peer and the Hub.
const REAL_MODEL: &str = "real-model";

fn on<'a>(rig: &'a Rig<'a>, name: &'a str, options: Options) -> Device<'a> {
    Device { rig, name, options }
}

/// The slowest come first, as they run side by side. Those on one capability share its compiled kernels.
const CHECKS: [(&str, Check); 30] = [
    (REAL_MODEL, real_model::check),
    ("lavapipe-suite", |rig, verdict| {
        on(rig, "lavapipe", rig.lavapipe()).suite(verdict, "--dtype f16", "f16", "cmma")
    }),
    ("sm_86-suite", |rig, verdict| {
        // The short check before `sm_86-training` runs the same kernels forwards.
        on(rig, "sm_86 in reverse", rig.card(86).env("SIMULATED_CUDA_REVERSE", "1"))
            .suite(verdict, "", "bf16", "mma")
    }),
    ("lavapipe-training", |rig, verdict| {
        on(rig, "lavapipe", rig.lavapipe()).training(verdict, &DENSE, "f32", 1e-4)
    }),
    ("sm_75-registers", |rig, verdict| spills::check(rig, verdict, 75)),
    ("sm_86-registers", |rig, verdict| spills::check(rig, verdict, 86)),
    ("sm_89-registers", |rig, verdict| spills::check(rig, verdict, 89)),
    ("sm_90-registers", |rig, verdict| spills::check(rig, verdict, 90)),
    ("sm_100-registers", |rig, verdict| spills::check(rig, verdict, 100)),
    ("sm_120-registers", |rig, verdict| spills::check(rig, verdict, 120)),
    ("sm_75-suite", |rig, verdict| on(rig, "sm_75", rig.card(75)).suite(verdict, "--quick", "f16", "mma")),
    ("sm_90-training", |rig, verdict| on(rig, "sm_90", rig.card(90)).training(verdict, &DENSE, "f32", 1e-4)),
    // The hybrid fixture's gradients are too sensitive for bf16, on the CPU too.
    ("sm_90-hybrid", |rig, verdict| {
        on(rig, "sm_90", rig.unchecked_card(90)).training(verdict, &["qwen3_5"], "f32", 1e-3)
    }),
    ("sm_86-training", |rig, verdict| on(rig, "sm_86", rig.card(86)).training(verdict, &KINDS, "bf16", 2e-2)),
    ("sm_75-training", |rig, verdict| {
        on(rig, "sm_75", rig.unchecked_card(75)).training(verdict, &DENSE, "f16", 5e-3)
    }),
    ("dense-counts", counts::dense),
    ("hybrid-counts", counts::hybrid),
    ("mixture-counts", counts::mixture),
    ("generation-counts", generation::counts),
    ("faulty-card", faults::faulty_card),
    ("fatal-kernels", first_contact::fatal_kernels),
    ("cublaslt", faults::cublaslt),
    ("sm_90-methods", |rig, verdict| on(rig, "sm_90", rig.unchecked_card(90)).methods(verdict)),
    ("sm_90-savings", |rig, verdict| on(rig, "sm_90", rig.unchecked_card(90)).savings(verdict)),
    ("sm_86-reversed", |rig, verdict| on(rig, "sm_86", rig.unchecked_card(86)).reversed(verdict, &KINDS)),
    ("replay", generation::replay),
    ("retry", faults::retry),
    ("small-card", faults::small_card),
    ("unusable-card", first_contact::unusable_card),
    ("header", header::check),
];

pub fn run(args: &Args) -> Result<()> {
    let names = CHECKS.map(|(name, _)| name);
    for part in &args.only {
        ensure!(names.iter().any(|name| name.contains(part)), "--only {part}: the checks are {names:?}");
    }
    let is_wanted = |name: &str| match &args.only[..] {
        [] => name != REAL_MODEL,
        parts => parts.iter().any(|part| name.contains(part)),
    };
    let checks: Vec<_> = CHECKS.into_iter().filter(|(name, _)| is_wanted(name)).collect();
    let temper = args.binary.build(&FEATURES)?;
    let rig = Rig::new(&temper)?;

    let (workers, queue) =
        (thread::available_parallelism()?.get().min(checks.len()), Mutex::new(checks.iter()));
    let work = || {
        let mut verdict = Verdict::default();
        while let Some((name, check)) = { || queue.lock().ok()?.next() }() {
            let start = Instant::now();
            if let Err(error) = check(&rig, &mut verdict) {
                verdict.check(false, format!("{name}: {error:#}"));
            }
            eprintln!("{name} took {} s", start.elapsed().as_secs());
        }
        verdict
    };
    let verdicts: Vec<_> = thread::scope(|scope| {
        let threads: Vec<_> = (0..workers).map(|_| scope.spawn(work)).collect();
        threads.into_iter().map(|thread| thread.join().expect("a check panicked")).collect()
    });
    verdicts.into_iter().sum::<Verdict>().finish()
}
