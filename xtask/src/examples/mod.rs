//! `cargo xtask smoke --all`: each example exactly as it is written, as a program and as a config file.
//!
//! They run offline, with a Hugging Face cache in which a small random model of the same family stands
//! under each published name.

mod teacher;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

use crate::program::Evaluation;
use crate::verdict::Verdict;
use crate::{process, workspace};

const STAND_INS: [(&str, &str); 6] = [
    (crate::MODEL, "llama"),
    ("Qwen/Qwen2.5-Coder-7B-Instruct", "qwen2"),
    ("Qwen/Qwen3-1.7B", "qwen3"),
    ("Qwen/Qwen3.5-2B", "qwen3_5"),
    ("Qwen/Qwen3.6-35B-A3B", "qwen3_5_moe"),
    ("unsloth/Qwen2.5-Coder-7B-bnb-4bit", "qwen2-nf4"),
];

/// The examples that are one supervised run: the config file, and the dataset.
const SUPERVISED: [(&str, &str); 4] = [
    ("offline_retries.env", "train"),
    ("best_checkpoint.toml", "dialogues"),
    ("small_card.toml", "code"),
    ("hybrid_mixture.toml", "completions"),
];

/// A working folder that has `examples/` and the cache.
struct Desk<'a> {
    folder: TempDir,
    temper: &'a Path,
    teacher_url: &'a str,
}

/// The examples' programs are expected beside `temper`, where Cargo puts them.
pub fn check(temper: &Path, verdict: &mut Verdict) -> Result<()> {
    let url = teacher::start()?;
    let (programs, configs) = (Desk::new(temper, &url)?, Desk::new(temper, &url)?);
    for (config, dataset) in SUPERVISED {
        let name = config.split('.').next().unwrap_or(config);
        let adapter = format!("runs/{}/adapter", name.replace('_', "-"));
        programs.example(name)?;
        configs.temper(&format!("train examples/{config}"))?;
        let weights = format!("{adapter}/adapter_model.safetensors");
        let is_same = programs.read(&weights)? == configs.read(&weights)?;
        verdict.check(is_same, format!("{name}: the program and its config make the same adapter"));
        let (before, after) = programs.losses(&adapter, dataset)?;
        verdict.check(after < before, format!("{name}: its loss fell, {before:.4} -> {after:.4}"));
    }

    programs.example("pipeline")?;
    fs::create_dir_all(configs.path("runs/pipeline"))?;
    for stage in ["sft", "dpo", "grpo"] {
        // Records are stored in the order in which replies come, so both forms must train on one copy.
        let records = format!("runs/pipeline/{stage}.jsonl");
        copy(&programs.path(&records), &configs.path(&records))?;
        configs.temper(&format!(
            "train examples/pipeline/sft.toml examples/pipeline/{stage}.toml --teacher-url {url}"
        ))?;
    }
    configs.temper("export --adapter runs/pipeline/grpo/adapter --output-dir runs/pipeline/merged")?;
    let merged = "runs/pipeline/merged/model.safetensors";
    let is_same = programs.read(merged)? == configs.read(merged)?;
    verdict.check(is_same, "pipeline: the program and its configs make the same merged model");
    let stage =
        |name: &str| programs.read(&format!("runs/pipeline/{name}/adapter/adapter_model.safetensors"));
    let has_moved = stage("sft")? != stage("dpo")? && stage("dpo")? != stage("grpo")?;
    verdict.check(has_moved, "pipeline: each stage changes the adapter");

    // These two draw other samples, and a random model never hits on an answer.
    programs.example("own_objective")?;
    let (killed, weights) =
        (Desk::new(temper, &url)?, "runs/own-objective/adapter/adapter_model.safetensors");
    killed.kill_example_at("own_objective", "runs/own-objective/checkpoint-2")?;
    let has_resumed = killed.example("own_objective")?.stderr.contains("resuming after step");
    let is_same = killed.read(weights)? == programs.read(weights)?;
    verdict.check(has_resumed && is_same, "own_objective: killed and resumed, it makes the same adapter");
    configs.temper("train examples/own_objective.toml")?;
    for (desk, form) in [(&programs, "program"), (&configs, "config")] {
        let (before, after) = desk.losses("runs/own-objective/adapter", "sums")?;
        verdict.check(after != before, format!("own_objective: the {form} changes the model"));
    }

    programs.example("fine_tune")?;
    let (before, after) = programs.losses("runs/example/adapter", "eval")?;
    verdict.check(after < before, format!("fine_tune: its held-out loss fell, {before:.4} -> {after:.4}"));
    Ok(())
}

