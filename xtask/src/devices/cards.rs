//! The route of GPUs, on simulated cards and a stand-in for NCCL.

use std::net::TcpListener;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::{Value, json};

use super::cases::{CASES, compare, training};
use super::faults::long_run;
use super::running::{Running, error, signal};
use super::{Setting, mpich};
use crate::gpu::{Rig, check_nccl_header};
use crate::program::Options;
use crate::python::Python;
use crate::verdict::Verdict;

const GIB: f64 = (1 << 30) as f64;

fn two(rig: &Rig<'_>, card: &Options) -> Result<Options> {
    Ok(card.env("SIMULATED_CUDA_CARDS", "2").env("TEMPER_NCCL", rig.nccl()).env("TMPDIR", rig.folder()?))
}

fn free_port() -> Result<String> {
    Ok(TcpListener::bind("127.0.0.1:0")?.local_addr()?.port().to_string())
}

/// Two processes with the variables that srun gives them, and what `own` adds for each.
fn as_slurm_does(
    setting: &Setting<'_>,
    options: &Options,
    own: impl Fn(usize, Options) -> Options,
) -> Result<[Running; 2]> {
    let options = options.env("SLURM_STEP_NUM_TASKS", "2").env("SLURM_STEP_NODELIST", "127.0.0.[1-2]");
    let options = options.env("TEMPER_PORT", free_port()?);
    let start = |rank: usize| {
        let options = options.env("SLURM_PROCID", rank.to_string()).env("SLURM_LOCALID", rank.to_string());
        Running::directly(setting.temper, &own(rank, options))
    };
    Ok([start(0)?, start(1)?])
}

/// Three steps without evaluations, since a simulated card is slow.
fn short(model: &str, data: &str, options: &str) -> Options {
    let dropped =
        ["--max-steps", "--eval-dataset", "--eval-limit", "--eval-steps", "--score", "--sample-answers"];
    dropped.iter().fold(training(model, data, options), |all, name| all.without(name)).and("--max-steps 3")
}

fn on_one_cpu(setting: &Setting<'_>, rig: &Rig<'_>, options: &Options) -> Result<PathBuf> {
    let out = setting.folder()?;
    rig.temper.train(&rig.cpu().then(options).and("--gradient-accumulation-steps 2"), &out, 3).map(|_| out)
}

pub fn parity(setting: &Setting<'_>, rig: &Rig<'_>, verdict: &mut Verdict) -> Result<()> {
    let python = Python::set_up()?;
    check_nccl_header(rig, &python.package("nvidia.nccl")?.join("include"), verdict)?;

    let words = |program: PathBuf, words: &str| {
        [program].into_iter().chain(words.split(' ').map(Into::into)).collect()
    };
    let meeting =
        format!("--master-addr 127.0.0.1 --master-port {} --nproc-per-node 2 --no-python", free_port()?);
    let launchers: [(&str, Vec<PathBuf>, usize, &str); 4] = [
        ("temper", Vec::new(), 0, "--nproc-per-node 2 --dtype f32"),
        ("torchrun", words(python.program("torchrun"), &meeting), 2, "--shard-weights --dtype f32"),
        ("mpiexec", words(mpich()?.join("bin/mpiexec"), "-n 2"), 1, "--dtype f32"),
        ("temper", Vec::new(), 0, "--nproc-per-node 2 --shard-weights --dtype bf16"),
    ];
    for (how, launcher, case, more) in launchers {
        let ((name, model, data, options), out) = (CASES[case], setting.folder()?);
        let (options, cards) = (short(model, data, options), two(rig, &rig.unchecked_card(86))?);
        let on_cards = cards.then(&options).and(more).with("--output-dir", &out);
        let (messages, counts) =
            rig.count(&on_cards, |it| Running::start(&launcher, setting.temper, it)?.succeed())?;
        let what = format!("{name} on two cards under {how}, {more}");
        let limit = if more.ends_with("f32") { 1e-4 } else { 2e-2 };
        compare(verdict, &what, [&out, &on_one_cpu(setting, rig, &options)?], limit)?;
        let is_expected =
            if more.contains("shard") { counts.collectives > 3 } else { counts.collectives == 3 };
        verdict.check(
            is_expected && !messages.contains("simulated NCCL"),
            format!("{what}: {} collectives", counts.collectives),
        );
    }
    Ok(())
}

