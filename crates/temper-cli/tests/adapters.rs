//! Adapters on the embedding and the head, whole modules, new tokens and FP8 checkpoints, against PEFT's results.

mod common;

use std::collections::BTreeMap;
use std::path::Path;

use common::{Scratch, assert_near, copy_fixture, edit, fixtures, read_json};
use serde_json::{Value, json};

const DATA: &str = "--dataset chats.jsonl --device cpu --dtype f32 --quantization none";
const NEW: &str = "--add-tokens capital France opposite";

fn cases() -> Vec<Value> {
    let cases = read_json(&fixtures().join("adapters.json"))["cases"].as_array().unwrap().clone();
    assert!(cases.len() >= 14);
    cases
}

fn args(run: &Value) -> String {
    run["args"].as_array().unwrap().iter().map(|word| word.as_str().unwrap()).collect::<Vec<_>>().join(" ")
}

fn loss(scratch: &Scratch, args: &str) -> Value {
    scratch.json(&format!("eval {DATA} --json {args}"))["loss"].clone()
}

/// Each tensor's shape, and its values if they are f32.
fn tensors(path: &Path) -> BTreeMap<String, (Value, Vec<f32>)> {
    let bytes = std::fs::read(path).unwrap();
    let start = 8 + u64::from_le_bytes(bytes[..8].try_into().unwrap()) as usize;
    let header: BTreeMap<String, Value> = serde_json::from_slice(&bytes[8..start]).unwrap();
    let read = |(name, entry): (String, Value)| {
        let [from, to] = [0, 1].map(|end| start + entry["data_offsets"][end].as_u64().unwrap() as usize);
        let own = if entry["dtype"] == "F32" { &bytes[from..to] } else { &[] };
        let values = own.chunks(4).map(|value| f32::from_le_bytes(value.try_into().unwrap())).collect();
        (name, (entry["shape"].clone(), values))
    };
    header.into_iter().filter(|(_, entry)| entry["shape"].is_array()).map(read).collect()
}

fn adapter_tensors(folder: &Path) -> BTreeMap<String, (Value, Vec<f32>)> {
    tensors(&folder.join("adapter_model.safetensors"))
}

#[test]
fn ten_steps_match_and_what_is_saved_goes_on_alike() {
    for case in cases() {
        let scratch = Scratch::new();
        println!("{}", args(&case["train"]));
        scratch.succeed(&format!("train {} --output-dir @out", args(&case["train"])));
        let (found, expected) =
            (scratch.lines("out/metrics.jsonl"), case["train"]["steps"].as_array().unwrap());
        assert_eq!((found.len(), expected.len()), (10, 10));
        for (found, expected) in found.iter().zip(expected) {
            assert_near(&found["loss"], &expected["loss"], 1e-5);
            assert_near(&found["grad_norm"], &expected["grad_norm"], 1e-4);
        }
        // With nothing learnt, an adapter comes back from its own file as PEFT's model.
        scratch.succeed(&format!(
            "train {} --max-steps 1 --learning-rate 0 --output-dir @same",
            args(&case["eval"])
        ));
        assert_near(&loss(&scratch, "--adapter @same/adapter"), &case["eval"]["loss"], 1e-6);
        let halved = scratch.json(&format!("eval {} --dtype bf16 --json", args(&case["eval"])));
        assert_near(&halved["loss"], &case["eval"]["loss"], 5e-3);
    }
}

#[test]
fn a_step_in_bf16_is_near_the_one_in_f32() {
    for case in cases().into_iter().filter(|case| !case["model"].as_str().unwrap().contains("moe")).take(10) {
        let scratch = Scratch::new();
        scratch
            .succeed(&format!("train {} --dtype bf16 --max-steps 1 --output-dir @out", args(&case["train"])));
        assert_near(
            &scratch.lines("out/metrics.jsonl")[0]["grad_norm"],
            &case["train"]["steps"][0]["grad_norm"],
            2e-2,
        );
    }
}

