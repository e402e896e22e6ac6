//! What is in the files. `cargo xtask export` runs them in transformers and in llama.cpp.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use chat_data::{ChatTokenizer, Sequence};
use export::{Export, Format, GgufType, Written};
use half::f16;
use serde_json::{Value, json};
use tensor_file::TensorFile;

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../test-support/fixtures").join(name)
}

fn write(model: &Path, adapter: Option<&Path>, format: Format, out: &Path) -> Written {
    let tokenizer = ChatTokenizer::load(model, &Default::default()).unwrap();
    let mut export = Export::new(model, &tokenizer, format);
    (export.adapter, export.max_shard_bytes) = (adapter, 40_000);
    export.write(out, |_| {}).unwrap()
}

/// A file of floats, read as the format's specification says.
struct Gguf {
    settings: Value,
    /// The shape, innermost first, and the values.
    tensors: BTreeMap<String, (Vec<u64>, Vec<f32>)>,
}

struct Cursor<'a>(&'a [u8]);

impl Cursor<'_> {
    fn number(&mut self, width: usize) -> u64 {
        self.0.split_off(..width).unwrap().iter().rev().fold(0, |number, byte| number << 8 | u64::from(*byte))
    }

    fn text(&mut self) -> String {
        let length = self.number(8) as usize;
        String::from_utf8(self.0.split_off(..length).unwrap().to_vec()).unwrap()
    }

    fn value(&mut self, kind: u64) -> Value {
        match kind {
            4 | 5 => json!(self.number(4)),
            6 => json!(f32::from_bits(self.number(4) as u32)),
            7 => json!(self.number(1) == 1),
            8 => json!(self.text()),
            9 => {
                let item = self.number(4);
                (0..self.number(8)).map(|_| self.value(item)).collect()
            }
            _ => panic!("a setting of type {kind}"),
        }
    }
}

fn gguf(model: &Path, adapter: Option<&Path>, format: fn(GgufType) -> Format) -> Gguf {
    let out = tempfile::tempdir().unwrap();
    let file = std::fs::read(&write(model, adapter, format(GgufType::F16), out.path()).files[0]).unwrap();
    let (mut cursor, mut settings) = (Cursor(file.strip_prefix(b"GGUF\x03\0\0\0").unwrap()), json!({}));
    let count = cursor.number(8);
    for _ in 0..cursor.number(8) {
        let (key, kind) = (cursor.text(), cursor.number(4));
        settings[key] = cursor.value(kind);
    }
    let mut entry = || {
        let name = cursor.text();
        let shape: Vec<_> = (0..cursor.number(4)).map(|_| cursor.number(8)).collect();
        (name, shape, cursor.number(4), cursor.number(8) as usize)
    };
    let entries: Vec<_> = (0..count).map(|_| entry()).collect();
    let data = &file[(file.len() - cursor.0.len()).next_multiple_of(32)..];
    let tensor = |(name, shape, kind, offset): (_, Vec<u64>, _, usize)| {
        let mut cursor = Cursor(&data[offset..]);
        let value = |_| match kind {
            0 => f32::from_bits(cursor.number(4) as u32),
            _ => f16::from_bits(cursor.number(2) as u16).to_f32(),
        };
        let values = (0..shape.iter().product()).map(value).collect();
        (name, (shape, values))
    };
    Gguf { settings, tensors: entries.into_iter().map(tensor).collect() }
}

/// A fixture's tensors under other settings.
fn reshaped(name: &str, changes: Value) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    for file in ["model.safetensors", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"] {
        std::fs::copy(fixture(name).join(file), folder.path().join(file)).unwrap();
    }
    let mut config = tensor_file::read_json(&fixture(name).join("config.json"), 1 << 20).unwrap();
    config.extend(changes.as_object().unwrap().clone());
    std::fs::write(folder.path().join("config.json"), json!(config).to_string()).unwrap();
    folder
}

