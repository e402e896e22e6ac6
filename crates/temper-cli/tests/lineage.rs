//! What travels with an adapter and with a run: the base, the tokenizer, and the way with rows.

mod common;

mod lineage {
    mod base;
    mod foreign;
    mod rows;
    mod runs;
    mod stored;
}

use std::fs;
use std::path::Path;

use common::{Scratch, fixtures};
use serde_json::Value;

const TRAIN: &str = "train --device cpu --max-steps 1 --lora-r 2 --lr 1e-2 --sample-answers 0";
const EVAL: &str = "eval --device cpu --json";
/// The name of a model in a test's own Hub cache.
const HUB_MODEL: &str = "fixtures/qwen3";

fn copy_folder(from: &Path, to: &Path) {
    fs::create_dir_all(to).unwrap();
    for entry in from.read_dir().unwrap().map(Result::unwrap) {
        match entry.path().is_dir() {
            true => copy_folder(&entry.path(), &to.join(entry.file_name())),
            false => drop(fs::copy(entry.path(), to.join(entry.file_name())).unwrap()),
        }
    }
}

fn commit(digit: u8) -> String {
    digit.to_string().repeat(40)
}

impl Scratch {
    fn copy(&self, fixture: &str, name: &str) {
        copy_folder(&fixtures().join(fixture), &self.path(name));
    }

    /// Makes the qwen3 fixture the newest commit of [`HUB_MODEL`], and returns that snapshot's folder.
    fn publish(&self, digit: u8) -> String {
        let repo = "hub/hub/models--fixtures--qwen3";
        let snapshot = format!("{repo}/snapshots/{}", commit(digit));
        self.copy("qwen3", &snapshot);
        fs::create_dir_all(self.path(repo).join("refs")).unwrap();
        fs::write(self.path(repo).join("refs/main"), commit(digit)).unwrap();
        snapshot
    }

    /// Changes one matrix of the model in `folder`, as a merged adapter would.
    fn tune(&self, folder: &str) {
        let path = self.path(folder).join("model.safetensors");
        let mut bytes = fs::read(&path).unwrap();
        let matrix =
            tensors(&bytes).into_iter().find(|(name, _)| name.ends_with("1.self_attn.v_proj.weight"));
        matrix.unwrap().1.step_by(2).for_each(|low_byte| bytes[low_byte] ^= 8);
        fs::write(path, bytes).unwrap();
    }

    fn read(&self, file: &str) -> Value {
        serde_json::from_slice(&fs::read(self.path(file)).unwrap()).unwrap()
    }

    fn write(&self, file: &str, text: impl AsRef<[u8]>) {
        fs::write(self.path(file), text).unwrap();
    }

    fn edit(&self, file: &str, change: impl FnOnce(&mut Value)) {
        let mut value = self.read(file);
        change(&mut value);
        self.write(file, value.to_string());
    }

    fn eval(&self, options: &str) -> Value {
        self.json(&format!("{EVAL} {options}"))
    }

    /// The tokens and labels that a run with these options would get.
    fn examples(&self, options: &str) -> String {
        self.succeed(&format!("data --json {options}")).0
    }
}

/// Each tensor of a safetensors file, with the place of its bytes.
fn tensors(file: &[u8]) -> Vec<(String, std::ops::Range<usize>)> {
    let start = 8 + u64::from_le_bytes(file[..8].try_into().unwrap()) as usize;
    let header: serde_json::Map<String, Value> = serde_json::from_slice(&file[8..start]).unwrap();
    let place = |(name, info): (String, Value)| {
        let [from, to]: [usize; 2] = serde_json::from_value(info["data_offsets"].clone()).ok()?;
        Some((name, start + from..start + to))
    };
    header.into_iter().filter_map(place).collect()
}