#[test]
fn merged_weights_are_pefts() {
    for case in cases() {
        let (scratch, [model, adapter]) =
            (Scratch::new(), ["model", "adapter"].map(|key| case[key].as_str().unwrap()));
        println!("{model} {adapter}");
        scratch
            .succeed(&format!("export --model {model} --adapter {adapter} --dtype f32 --output-dir @merged"));
        let mut found = tensors(&scratch.path("merged/model.safetensors"));
        let config = read_json(&scratch.path("merged/config.json"));
        let table = found["model.embed_tokens.weight"].clone();
        assert_eq!((&table.0[0], &config["vocab_size"]), (&case["next"]["count"], &case["next"]["count"]));
        assert_eq!(config["tie_word_embeddings"], !found.contains_key("lm_head.weight"));
        assert!(config.get("quantization_config").is_none());
        found.entry("lm_head.weight".into()).or_insert(table);
        for (name, expected) in case["merged"].as_object().unwrap() {
            let digest: f64 =
                found[name].1.iter().zip(0..).map(|(own, at)| f64::from(*own) * f64::from(at).cos()).sum();
            assert!(
                (digest - expected.as_f64().unwrap()).abs() < 1e-5,
                "{name}: {digest}, expected {expected}"
            );
        }
        assert_near(&loss(&scratch, "--model @merged"), &case["eval"]["loss"], 1e-6);
    }
}

#[test]
fn every_other_export_keeps_the_model() {
    for (model, adapter) in [("qwen2", "whole-parts"), ("qwen2", "rows-grown"), ("llama", "whole-grown")] {
        let (scratch, source) = (Scratch::new(), format!("--model {model} --adapter adapters/{adapter}"));
        // An export that runs the model a layer at a time must find the same answers.
        let options = "--format gguf --gguf-type q8_0 --dataset chats.jsonl --json";
        let exported = scratch.json(&format!("export {source} {options} --output-dir @gguf"));
        assert!(exported["drift"]["layer_error"].as_f64().unwrap() < 0.01, "{exported}");
        scratch.succeed(&format!("export {source} --format nf4 --min-kept 0 --output-dir @nf4"));
        assert_near(&loss(&scratch, "--model @nf4"), &loss(&scratch, &source), 0.03);
        scratch.fail(
            &format!("export {source} --format gguf --adapter-only --output-dir @alone"),
            1,
            "merged model",
        );
    }
}

#[test]
fn factors_of_the_tables_are_a_gguf_lora_unless_the_head_is_tied() {
    let (scratch, alone) = (Scratch::new(), "export --format gguf --adapter-only");
    scratch.succeed(&format!("{alone} --model llama --adapter adapters/factors --output-dir @a"));
    scratch.fail(
        &format!("{alone} --model qwen2 --adapter adapters/factors-apart --output-dir @b"),
        1,
        "tied",
    );
}

#[test]
fn a_new_adapter_has_the_tensors_that_peft_makes_and_changes_nothing() {
    for (model, theirs, options) in [
        ("llama", "factors", "embed_tokens lm_head"),
        ("qwen2", "factors-tied", "lm_head --ensure-weight-tying"),
        (
            "qwen2",
            "whole-parts",
            "--lora-modules-to-save lm_head 0.self_attn.k_proj input_layernorm post_attention_layernorm norm",
        ),
        ("qwen2", "whole-tied", "--lora-modules-to-save embed_tokens --ensure-weight-tying"),
        ("llama", "narrowed", "o_proj up_proj --lora-layers-to-transform 1 --lora-exclude-modules o_proj"),
    ] {
        let scratch = Scratch::new();
        let options =
            format!("{DATA} --model {model} --lora-r 2 --lora-target-modules v_proj nowhere {options}");
        scratch.succeed(&format!("train {options} --max-steps 1 --learning-rate 0 --output-dir @out"));
        let [found, expected] =
            [scratch.path("out/adapter"), fixtures().join("adapters").join(theirs)].map(|folder| {
                let own =
                    adapter_tensors(&folder).into_iter().filter(|(name, _)| !name.contains("base_layer"));
                own.map(|(name, (shape, _))| (name, shape)).collect::<Vec<_>>()
            });
        assert_eq!(found, expected, "{theirs}");
        let resolved = &read_json(&scratch.path("out/training_config.json"))["resolved"];
        assert_eq!(
            scratch.json(&format!("plan {options} --json"))["trainable_parameters"],
            resolved["trainable_parameters"]
        );
        assert_near(
            &loss(&scratch, "--adapter @out/adapter"),
            &loss(&scratch, &format!("--model {model}")),
            1e-6,
        );
        let config = read_json(&scratch.path("out/adapter/adapter_config.json"));
        for name in config["target_modules"].as_array().unwrap() {
            let name = format!(".{}.lora_", name.as_str().unwrap());
            assert!(
                found.iter().any(|(own, _)| own.contains(&name)),
                "{name} is listed, and was not trained"
            );
        }
    }
}

