//! The public functions against a Hub on loopback.

mod downloads;
mod names;
mod offline;
mod server;
mod uploads;

use std::fs;
use std::path::{Path, PathBuf};

use hub::{HubOptions, Needs};
use server::{Hub, NAME};

const WEIGHTS: &str = "model.safetensors";

fn weights() -> Vec<u8> {
    (0..20_000_u32).flat_map(u32::to_le_bytes).collect()
}

/// A model with one file of weights, among files that nobody needs.
fn model_hub() -> Hub {
    Hub::with_files(&[
        ("README.md", b"# tiny"),
        ("chat_template.jinja", b"{{ messages }}"),
        ("config.json", b"{\"model_type\": \"llama\"}"),
        (WEIGHTS, &weights()),
        ("onnx/model.onnx", b"onnx"),
        ("original/consolidated.safetensors", b"the same weights again"),
        ("tokenizer.json", b"{}"),
    ])
}

fn fetch(options: &HubOptions) -> hub::Result<PathBuf> {
    hub::model(NAME, Needs::Weights, options, |_| {})
}

fn names_in(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).unwrap();
    let mut names: Vec<_> = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

fn repo_folder(hub: &Hub) -> PathBuf {
    hub.options.cache_dir.join("models--owner--tiny")
}

/// Asserts that a result is an error which matches a pattern.
macro_rules! assert_fails {
    ($result:expr, $pattern:pat $(if $guard:expr)?) => {
        match $result {
            Err($pattern) $(if $guard)? => {}
            other => panic!("expected {}, got {other:?}", stringify!($pattern)),
        }
    };
}
use assert_fails;