pub fn faults(setting: &Setting<'_>, rig: &Rig<'_>, verdict: &mut Verdict) -> Result<()> {
    let cards = two(rig, &rig.unchecked_card(86))?.and("--dtype f32");

    // The second card has far less memory than the plan is told.
    let options = short("qwen3", "chats", "")
        .without("--per-device-train-batch-size")
        .and("--per-device-train-batch-size 24");
    let (expected, out) = (on_one_cpu(setting, rig, &options)?, setting.folder()?);
    let told =
        cards.then(&options).and("--memory 8GiB --max-retries 3 --shard-weights").with("--output-dir", &out);
    let [first, second] =
        as_slurm_does(setting, &told, |rank, it| it.env("SIMULATED_CUDA_MIB", ["1024", "10"][rank]))?;
    let (messages, _) = (first.succeed()?, second.succeed()?);
    let is_retried =
        messages.contains("process 1: the GPU is out of memory") && messages.contains("trying again");
    verdict.check(is_retried, "running out of memory on one card is retried by both");
    compare(verdict, "after that retry", [&out, &expected], 1e-4)?;

    for (name, cause) in [("KILL", "process 1 died"), ("STOP", "process 1 stalled")] {
        let (out, options) =
            (setting.folder()?, long_run(&cards, 1000).without("--eval-dataset").without("--eval-limit"));
        let options = options.without("--eval-steps").without("--sample-answers").without("--save-steps");
        let options =
            options.and("--save-steps 1 --shard-weights --ddp-timeout 30").with("--output-dir", &out);
        let [mut first, second] = as_slurm_does(setting, &options, |_, options| options)?;
        first.reach(&out, 2)?;
        signal(second.id(), name)?;
        let (status, messages) = first.finish()?;
        let is_saved = Path::exists(&out.join("checkpoint-1/checksums.json"));
        verdict.check(
            !status.success() && error(&messages).contains(cause) && is_saved,
            format!("SIG{name}: {}", error(&messages)),
        );
    }

    for (options, cause) in [
        (cards.and("--nproc-per-node 3"), "has 2 card(s)"),
        (cards.env("SIMULATED_CUDA_CARDS", "1").and("--nproc-per-node 2"), "have the same GPU"),
        (cards.env("TEMPER_NCCL", "absent.so").and("--nproc-per-node 2"), "no NCCL loads"),
    ] {
        let options = options.then(&short("qwen3", "chats", "")).with("--output-dir", setting.folder()?);
        let (status, messages) = Running::directly(setting.temper, &options)?.finish()?;
        verdict.check(!status.success() && error(&messages).contains(cause), error(&messages));
    }
    Ok(())
}

/// What one of two 24 GiB cards holds of Llama 3 70B's shape, and what it is sent.
pub fn large_model(rig: &Rig<'_>, verdict: &mut Verdict) -> Result<()> {
    let shape = json!({
        "model_type": "llama", "hidden_size": 8192, "intermediate_size": 28_672, "num_hidden_layers": 80,
        "num_attention_heads": 64, "num_key_value_heads": 8, "vocab_size": 128_256, "tie_word_embeddings": false,
    });
    let options = two(rig, &rig.idle_card(89, 24 << 10))?.with("--model", rig.config(&shape)?).and(
        "--nproc-per-node 2 --shard-weights --lora-r 16 --max-length 2048 --per-device-train-batch-size 1 --json \
         --optim paged_adamw_8bit --offload-embeddings --offload-activations --mlp-chunk-tokens 512",
    );
    let plan: Value = rig.temper.run("plan", &options.and("--memory 24GiB"))?.json()?;
    let (_, counts) = rig.count(&options.and("--smoke"), |options| rig.temper.run("bench", options))?;
    let [reserved, pinned, moved] =
        [counts.most_reserved_bytes, counts.pinned_bytes, counts.collective_bytes]
            .map(|bytes| bytes as f64 / GIB);
    verdict.check(
        reserved < 23.0,
        format!(
            "Llama 3 70B on two cards: {reserved:.2} GiB reserved, limit 23; {:.2} planned; {pinned:.2} pinned; a step \
             has {} collectives, with results of {moved:.1} GiB; {}",
            plan["peak_bytes"].as_f64().unwrap_or(f64::NAN) / GIB,
            counts.collectives,
            plan["communication"]
        ),
    );
    Ok(())
}
