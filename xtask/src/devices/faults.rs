//! Processes on the CPU that die, stall, get a signal or disagree.

use std::fs;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::cases::{figures, training};
use super::running::{Running, error, signal};
use super::{Setting, mpich, on_cpu};
use crate::gpu::fixture;
use crate::program::Options;
use crate::verdict::Verdict;

const KILLS: usize = 20;

pub fn long_run(device: &Options, steps: usize) -> Options {
    let options =
        training("qwen3", "chats", "--lora-dropout 0.1").without("--max-steps").without("--eval-steps");
    device.then(&options).and(&format!("--max-steps {steps} --eval-steps 50"))
}

fn checkpoints(folder: &Path) -> Result<usize> {
    Ok(fs::read_dir(folder)?
        .flatten()
        .filter(|it| it.file_name().to_string_lossy().starts_with("checkpoint-"))
        .count())
}

pub fn kills(setting: &Setting<'_>, verdict: &mut Verdict) -> Result<()> {
    let options = long_run(&on_cpu(&mpich()?)?, 1500).and("--nproc-per-node 2");
    let (calm, killed) = (setting.folder()?, setting.folder()?);
    Running::directly(setting.temper, &options.with("--output-dir", &calm))?.succeed()?;

    let (options, mut random, mut named) =
        (options.with("--output-dir", &killed), StdRng::seed_from_u64(18), 0);
    for kill in 0..KILLS {
        let (mut run, rank) = (Running::directly(setting.temper, &options)?, random.random_range(0..2));
        run.reach(&killed, 1)?;
        let victim = run.worker(rank)?;
        run.reach(&killed, 10 * (kill + 1))?;
        std::thread::sleep(Duration::from_micros(random.random_range(0..30_000)));
        signal(victim, "KILL")?;
        let (status, messages) = run.finish()?;
        let is_recorded = fs::read_to_string(killed.join("status.json"))?.contains("died");
        named += usize::from(
            is_recorded
                && !status.success()
                && error(&messages).contains(&format!("process {rank} died: Killed")),
        );
    }
    Running::directly(setting.temper, &options)?.succeed()?;
    verdict
        .check(named == KILLS, format!("{named} of {KILLS} kills ended the job with their rank and cause"));
    let bytes = |folder: &Path| {
        let files = ["adapter/adapter_model.safetensors", "checkpoint-1500/optimizer.safetensors"];
        Ok::<_, anyhow::Error>((
            fs::read(folder.join(files[0]))?,
            fs::read(folder.join(files[1]))?,
            figures(folder)?,
        ))
    };
    verdict.check(
        bytes(&killed)? == bytes(&calm)?,
        "the adapter, the optimiser and the metrics are those of a calm run",
    );
    Ok(())
}

pub fn others(setting: &Setting<'_>, verdict: &mut Verdict) -> Result<()> {
    let (prefix, temper) = (mpich()?, setting.temper);
    let (cpu, mpiexec) = (on_cpu(&prefix)?, [prefix.join("bin/mpiexec"), "-n".into(), "3".into()]);
    let endless = long_run(&cpu, 1_000_000).without("--save-steps").and("--save-strategy no");

    for (how, launcher, more) in
        [("temper", &[][..], "--nproc-per-node 3"), ("mpiexec", &mpiexec, "--shard-weights")]
    {
        let start = |more_options: &str| {
            let out = setting.folder()?;
            let mut run = Running::start(
                launcher,
                temper,
                &endless.and(more).and(more_options).with("--output-dir", &out),
            )?;
            run.reach(&out, 3).map(|()| (run, out))
        };
        let (run, out) = start("")?;
        signal(run.worker(2)?, "TERM")?;
        let (status, messages) = run.finish()?;
        let counts = [
            checkpoints(&out)?,
            messages.matches("\nsaved ").count(),
            messages.matches("stopped after").count(),
        ];
        verdict.check(
            status.code() == Some(130) && counts == [1; 3],
            format!("under {how}, a signal to one saves once"),
        );

        let (run, _) = start("--ddp-timeout 10")?;
        let (victim, since) = (run.worker(1)?, Instant::now());
        signal(victim, "STOP")?;
        let (status, messages) = run.finish()?;
        let (cause, seconds) = (error(&messages), since.elapsed().as_secs());
        verdict.check(
            !status.success() && cause.contains("process 1 stalled"),
            format!("under {how}, after {seconds} s: {cause}"),
        );
    }

    let out = setting.folder()?;
    let mut run = Running::directly(temper, &endless.and("--nproc-per-node 2").with("--output-dir", &out))?;
    run.reach(&out, 3)?;
    signal(run.id(), "INT")?;
    verdict.check(
        run.finish()?.0.code() == Some(130) && checkpoints(&out)? == 1,
        "a signal to the parent saves once",
    );

    // A shell gives each rank its own value for the last option.
    let differing = |option: &str, values: [&str; 2], options: &Options| {
        let script = format!(
            r#"[ "$PMI_RANK" = 1 ] && own='{}' || own='{}'; exec "$0" "$@" {option} "$own""#,
            values[1], values[0]
        );
        let launcher = [&mpiexec[..], &["sh".into(), "-c".into(), script.into()]].concat();
        Running::start(&launcher, temper, &options.with("--output-dir", setting.folder()?))?.finish()
    };
    let [chats, qwen3, llama] = ["chats.jsonl", "qwen3", "llama"].map(|it| fixture(it).display().to_string());
    let others = setting.folder()?.with_extension("jsonl").display().to_string();
    fs::write(&others, fs::read_to_string(&chats)?.replace("Paris", "Lyon"))?;
    let bare = cpu.and("--max-steps 1");
    for (option, values, options, cause) in [
        ("--seed", ["1", "2"], bare.with("--model", &qwen3).with("--dataset", &chats), "in --seed"),
        ("--dataset", [&chats, &others], bare.with("--model", &qwen3), "train data hash"),
        ("--model", [&qwen3, &llama], bare.with("--dataset", &chats), "the model's weights"),
        ("--dataset", [&chats, "absent.jsonl"], bare.with("--model", &qwen3), "process 1: absent.jsonl"),
    ] {
        let (status, messages) = differing(option, values, &options)?;
        let is_told_once = error(&messages).contains(cause) && messages.matches("error: ").count() == 1;
        verdict.check(
            !status.success() && is_told_once,
            format!("another {option} on one: {}", error(&messages)),
        );
    }

    for (variables, cause) in [
        ([("RANK", "1"), ("WORLD_SIZE", "2"), ("LOCAL_RANK", "1")], "only MPI can join"),
        ([("SLURM_PROCID", "0"), ("SLURM_STEP_NUM_TASKS", "2"), ("SLURM_LOCALID", "0")], "MPI joined 1"),
    ] {
        let (options, out) = (
            variables.iter().fold(long_run(&cpu, 1), |all, (name, it)| all.env(name, it)),
            setting.folder()?,
        );
        let (status, messages) = Running::directly(temper, &options.with("--output-dir", &out))?.finish()?;
        let is_refused = !status.success() && error(&messages).contains(cause) && !out.exists();
        verdict.check(is_refused, format!("one that cannot join does not train: {}", error(&messages)));
    }
    Ok(())
}