fn stored(model: &str, name: &str) -> Vec<f32> {
    TensorFile::open(&fixture(model).join("model.safetensors")).unwrap().read(name).unwrap().iter().collect()
}

#[track_caller]
fn assert_close(found: &[f32], expected: &[f32]) {
    assert_eq!(found.len(), expected.len());
    for (found, expected) in found.iter().zip(expected) {
        assert!((found - expected).abs() <= 1e-3 * (1.0 + expected.abs()), "{found}, expected {expected}");
    }
}

#[test]
fn shards_keep_to_their_size_and_the_index_finds_every_tensor() {
    for format in [Format::Merged, Format::Nf4] {
        let out = tempfile::tempdir().unwrap();
        let written = write(&fixture("llama"), None, format, out.path());
        assert!(written.files.last().unwrap().ends_with("config.json"));
        let index =
            tensor_file::read_json(&out.path().join("model.safetensors.index.json"), 1 << 20).unwrap();
        let mut sizes = BTreeMap::<_, usize>::new();
        for (name, file) in index["weight_map"].as_object().unwrap() {
            let data =
                TensorFile::open(&out.path().join(file.as_str().unwrap())).unwrap().read(name).unwrap();
            *sizes.entry(file.as_str()).or_default() += data.as_bytes().len();
        }
        assert!(sizes.len() > 2 && sizes.values().all(|size| *size <= 40_000), "{sizes:?}");
        assert_eq!(index["metadata"]["total_size"], sizes.values().sum::<usize>());
    }
}

#[test]
fn llamas_heads_are_interleaved_and_its_settings_are_carried() {
    let Gguf { settings, tensors } = gguf(&fixture("mistral"), None, Format::Gguf);
    let (found, expected) =
        (&tensors["blk.1.attn_q.weight"].1, stored("mistral", "model.layers.1.self_attn.q_proj.weight"));
    for (row, source) in [(0, 0), (1, 8), (2, 1), (15, 15), (17, 24)] {
        assert_close(&found[64 * row..][..64], &expected[64 * source..][..64]);
    }
    assert!(!tensors.contains_key("output.weight"));
    for (key, value) in [
        ("general.architecture", json!("llama")),
        ("llama.attention.head_count_kv", json!(1)),
        ("llama.rope.scaling.type", json!("linear")),
        ("llama.rope.scaling.factor", json!(2.0)),
        ("tokenizer.ggml.pre", json!("gpt-2")),
        ("tokenizer.ggml.eos_token_id", json!(2)),
        ("tokenizer.ggml.add_bos_token", json!(false)),
        (
            "tokenizer.chat_template",
            json!(std::fs::read_to_string(fixture("mistral/chat_template.jinja")).unwrap()),
        ),
    ] {
        assert_eq!(settings[key], value, "{key}");
    }
    assert_eq!(settings["tokenizer.ggml.token_type"].as_array().unwrap()[2..4], [3, 1]);

    // Within 64 positions the first three pairs turn 10.19, 3.22 and 1.019 times.
    let divisors = &gguf(&fixture("llama"), None, Format::Gguf).tensors["rope_freqs.weight"].1;
    assert_close(divisors, &[1.0, 1.294, 7.667, 8.0, 8.0, 8.0, 8.0, 8.0]);
}

#[test]
fn a_hybrid_mixtures_tensors_take_llama_cpps_forms() {
    let model = reshaped("qwen3_5_moe", json!({"linear_num_key_heads": 1, "linear_key_head_dim": 16}));
    let Gguf { settings, tensors } = gguf(model.path(), None, Format::Gguf);
    assert_eq!(settings["qwen35moe.full_attention_interval"], 2);
    let own = |name: &str| stored("qwen3_5_moe", &format!("model.layers.0.{name}")).into_iter();
    let found = |name: &str| &tensors[&format!("blk.0.{name}")].1;
    assert_close(found("ssm_a"), &own("linear_attn.A_log").map(|log| -log.exp()).collect::<Vec<_>>());
    assert_close(
        found("attn_norm.weight"),
        &own("input_layernorm.weight").map(|less| less + 1.0).collect::<Vec<_>>(),
    );
    assert_close(found("ssm_norm.weight"), own("linear_attn.norm.weight").as_slice());
    assert_eq!(tensors["blk.0.ffn_up_exps.weight"].0, [64, 16, 5]);
    assert_close(
        &found("ffn_up_exps.weight")[4 * 1024..],
        &own("mlp.experts.gate_up_proj").as_slice()[9 * 1024..],
    );
}

