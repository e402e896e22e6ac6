//! `cargo xtask gpu-bundle`: one folder that measures temper on a GPU host with no Rust and no network.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::FEATURES;
use crate::process;
use crate::workspace::{self, Binary};

const MOST_BYTES: u64 = 50 << 20;

/// From the checkout, to the bundle.
const FILES: [(&str, &str); 9] = [
    ("xtask/python/gpu_bundle.py", "run.py"),
    ("xtask/python/gpu_host.py", "gpu_host.py"),
    ("xtask/python/gpu_peer.py", "gpu_peer.py"),
    ("xtask/python/gpu_shapes.py", "gpu_shapes.py"),
    ("examples/data/train.jsonl", "chats.jsonl"),
    ("crates/test-support/fixtures/qwen3/tokenizer.json", "tokenizer/tokenizer.json"),
    ("crates/test-support/fixtures/qwen3/tokenizer_config.json", "tokenizer/tokenizer_config.json"),
    ("crates/test-support/fixtures/qwen3/chat_template.jinja", "tokenizer/chat_template.jinja"),
    ("LICENSE", "LICENSE"),
];

#[derive(clap::Args)]
pub struct Args {
    /// The folder to make.
    #[arg(long, value_name = "DIR", default_value = "target/gpu-bundle")]
    output_dir: PathBuf,
    #[command(flatten)]
    binary: Binary,
}

pub fn run(args: &Args) -> Result<()> {
    let out = std::path::absolute(&args.output_dir)?;
    ensure!(
        !out.exists(),
        "--output-dir {}: it exists, and may hold results; remove it or name another",
        out.display()
    );
    let (temper, parent) =
        (args.binary.build(&FEATURES)?, out.parent().context("--output-dir has no parent")?);
    fs::create_dir_all(parent)?;
    let staging = tempfile::tempdir_in(parent)?;
    let folder = staging.path().join("bundle");
    fs::create_dir_all(folder.join("tokenizer"))?;

    let mut bytes = 0;
    for (source, name) in FILES {
        bytes += fs::copy(workspace::path(source), folder.join(name))
            .with_context(|| format!("copying {source}"))?;
    }
    // The script unpacks it, so the program also survives a copy that loses its permissions.
    let program = folder.join("temper");
    process::run(Command::new("strip").arg("-o").arg(&program).arg(&temper))?;
    process::run(Command::new("gzip").arg(&program))?;
    bytes += fs::metadata(program.with_extension("gz"))?.len();
    ensure!(
        bytes < MOST_BYTES,
        "the bundle takes {} MiB, and the limit is {}",
        bytes >> 20,
        MOST_BYTES >> 20
    );

    fs::rename(&folder, &out)?;
    println!(
        "{}: {:.1} MiB; copy it to the host, and run `python3 run.py report`",
        out.display(),
        bytes as f64 / 1_048_576.0
    );
    Ok(())
}
