//! `temper export`. Other tests hold `eval` with an adapter to PEFT, so here that is the expected value.

mod common;

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use common::{Scratch, assert_near, compact_families, copy_fixture, edit, fixtures, read_json};
use serde_json::{Value, json};

const FAMILIES: [&str; 9] = [
    "llama",
    "mistral",
    "mistral-bin",
    "qwen2",
    "qwen2-yarn",
    "qwen3",
    "qwen3_moe",
    "qwen3_5",
    "qwen3_5_moe",
];
const VARIANTS: [(&str, &str); 5] = [
    ("qwen2", "dora"),
    ("qwen2", "patterns"),
    ("qwen2", "tied-tokens"),
    ("llama", "tokens"),
    ("qwen3_5_moe", "experts"),
];
const LLAMA: &str = "--model llama --adapter llama/adapter";

fn every_adapter() -> impl Iterator<Item = String> {
    let variants = VARIANTS.map(|(model, variant)| format!("--model {model} --adapter variants/{variant}"));
    // That one generates too few tokens to make its own sample text.
    let compact = compact_families().into_iter().filter(|name| name != "phi3-long");
    let families = FAMILIES.map(String::from).into_iter().chain(compact);
    families.map(|model| format!("--model {model} --adapter {model}/adapter")).chain(variants)
}

fn loss(scratch: &Scratch, options: &str) -> Value {
    scratch.json(&format!("eval --json --device cpu --dtype f32 --dataset chats.jsonl {options}"))["loss"]
        .clone()
}

fn export(scratch: &Scratch, options: &str) -> Value {
    scratch.json(&format!("export --json --device cpu --output-dir @out {options}"))
}

fn exported_loss(scratch: &Scratch) -> Value {
    loss(scratch, "--model @out --quantization none")
}

/// Each tensor's type, shape and bytes.
fn tensors(path: &Path) -> BTreeMap<String, (Value, Value, Vec<u8>)> {
    let file = fs::read(path).unwrap();
    let (header, data) = file[8..].split_at(u64::from_le_bytes(file[..8].try_into().unwrap()) as usize);
    let mut header: BTreeMap<String, Value> = serde_json::from_slice(header).unwrap();
    header.remove("__metadata__");
    let tensor = |(name, own): (String, Value)| {
        let [start, end] = [0, 1].map(|end| own["data_offsets"][end].as_u64().unwrap() as usize);
        (name, (own["dtype"].clone(), own["shape"].clone(), data[start..end].to_vec()))
    };
    header.into_iter().map(tensor).collect()
}

