//! libFuzzer targets for the parsers. `FUZZ_TARGET` names the one to run, and `FUZZ_SCRATCH` its folder.
//!
//! Any input may be refused. None may panic, overflow, hang, take gigabytes, or be accepted as something that
//! breaks its type's promises.

#![no_main]

mod checkpoint;
mod dataset;
mod quantization;

use std::path::PathBuf;
use std::sync::LazyLock;
use std::{env, fs};

static TARGET: LazyLock<fn(&[u8])> = LazyLock::new(|| match env::var("FUZZ_TARGET").as_deref() {
    Ok("checkpoint") => checkpoint::run,
    Ok("dataset") => dataset::run,
    Ok("dotenv") => dotenv,
    Ok("quantization") => quantization::run,
    other => panic!("FUZZ_TARGET is {other:?}; run `cargo xtask fuzz`"),
});

static SCRATCH: LazyLock<PathBuf> =
    LazyLock::new(|| env::var_os("FUZZ_SCRATCH").expect("`cargo xtask fuzz` sets FUZZ_SCRATCH").into());

libfuzzer_sys::fuzz_target!(|input: &[u8]| TARGET(input));

/// Writes a file into the scratch folder.
fn file(name: &str, content: &[u8]) -> PathBuf {
    let path = SCRATCH.join(name);
    fs::write(&path, content).expect("the scratch folder can be written");
    path
}

fn dotenv(input: &[u8]) {
    let Err(error) = trainer::Layers::default().file(file(".env", input), |_| {}) else { return };
    let message = error.to_string();
    assert!(message.contains(".env"), "{message}");
    let line = message.split_once(": line ").and_then(|(_, rest)| rest.split(':').next()?.parse().ok());
    let lines = input.split(|byte| b"\r\n".contains(byte)).count();
    assert!(line.is_none_or(|line| (1..=lines).contains(&line)), "{message}");
}
