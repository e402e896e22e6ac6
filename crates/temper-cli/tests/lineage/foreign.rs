//! Adapters that come from the Python stack, or go to it.

use std::fs;

use serde_json::json;

use crate::common::{Scratch, fixtures};
use crate::{TRAIN, tensors};

const TEMPLATE: &str = "{% for turn in messages %}{{ turn.role }}: {{ turn.content }}{{ eos_token }}{% endfor %}\
                        {% if add_generation_prompt %}assistant: {% endif %}";

#[test]
fn an_adapters_own_tokenizer_and_template_are_used() {
    let scratch = Scratch::new();
    let examples = |options: &str| scratch.examples(&format!("{options} --dataset chats.jsonl"));
    // What the adapter was trained with: another template, and another EOS.
    scratch.copy("qwen3", "trained");
    scratch.write("trained/chat_template.jinja", TEMPLATE);
    scratch.edit("trained/tokenizer_config.json", |config| config["eos_token"] = json!("<|endoftext|>"));
    let (usual, own) = (examples("--model qwen3"), examples("--model @trained"));
    let template_only = examples("--model qwen3 --chat-template @trained/chat_template.jinja");
    assert!(own != usual && own != template_only && template_only != usual);

    scratch.copy("qwen3/adapter", "adapter");
    let add = |file: &str| {
        fs::copy(scratch.path("trained").join(file), scratch.path("adapter").join(file)).unwrap()
    };
    add("chat_template.jinja");
    assert_eq!(examples("--adapter @adapter"), template_only);
    add("tokenizer.json");
    add("tokenizer_config.json");
    assert_eq!(examples("--adapter @adapter"), own);
    assert_eq!(examples("--adapter @adapter --inherit false"), usual);
    assert_eq!(
        scratch.eval("--adapter @adapter --dataset chats.jsonl"),
        scratch.eval("--model @trained --adapter qwen3/adapter --dataset chats.jsonl")
    );

    // With no template it takes the base's. Before version 5, transformers kept one in the config.
    fs::remove_file(scratch.path("adapter/chat_template.jinja")).unwrap();
    assert_eq!(examples("--adapter @adapter"), usual);
    scratch.edit("adapter/tokenizer_config.json", |config| config["chat_template"] = json!(TEMPLATE));
    assert_eq!(examples("--adapter @adapter"), own);
}

#[test]
fn unsloths_training_method_says_how_the_base_was_held() {
    let scratch = Scratch::new();
    scratch.copy("qwen3/adapter", "adapter");
    for (method, form) in [("qlora", "nf4"), ("lora", "none")] {
        scratch
            .edit("adapter/adapter_config.json", |config| config["unsloth_training_method"] = json!(method));
        let [found, expected] =
            ["--adapter @adapter".into(), format!("--adapter qwen3/adapter --quantization {form}")].map(
                |options: String| {
                    scratch.succeed(&format!("export {options} --dtype f32 --output-dir @merged"));
                    let merged = fs::read(scratch.path("merged/model.safetensors")).unwrap();
                    fs::remove_dir_all(scratch.path("merged")).unwrap();
                    (scratch.eval(&format!("{options} --dataset chats.jsonl")), merged)
                },
            );
        assert!(found == expected, "{method}");
    }
}

/// PEFT takes the names of the class that loaded the model, and vLLM those with `language_model`. Each passes
/// over any other name without an error.
#[test]
fn a_multimodal_models_adapter_has_each_tensor_under_both_names() {
    let scratch = Scratch::new();
    let train = format!("{TRAIN} --model qwen3_5 --dataset chats.jsonl --lr-scheduler-type constant");
    for (run, options) in
        [("both", ""), ("text", "--adapter-keys text"), ("multimodal", "--adapter-keys multimodal")]
    {
        scratch.succeed(&format!("{train} {options} --output-dir @{run}"));
        scratch.succeed(&format!("{train} {options} --max-steps 2 --output-dir @{run}"));
    }
    let contents = |file: Vec<u8>| -> std::collections::BTreeMap<_, _> {
        tensors(&file).into_iter().map(|(name, place)| (name, file[place].to_vec())).collect()
    };
    let [both, mut expected, multimodal] =
        ["both", "text", "multimodal"].map(|run| contents(scratch.adapter_bytes(run)));
    let pefts = contents(fs::read(fixtures().join("qwen3_5/adapter/adapter_model.safetensors")).unwrap());
    assert!(expected.keys().eq(pefts.keys()));
    expected.extend(multimodal);
    assert!(both == expected && both.len() == 2 * pefts.len());

    let [both, text] = ["both", "text"].map(|run| {
        let plan = scratch.json(&format!("plan --json --device cpu --adapter @{run}/adapter"));
        (
            scratch.eval(&format!("--adapter @{run}/adapter --dataset chats.jsonl")),
            plan["trainable_parameters"].clone(),
        )
    });
    assert_eq!(both, text);

    // Training on from an adapter with one set of names gives both.
    scratch.succeed(&format!("{train} --adapter qwen3_5/adapter --output-dir @next"));
    assert!(contents(scratch.adapter_bytes("next")).keys().eq(expected.keys()));
}