fn names_in(folder: &Path) -> Vec<String> {
    let mut names: Vec<_> =
        folder.read_dir().unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

#[test]
fn every_family_and_kind_of_adapter_merges_exactly_on_the_base_that_it_was_trained_on() {
    let quantized = ["llama-nf4", "mistral-int8", "qwen3_5-nf4", "qwen3_moe-nf4"].map(|model| {
        format!("--model {model} --adapter {}/adapter --quantization none", model.split('-').next().unwrap())
    });
    let int8 = "--model qwen3_moe --adapter qwen3_moe/adapter --quantization int8".to_owned();
    let plain = every_adapter()
        .flat_map(|options| ["none", "nf4"].map(|form| format!("{options} --quantization {form}")));
    for options in plain.chain(quantized).chain([int8]) {
        let scratch = Scratch::new();
        println!("{options}");
        assert_eq!(export(&scratch, &format!("{options} --dtype f32"))["drift"]["layer_error"], 0.0);
        assert_near(&exported_loss(&scratch), &loss(&scratch, &options), 1e-5);
        assert!(read_json(&scratch.path("out/config.json")).get("quantization_config").is_none());
    }
}

#[test]
fn the_original_base_is_the_checkpoint_and_its_drift_is_reported() {
    let scratch = Scratch::new();
    let report = export(
        &scratch,
        &format!("{LLAMA} --quantization nf4 --base original --dtype f32 --dataset chats.jsonl"),
    );
    let original = loss(&scratch, &format!("{LLAMA} --quantization none"));
    assert_near(&exported_loss(&scratch), &original, 1e-5);
    assert_near(&report["output_drift"]["loss"], &original, 1e-5);
    assert_near(&report["output_drift"]["adapter_loss"], &loss(&scratch, LLAMA), 1e-5);
    // NF4's error on normal weights is about 9%.
    assert_near(&report["drift"]["layer_error"], &json!(0.09), 0.15);
}

#[test]
fn tensors_keep_their_names_and_those_that_training_skips_keep_their_bytes() {
    for format in ["merged", "nf4"] {
        let scratch = Scratch::new();
        export(&scratch, &format!("--model qwen3_5 --adapter qwen3_5/adapter --format {format}"));
        let written = tensors(&scratch.path("out/model.safetensors"));
        let mut skipped = 0;
        for (name, stored) in tensors(&fixtures().join("qwen3_5/model.safetensors")) {
            if name.starts_with("mtp.") || name.starts_with("model.visual.") {
                assert_eq!(written[&name], stored, "{name}");
                skipped += 1;
            } else if format == "merged" {
                assert_eq!((&written[&name].0, &written[&name].1), (&json!("BF16"), &stored.1), "{name}");
            }
        }
        assert!(skipped > 10);
    }
}

#[test]
fn an_nf4_export_loads_as_quantised_and_leaves_experts_in_16_bits() {
    for options in every_adapter() {
        let scratch = Scratch::new();
        println!("{options}");
        export(&scratch, &format!("{options} --quantization nf4 --format nf4"));
        for (name, (dtype, ..)) in tensors(&scratch.path("out/model.safetensors")) {
            if name.ends_with("_proj.weight") && !name.contains("vision") || name.contains(".experts.") {
                assert_eq!(dtype, if name.contains(".experts.") { "BF16" } else { "U8" }, "{name}");
            }
        }
        assert_near(&exported_loss(&scratch), &loss(&scratch, &options), 0.02);
    }
}

#[test]
fn with_no_adapter_an_nf4_export_has_the_codes_of_bitsandbytes() {
    for model in ["qwen3", "qwen3-nf4"] {
        let scratch = Scratch::new();
        export(&scratch, &format!("--model {model} --format nf4"));
        let written = tensors(&scratch.path("out/model.safetensors"));
        let expected = tensors(&fixtures().join("qwen3-nf4/model.safetensors"));
        assert!(written.keys().eq(expected.keys()));
        for (name, codes) in expected.iter().filter(|(name, _)| name.ends_with("_proj.weight")) {
            assert!(written[name] == *codes, "{model}: {name}");
        }
    }
}

#[test]
fn a_run_exports_from_its_record_and_its_prompt_settings_go_along() {
    let scratch = Scratch::new();
    let template = fs::read_to_string(fixtures().join("qwen3/chat_template.jinja")).unwrap();
    fs::write(
        scratch.path("own.jinja"),
        format!("{{% if enable_thinking is false %}}{{{{ mood }}}}{{% endif %}}{template}"),
    )
    .unwrap();
    let mut train = scratch.command(
        r#"train --model qwen3 --dataset chats.jsonl --device cpu --max-steps 2 --learning-rate 0.01 --output-dir @run
        --chat-template @own.jinja --enable-thinking false --chat-template-kwargs {"mood":"calm"} --system-prompt"#,
    );
    assert!(train.arg("Say \"{{ 1 }}\" %} \\\nand stop.").output().unwrap().status.success());
    export(&scratch, "--adapter @run/adapter --dtype f32");
    assert_near(&exported_loss(&scratch), &loss(&scratch, "--adapter @run/adapter"), 1e-5);

    scratch.succeed("export --adapter @run/adapter --format gguf --output-dir @run");
    let modelfile = fs::read_to_string(scratch.path("run/Modelfile")).unwrap();
    assert!(modelfile.contains("SYSTEM \"\"\"Say \"{{ 1 }}\" %} \\\nand stop.\"\"\"\n"), "{modelfile}");
    assert!(modelfile.contains("{{ if .System }}calm<|im_start|>system\n{{ .System }}"), "{modelfile}");
}

#[test]
fn a_change_of_far_less_than_a_step_survives_rounding() {
    let scratch = Scratch::new();
    scratch.succeed("train --model llama --dataset chats.jsonl --device cpu --max-steps 1 --learning-rate 1e-4 --output-dir @run");
    fs::create_dir(scratch.path("larger")).unwrap();
    for file in ["adapter_config.json", "adapter_model.safetensors"] {
        fs::copy(scratch.path("run/adapter").join(file), scratch.path("larger").join(file)).unwrap();
    }
    edit(&scratch, "larger/adapter_config.json", |config| config["lora_alpha"] = json!(1000));
    for options in [
        "--adapter @run/adapter --quantization none",
        "--adapter @larger --model llama-nf4 --format nf4",
        "--adapter @larger --base dequantized --format nf4",
    ] {
        assert_near(&export(&scratch, options)["drift"]["change_kept"], &json!(1.0), 0.1);
        fs::remove_dir_all(scratch.path("out")).unwrap();
    }
}

#[test]
fn generation_stops_where_the_template_ends_a_turn() {
    let scratch = Scratch::new();
    copy_fixture(&scratch, "qwen3", "model");
    edit(&scratch, "model/config.json", |config| config["eos_token_id"] = json!(0));
    fs::remove_file(scratch.path("model/generation_config.json")).unwrap();
    export(&scratch, "--model @model");
    assert_eq!(read_json(&scratch.path("out/generation_config.json"))["eos_token_id"], json!([2, 0]));
}

#[test]
fn gguf_files_of_several_types_share_a_folder() {
    let scratch = Scratch::new();
    for options in ["", "--gguf-type bf16", "--gguf-type Q8_0", "--gguf-type q4_k_m", "--adapter-only"] {
        export(&scratch, &format!("{LLAMA} --format gguf {options}"));
    }
    let expected = "Modelfile Modelfile-BF16 Modelfile-Q4_K_M Modelfile-Q8_0 adapter-F16.gguf \
                    model-BF16.gguf model-F16.gguf model-Q4_K_M.gguf model-Q8_0.gguf";
    assert_eq!(names_in(&scratch.path("out")).join(" "), expected);
    let modelfile = fs::read_to_string(scratch.path("out/Modelfile-Q8_0")).unwrap();
    assert!(
        modelfile.starts_with("FROM ./model-Q8_0.gguf\n")
            && modelfile.ends_with("PARAMETER stop \"<|im_end|>\"\n")
    );
    scratch.fail(
        &format!("export {LLAMA} --format gguf --output-dir @out"),
        1,
        "model-F16.gguf is in the way",
    );
}

#[test]
fn what_llama_cpp_would_compute_differently_is_refused_or_warned_of() {
    let scratch = Scratch::new();
    for (options, cause) in [
        ("--model qwen3_moe", "dense layers"),
        ("--model qwen3_5", "different widths"),
        ("--model qwen2 --adapter variants/dora --adapter-only", "DoRA"),
        ("--model qwen2 --adapter variants/tied-tokens --adapter-only", "tied head"),
    ] {
        scratch.fail(&format!("export --format gguf --output-dir @out {options}"), 1, cause);
        assert!(!scratch.path("out").exists());
    }
    assert!(
        scratch
            .succeed("export --format gguf --output-dir @out --model mistral")
            .1
            .contains("only up to 9 tokens")
    );
}

#[test]
fn nothing_is_replaced_and_what_a_killed_export_left_is_cleared() {
    let scratch = Scratch::new();
    copy_fixture(&scratch, "qwen3", "model");
    let before = names_in(&scratch.path("model"));
    for target in ["@model", "@model/config.json"] {
        scratch.fail(&format!("export --model @model --output-dir {target}"), 1, "is in the way");
    }
    assert_eq!(names_in(&scratch.path("model")), before);

    fs::create_dir_all(scratch.path("out/.temper-unfinished/files")).unwrap();
    fs::write(scratch.path("out/.temper-unfinished/files/model.safetensors"), "half").unwrap();
    export(&scratch, "--model @model");
    assert_eq!(names_in(&scratch.path("out")), before);
}

#[test]
fn a_fault_in_the_model_is_named_and_leaves_nothing() {
    let scratch = Scratch::new();
    copy_fixture(&scratch, "qwen3", "model");
    let (path, name) = (scratch.path("model/model.safetensors"), "model.layers.1.mlp.up_proj.weight");
    let (mut file, weight) = (fs::read(&path).unwrap(), tensors(&path).remove(name).unwrap().2);
    let place = file.windows(weight.len()).position(|bytes| bytes == weight).unwrap();
    let fail = |options: &str, cause: &str| {
        scratch.fail(&format!("export --model @model --output-dir @out {options}"), 1, cause);
        assert!(!scratch.path("out").exists());
    };
    for (value, options, cause) in [
        (f32::NAN, ["", "--format nf4"], "holds a NaN"),
        (1e6, ["--dtype f16", "--format gguf"], "has values too large"),
    ] {
        file[place..place + 2].copy_from_slice(&value.to_le_bytes()[2..]);
        fs::write(&path, &file).unwrap();
        options.iter().for_each(|options| fail(options, &format!("`{name}` {cause}")));
    }
    fail("--adapter llama/adapter", "another model");
    for (layers, cause) in [(1, "has no place"), (3, "is missing")] {
        edit(&scratch, "model/config.json", |config| {
            (config["num_hidden_layers"], config["layer_types"]) = (json!(layers), Value::Null);
        });
        fail("", cause);
    }
}

#[test]
fn an_option_that_would_be_ignored_is_refused() {
    let scratch = Scratch::new();
    for (options, cause) in [
        ("--gguf-type q8_0", "needs --format gguf"),
        ("--adapter-only", "needs --format gguf"),
        ("--format gguf --dtype bf16", "--gguf-type sets"),
        ("--format gguf --max-shard-size 1GB", "one file"),
        ("--format gguf --adapter-only --dataset chats.jsonl", "rounds nothing"),
        ("--min-kept 0.9", "runs no model"),
        ("--format gguf --adapter-only --gguf-type q8_0", "not quantised"),
        ("--model llama-nf4 --base original", "no original weights"),
    ] {
        scratch.fail(&format!("export {LLAMA} --output-dir @out {options}"), 2, cause);
    }
    scratch.fail("export --model llama --quantization nf4 --output-dir @out", 2, "--format nf4");
}

#[test]
fn a_model_that_overflows_f16_gets_bf16_in_gguf() {
    let scratch = Scratch::new();
    for (model, kind) in [("granite4", "BF16"), ("llama", "F16")] {
        scratch.succeed(&format!("export --model {model} --format gguf --output-dir @{model}"));
        assert!(scratch.path(&format!("{model}/model-{kind}.gguf")).exists(), "{model}");
    }
    let messages =
        scratch.succeed("export --model granite4 --format gguf --gguf-type f16 --output-dir @asked").1;
    assert!(messages.contains("can overflow") && scratch.path("asked/model-F16.gguf").exists(), "{messages}");
}
