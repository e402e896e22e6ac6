//! What a first run may meet: kernels that end their process, a card that cannot be used, and one that is in use.

use anyhow::Result;
use serde_json::Value;

use super::faults::survives;
use super::rig::{Rig, fixture};
use super::shapes;
use crate::program::Options;
use crate::verdict::Verdict;

/// The last line of a command that must fail.
fn refusal(rig: &Rig<'_>, command: &str, options: &Options) -> String {
    let message = rig.temper.run(command, options).err().map(|error| error.to_string());
    message.as_deref().and_then(|message| message.lines().last()).unwrap_or("no error").into()
}

/// A run must go on without the one kernel, or the one way of multiplying, that was at fault.
pub fn fatal_kernels(rig: &Rig<'_>, verdict: &mut Verdict) -> Result<()> {
    // Turning off a kernel that the model lacks gives each card verdicts of its own, and the same compiled kernels.
    let card = |fault: &str, unused: &str| {
        let card = rig.card(86).env("SIMULATED_CUDA_FAULT", fault);
        card.env("TEMPER_GPU_DISABLE", format!("autotune,cubin,{unused}"))
    };
    let only_warning = |verdict: &mut Verdict, name: &str, messages: &str, words: [&str; 2]| {
        let warnings: Vec<_> = messages.lines().filter(|line| line.contains("failed its check")).collect();
        let is_right = matches!(warnings[..], [only] if words.iter().all(|it| only.contains(it)));
        verdict.check(is_right, format!("{name}: {warnings:?}"));
    };
    let (name, illegal) = ("an illegal address", card("illegal:rms_norm_backward", "delta_net"));
    let (messages, _) = survives(rig, verdict, name, &illegal)?;
    only_warning(verdict, name, &messages, ["`rms_norm_backward` failed", "ILLEGAL_ADDRESS"]);

    // This kernel is in CUDA C++, and serves generation.
    let (name, decoding) = ("a fault in CUDA C++", card("illegal:attend_pieces", "delta_net_cached"));
    let options = decoding.with("--model", fixture("qwen3")).and("--prompt Hi --max-new-tokens 2");
    let messages = rig.temper.run("generate", &options)?.stderr;
    only_warning(verdict, name, &messages, ["`cuda-kernels` failed", "ILLEGAL_ADDRESS"]);

    let last = refusal(rig, "doctor", &card("crash:glu_kernel", "delta_net_backward").and("--quick"));
    let is_right = last.contains("SIGABRT") && last.ends_with("will avoid glu");
    verdict.check(is_right, format!("`doctor` after a crash: {last}"));
    Ok(())
}

/// `--device auto` must stop at a card with no compiler, and a plan must leave out what others hold.
pub fn unusable_card(rig: &Rig<'_>, verdict: &mut Verdict) -> Result<()> {
    // No NVRTC compiles for a Kepler card.
    let old = rig.card(37).and("--device auto").with("--model", fixture("qwen3"));
    let data = old.with("--dataset", fixture("chats.jsonl"));
    let last = refusal(rig, "train", &data.with("--output-dir", rig.folder()?));
    verdict.check(
        last.contains("cannot be used") && last.ends_with("--device cpu"),
        format!("a card that cannot be used: {last}"),
    );
    rig.temper.run("plan", &old.and("--memory 8GiB"))?;
    let export = data.with("--adapter", fixture("qwen3/adapter")).and("--quantization none");
    rig.temper.run("export", &export.with("--output-dir", rig.folder()?.join("merged")))?;
    let hidden = data.env("SIMULATED_CUDA_INIT", "100").env("CUDA_VISIBLE_DEVICES", "");
    let messages = rig.temper.run("eval", &hidden)?.stderr;
    verdict.check(messages.contains("device: cpu"), "a hidden card: `auto` takes the CPU");

    // The driver and a process's context take about this much of an idle card.
    const TAKEN: u64 = 450;
    let model = rig.config(&shapes::qwen2_5_7b())?;
    let card = |taken: u64| {
        let card = rig.idle_card(86, 8192).env("SIMULATED_CUDA_TAKEN_MIB", taken.to_string());
        card.with("--model", &model).and("--optim adamw_8bit --per-device-train-batch-size 1 --json")
    };
    let long = "--max-length 16384 --offload-embeddings --offload-activations --mlp-chunk-tokens 2048";
    for options in ["--max-length 2048", long] {
        let plan: Value = rig.temper.run("plan", &card(TAKEN).and(options))?.json()?;
        let available = plan["available_bytes"].as_u64().unwrap_or(0) >> 20;
        verdict.check(available == 8192 - TAKEN, format!("7B fits in {available} MiB with {options}"));
    }
    let last = refusal(rig, "plan", &card(2048));
    verdict.check(last.contains("does not fit"), format!("7B on 8 GiB, of which 2 are in use: {last}"));
    Ok(())
}