#[test]
fn recipes_add_tokens_and_adapt_the_head_beside_all_linear_layers() {
    let axolotl = "base_model: llama\nadapter: lora\nsequence_len: 256\nlora_r: 2\nlora_target_linear: true\n\
                   datasets: [{path: chats.jsonl, type: chat_template}]\n";
    let factory =
        "model_name_or_path: llama\nstage: sft\nfinetuning_type: lora\nlora_rank: 2\nlora_target: all\n";
    let (table, factors) = (64 * 302, 2 * (64 + 300));
    let tokens = "tokens: [capital]\nspecial_tokens: {additional_special_tokens: [France]}";
    for (recipe, more, parameters) in [
        (axolotl, "lora_target_modules: [lm_head]", factors),
        (axolotl, &format!("{tokens}\nlora_modules_to_save: [embed_tokens, lm_head]"), 2 * table),
        (
            factory,
            "add_tokens: capital, France\nresize_vocab: true\nadditional_target: norm,lm_head",
            3 * 64 + table,
        ),
    ] {
        let scratch = Scratch::new();
        let [with, without] = [more, ""].map(|more| {
            std::fs::write(scratch.path("recipe.yaml"), format!("{recipe}{more}")).unwrap();
            let plan = scratch.json("plan --config @recipe.yaml --dataset chats.jsonl --device cpu --json");
            plan["trainable_parameters"].as_u64().unwrap()
        });
        assert_eq!(with - without, parameters, "{more}");
    }
}

#[test]
fn an_earlier_config_that_lists_untouched_tables_still_opens() {
    let scratch = Scratch::new();
    copy_fixture(&scratch, "qwen3/adapter", "old");
    let list = |config: &mut Value| {
        config["target_modules"].as_array_mut().unwrap().extend([json!("embed_tokens"), json!("lm_head")]);
    };
    edit(&scratch, "old/adapter_config.json", list);
    assert_eq!(
        loss(&scratch, "--model qwen3 --adapter @old"),
        loss(&scratch, "--model qwen3 --adapter qwen3/adapter")
    );
}

#[test]
fn new_tokens_start_from_their_pieces_and_later_commands_have_them() {
    let stored = read_json(&fixtures().join("adapters.json"));
    let expected: Vec<Vec<f32>> = serde_json::from_value(stored["new_rows"].clone()).unwrap();
    let theirs = read_json(&fixtures().join("adapters/rows-grown/tokenizer.json"));
    for (options, tensor) in [
        ("", "token_adapter.trainable_tokens_delta"),
        ("--lora-modules-to-save embed_tokens lm_head", "weight"),
    ] {
        let (scratch, train) = (Scratch::new(), format!("train {DATA} --model qwen2 {NEW} {options}"));
        let rows = |run: &str| {
            let all = adapter_tensors(&scratch.path(run).join("adapter"));
            let values = &all[&format!("base_model.model.model.embed_tokens.{tensor}")].1;
            values[values.len() - 3 * 64..].to_vec()
        };
        scratch.succeed(&format!("{train} --max-steps 1 --learning-rate 0 --output-dir @start"));
        assert!(
            rows("start")
                .iter()
                .zip(expected.concat())
                .all(|(found, expected)| (found - expected).abs() < 1e-7)
        );
        let ours = read_json(&scratch.path("start/adapter/tokenizer.json"));
        let listed = |file: &Value| -> Vec<_> {
            file["added_tokens"]
                .as_array()
                .unwrap()
                .iter()
                .map(|own| json!([own["id"], own["content"], own["special"]]))
                .collect()
        };
        assert_eq!(listed(&ours), listed(&theirs));

        let steps = "--learning-rate 0.01 --lr-scheduler-type constant --save-steps 3";
        scratch.succeed(&format!("{train} {steps} --max-steps 6 --output-dir @whole"));
        for last in [3, 6] {
            scratch.succeed(&format!("{train} {steps} --max-steps {last} --output-dir @resumed"));
        }
        assert!(
            scratch.adapter_bytes("whole") == scratch.adapter_bytes("resumed")
                && rows("whole") != rows("start")
        );
        let tokens =
            |source: &str| scratch.json(&format!("eval {DATA} --json {source}"))["num_tokens"].clone();
        let peft = cases().into_iter().find(|case| case["adapter"] == "adapters/rows-grown").unwrap();
        assert_eq!(tokens("--adapter @whole/adapter"), peft["eval"]["num_tokens"]);
        assert_ne!(tokens("--model qwen2"), peft["eval"]["num_tokens"]);
        scratch.succeed(&format!(
            "train {DATA} --adapter @whole/adapter {NEW} --max-steps 1 --output-dir @more"
        ));
        scratch.fail(
            &format!("train {DATA} --adapter @whole/adapter --add-tokens planet --output-dir @no"),
            2,
            "merge it",
        );
    }
}