impl<'a> Desk<'a> {
    fn new(temper: &'a Path, teacher_url: &'a str) -> Result<Self> {
        let desk = Self { folder: tempfile::tempdir()?, temper, teacher_url };
        copy(&workspace::path("examples"), &desk.path("examples"))?;
        let commit = "0".repeat(40);
        for (name, fixture) in STAND_INS {
            let entry = desk.path(&format!("hub/models--{}", name.replace('/', "--")));
            let fixture = workspace::path("crates/test-support/fixtures").join(fixture);
            copy(&fixture, &entry.join("snapshots").join(&commit))?;
            fs::create_dir(entry.join("refs"))?;
            fs::write(entry.join("refs/main"), &commit)?;
        }
        Ok(desk)
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn read(&self, name: &str) -> Result<Vec<u8>> {
        fs::read(self.path(name)).with_context(|| format!("no {name} was written"))
    }

    fn command(&self, program: &Path) -> Command {
        let mut command = Command::new(program);
        command.env("HF_HUB_CACHE", self.path("hub")).env("HF_HUB_OFFLINE", "1");
        // Only on the CPU do two runs give the same bytes.
        command.env("CUDA_VISIBLE_DEVICES", "").env("XDG_CACHE_HOME", self.path("cache"));
        command.env("TEACHER_URL", self.teacher_url).current_dir(&self.folder);
        command
    }

    fn example(&self, name: &str) -> Result<process::Finished> {
        process::run(&mut self.command(&self.temper.with_file_name(workspace::executable(name))))
    }

    /// Starts an example, and kills it as soon as it has written `file`.
    fn kill_example_at(&self, name: &str, file: &str) -> Result<()> {
        let program = self.temper.with_file_name(workspace::executable(name));
        let mut child = self.command(&program).stderr(Stdio::null()).spawn()?;
        while !self.path(file).exists() {
            ensure!(child.try_wait()?.is_none(), "{name} ended before it wrote {file}");
            std::thread::sleep(Duration::from_millis(1));
        }
        child.kill()?;
        Ok(child.wait().map(drop)?)
    }

    fn temper(&self, words: &str) -> Result<process::Finished> {
        process::run(self.command(self.temper).args(words.split(' ')))
    }

    /// The loss of an adapter's base model, held as it was in training, and then with the adapter.
    fn losses(&self, adapter: &str, dataset: &str) -> Result<(f64, f64)> {
        let setting = |file: &str, key: &str| {
            let settings: serde_json::Value =
                serde_json::from_slice(&self.read(&format!("{adapter}/{file}"))?)?;
            settings[key].as_str().map(String::from).with_context(|| format!("{adapter}/{file} has no {key}"))
        };
        let loss = |model: String| {
            let finished =
                self.temper(&format!("eval --json --dataset examples/data/{dataset}.jsonl {model}"))?;
            finished.json().map(|evaluation: Evaluation| evaluation.loss)
        };
        let (base, form) = (
            setting("adapter_config.json", "base_model_name_or_path")?,
            setting("temper.json", "quantization")?,
        );
        Ok((loss(format!("--model {base} --quantization {form}"))?, loss(format!("--adapter {adapter}"))?))
    }
}

fn copy(from: &Path, to: &Path) -> Result<()> {
    if from.is_file() {
        return fs::copy(from, to).map(drop).with_context(|| format!("copying {}", from.display()));
    }
    fs::create_dir_all(to)?;
    for entry in fs::read_dir(from).with_context(|| format!("reading {}", from.display()))? {
        let entry = entry?;
        copy(&entry.path(), &to.join(entry.file_name()))?;
    }
    Ok(())
}