#[test]
fn a_base_and_its_lora_add_up_to_the_merged_file() {
    let mixture = reshaped("qwen3_5_moe", json!({"linear_num_key_heads": 1, "linear_key_head_dim": 16}));
    for (model, adapter) in [
        (fixture("llama"), "llama/adapter"),
        (fixture("llama"), "variants/tokens"),
        (fixture("qwen2"), "variants/patterns"),
        (mixture.path().into(), "variants/experts"),
    ] {
        let (adapter, mut sum) = (fixture(adapter), gguf(&model, None, Format::Gguf).tensors);
        let lora = gguf(&model, Some(&adapter), Format::GgufAdapter).tensors;
        for (name, (shape, values)) in &mut sum {
            let [Some((_, a)), Some((b_shape, b))] =
                ["a", "b"].map(|factor| lora.get(&format!("{name}.lora_{factor}")))
            else {
                continue;
            };
            let [inputs, outputs, rank] = [shape[0], shape[1], b_shape[0]].map(|size| size as usize);
            for (at, value) in values.iter_mut().enumerate() {
                let (row, column) = (at / inputs, at % inputs);
                let term = |k| match name.as_str() {
                    "token_embd.weight" => a[row * rank + k] * b[column * rank + k],
                    _ => b[row * rank + k] * a[(row / outputs * rank + k) * inputs + column],
                };
                *value += (0..rank).map(term).sum::<f32>();
            }
        }
        for (name, (_, merged)) in gguf(&model, Some(&adapter), Format::Gguf).tensors {
            assert_close(&sum[&name].1, &merged);
        }
    }
}

fn samples(seed: u32) -> Vec<Sequence> {
    let sequence = |row: u32| {
        (0..24).map(|at| if at < 5 { at } else { (seed + row * 131 + at * at * 17) % 300 }).collect()
    };
    (0..12).map(|row| Sequence::new(sequence(row), 8)).collect()
}

#[test]
fn the_divergence_is_nothing_in_f32_and_falls_with_calibration_in_every_family() {
    let (calibration, test) =
        ([1, 2, 3, 4].map(samples).concat(), [77, 78, 79, 80, 81].map(samples).concat());
    for name in ["llama", "mistral", "qwen2-yarn", "qwen3", "qwen3_moe", "qwen3_5", "qwen3_5_moe"] {
        let (model, adapter) = (fixture(name), fixture(name).join("adapter"));
        let tokenizer = ChatTokenizer::load(&model, &Default::default()).unwrap();
        let divergence = |format, calibration| {
            let mut export = Export::new(&model, &tokenizer, format);
            (export.adapter, export.dtype) = (Some(adapter.as_path()), Some(burn::tensor::DType::F32));
            (export.calibration, export.test, export.min_kept) = (calibration, &test, 0.0);
            let fidelity =
                export.write(tempfile::tempdir().unwrap().path(), |_| {}).unwrap().fidelity.unwrap();
            assert_eq!(fidelity.num_tokens, 60 * 16);
            fidelity.divergence
        };
        assert!(divergence(Format::Merged, &[]) < 1e-9, "{name}");
        let (plain, fitted) = (divergence(Format::Nf4, &[]), divergence(Format::Nf4, &calibration));
        assert!(fitted < plain, "{name}: {fitted} against {plain}");
    }
}