#[test]
fn spare_rows_are_used_before_any_are_added() {
    let scratch = Scratch::new();
    scratch.succeed("export --model llama --adapter adapters/saved-grown --dtype f32 --output-dir @roomy");
    std::fs::copy(fixtures().join("llama/tokenizer.json"), scratch.path("roomy/tokenizer.json")).unwrap();
    for (tokens, rows) in [("capital France", 303), ("capital France opposite planet", 304)] {
        let train =
            format!("train {DATA} --model @roomy --max-steps 1 --output-dir @{rows} --add-tokens {tokens}");
        scratch.succeed(&train);
        scratch.succeed(&format!("export --adapter @{rows}/adapter --output-dir @merged-{rows}"));
        assert_eq!(read_json(&scratch.path(&format!("merged-{rows}/config.json")))["vocab_size"], rows);
        scratch.fail(
            &format!("export --adapter @{rows}/adapter --format gguf --adapter-only --output-dir @no"),
            1,
            "new tokens",
        );
    }
}

#[test]
fn the_reference_is_the_model_as_it_starts() {
    let choices = [
        "--lora-target-modules v_proj embed_tokens lm_head",
        "--lora-modules-to-save embed_tokens lm_head norm",
        NEW,
    ];
    for choice in choices {
        let scratch = Scratch::new();
        let shared = format!(
            "train {DATA} --model llama {choice} --max-steps 3 --logging-steps 1 --learning-rate 0.01"
        );
        scratch.succeed(&format!("{} --method dpo --output-dir @dpo", shared.replace("chats", "pairs")));
        let steps = scratch.lines("dpo/metrics.jsonl");
        assert_near(&steps[0]["loss"], &json!(std::f64::consts::LN_2), 1e-5);
        assert!((steps[2]["loss"].as_f64().unwrap() - std::f64::consts::LN_2).abs() > 1e-3, "{choice}");
        let grpo =
            "--method grpo --reward regex:^[a-m] --beta 0.1 --max-completion-length 4 --num-generations 2";
        scratch.succeed(&format!("{} {grpo} --output-dir @grpo", shared.replace("chats", "prompts")));
        assert!(scratch.lines("grpo/metrics.jsonl")[0]["kl"].as_f64().unwrap().abs() < 1e-6, "{choice}");
    }
}

#[test]
fn what_cannot_be_done_is_refused_with_its_cause() {
    for (args, code, cause) in [
        ("qwen3 --lora-modules-to-save q_norm", 1, "input_layernorm"),
        ("qwen3 --lora-layers-to-transform 9", 2, "number of this model's layers"),
        ("qwen3 --lora-exclude-modules nowhere", 1, "no linear layer matches"),
        ("qwen3 --lora-target-modules v_proj --lora-exclude-modules v_proj", 1, "no layer is left"),
        ("qwen3 --lora-target-modules lm_head --use-dora", 2, "make those modules to save"),
        ("qwen3 --lora-target-modules lm_head --add-tokens capital", 1, "single tokens' rows"),
        ("qwen3 --lora-modules-to-save lm_head --add-tokens capital", 1, "tied"),
        ("llama --lora-modules-to-save lm_head --ensure-weight-tying", 2, "a tied head"),
        ("qwen3 --add-tokens café", 2, "would decode"),
    ] {
        Scratch::new().fail(&format!("train {DATA} --output-dir @out --model {args}"), code, cause);
    }
    let scratch = Scratch::new();
    copy_fixture(&scratch, "adapters/rows-grown", "gap");
    edit(&scratch, "gap/adapter_config.json", |config| {
        config["trainable_token_indices"][2] = json!(4_000_000_000u32)
    });
    scratch.fail(
        &format!("eval {DATA} --model qwen2 --adapter @gap --inherit false"),
        1,
        "lacks some of the new ones",
    );
    copy_fixture(&scratch, "fp8/rows", "int");
    edit(&scratch, "int/config.json", |config| {
        config["quantization_config"]["format"] = json!("pack-quantized")
    });
    scratch.fail(
        &format!("eval {DATA} --model @int"),
        1,
        "`quantization_config.format` is \"pack-quantized\"",
    );
    copy_fixture(&scratch, "fp8/ragged", "other");
    edit(&scratch, "other/config.json", |config| {
        config["quantization_config"]["weight_block_size"] = json!([8, 8])
    });
    scratch.fail(&format!("eval {DATA} --model @other"), 1, "which does not fit");
}
