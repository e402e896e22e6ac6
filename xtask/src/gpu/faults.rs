//! Cards and libraries that are broken, missing or too small.

use anyhow::Result;

use super::results::{losses, norms, train_fixture};
use super::rig::{Rig, fixture};
use super::shapes;
use crate::program::Options;
use crate::verdict::Verdict;

/// Trains on `card` in bf16, holds the run to the CPU's, and returns its messages and its products by cuBLASLt.
pub fn survives(rig: &Rig<'_>, verdict: &mut Verdict, name: &str, card: &Options) -> Result<(String, u64)> {
    let (found, counts) = rig.count(card, |card| train_fixture(rig, card, "qwen3", 2))?;
    let expected = train_fixture(rig, &rig.cpu(), "qwen3", 2)?;
    let pairs = losses(&found, &expected).chain(norms(&found, &expected));
    verdict.close(&format!("{name}: losses and gradient norms in bf16"), pairs, 2e-2);
    Ok((found.stderr, counts.products()))
}

/// A card whose `ldmatrix` does nothing must still train on tensor cores, and say what it avoids.
pub fn faulty_card(rig: &Rig<'_>, verdict: &mut Verdict) -> Result<()> {
    // Its own size gives it its own verdict.
    let card = rig.card(86).env("SIMULATED_CUDA_SKIP", "ldmatrix").env("SIMULATED_CUDA_MIB", "1000");
    let (messages, _) = survives(rig, verdict, "a faulty card", &card)?;
    let warnings: Vec<_> = messages.lines().filter(|line| line.contains("failed its check")).collect();
    let names = |name| warnings.iter().any(|line| line.contains(name));
    verdict.check(
        names("`cuda-kernels`") && names("`mma`") && warnings.len() == 2,
        format!("a faulty card: only `cuda-kernels` and `mma` are turned off: {warnings:?}"),
    );
    Ok(())
}

/// With no self-check, only the spot check of each algorithm stands between a wrong one and the run.
pub fn cublaslt(rig: &Rig<'_>, verdict: &mut Verdict) -> Result<()> {
    let card = rig.unchecked_card(86);
    let (_, sound) = survives(rig, verdict, "cuBLASLt", &card)?;
    verdict.check(sound > 0, format!("cuBLASLt: it does {sound} products"));

    let (_, first) = survives(rig, verdict, "a wrong algorithm", &card.env("SIMULATED_CUDA_WRONG", "first"))?;
    verdict.check(first > sound, format!("a wrong algorithm: the next one serves, in {first} products"));
    let (_, all) = survives(rig, verdict, "only wrong algorithms", &card.env("SIMULATED_CUDA_WRONG", "all"))?;
    verdict
        .check((1..sound).contains(&all), format!("only wrong algorithms: burn serves, after {all} trials"));

    let bare = card.env("TEMPER_CUBLASLT", rig.folder()?.join("libcublasLt.so.13"));
    let (_, none) = survives(rig, verdict, "no cuBLASLt", &bare)?;
    let report = rig.temper.run("doctor", &bare.and("--quick"))?.stdout;
    let line = report.lines().find(|line| line.contains("cuBLASLt")).unwrap_or_default();
    verdict.check(
        none == 0 && line.starts_with("missing") && line.contains("correct or unset TEMPER_CUBLASLT"),
        format!("no cuBLASLt: burn serves, and `doctor` says: {line}"),
    );
    Ok(())
}

/// A run that is told of more memory than there is must run out, go back, and end as the CPU's does.
pub fn retry(rig: &Rig<'_>, verdict: &mut Verdict) -> Result<()> {
    let options =
        Options::default().with("--model", fixture("qwen3")).with("--dataset", fixture("chats.jsonl"));
    let options = options.and("--per-device-train-batch-size 24 --max-steps 2 --learning-rate 1e-3");
    let card = rig.unchecked_card(86).env("SIMULATED_CUDA_MIB", "12");
    let found = rig.train(&card.and("--dtype f32 --memory 8GiB --max-retries 4"), &options, 2)?;
    verdict.check(found.stderr.contains("out of memory"), "a retry: the first attempt runs out of memory");
    verdict.close("a retry: gradient norms", norms(&found, &rig.train(&rig.cpu(), &options, 2)?), 1e-4);
    Ok(())
}

pub fn small_card(rig: &Rig<'_>, verdict: &mut Verdict) -> Result<()> {
    let model = rig.config(&shapes::shortened(shapes::qwen3_1_7b()))?;
    for (mebibytes, remedy) in [(128, "a smaller model"), (1024, "--per-device-train-batch-size")] {
        let options = rig.idle_card(86, mebibytes).with("--model", &model);
        let message =
            rig.temper.run("bench", &options).err().map(|error| error.to_string()).unwrap_or_default();
        let last = message.lines().last().unwrap_or("no error");
        let clear = last.contains("MiB more was needed") && last.contains(remedy);
        let clean = message.contains("exit status: 1)") && !message.contains("panicked");
        verdict.check(clear && clean, format!("a card of {mebibytes} MiB: {last}"));
    }
    Ok(())
}
