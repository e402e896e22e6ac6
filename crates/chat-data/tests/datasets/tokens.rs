//! The ids of plain text, against the `tokenizers` library on its own.

use std::fs;

use chat_data::{ChatTokenizer, TemplateOptions};
use rand::prelude::*;
use serde_json::{Value, json};

use crate::support::{Bench, fixture};

const QWEN2_WORDS: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

fn fixture_tokenizer() -> Value {
    serde_json::from_slice(&fs::read(fixture("model/tokenizer.json")).unwrap()).unwrap()
}

fn split_by(words: &str) -> Value {
    json!({"type": "Sequence", "pretokenizers": [
        {"type": "Split", "pattern": {"Regex": words}, "behavior": "Isolated", "invert": false},
        {"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false},
    ]})
}

fn load(bench: &Bench, file: &Value) -> ChatTokenizer {
    let path = bench.write("model/tokenizer.json", file.to_string());
    ChatTokenizer::load(path.parent().unwrap(), &TemplateOptions::default()).unwrap()
}

#[test]
fn remembering_words_changes_no_id() {
    let changes = [
        vec![],
        vec![("/pre_tokenizer", split_by(QWEN2_WORDS)), ("/normalizer", json!({"type": "NFC"}))],
        vec![("/pre_tokenizer", split_by(&QWEN2_WORDS.replace(r"|\p{N}|", r"|\p{N}{1,3}|")))],
        // With each of these a word's tokens depend on its neighbours.
        vec![("/pre_tokenizer", split_by(r"\S+ ?"))],
        vec![("/pre_tokenizer/add_prefix_space", json!(true))],
        vec![("/added_tokens/3/rstrip", json!(true))],
        vec![("/added_tokens/3/lstrip", json!(true))],
        vec![("/added_tokens/5/content", json!("a user"))],
        vec![("/normalizer", json!({"type": "Strip", "strip_left": true, "strip_right": false}))],
    ];
    let pieces = [
        " ",
        " ",
        "  ",
        "\n",
        "\n\n",
        "\r\n",
        "\t",
        "\u{a0}",
        "\u{3000}",
        "\u{1f}",
        "\u{85}",
        "a",
        "user",
        "assistant",
        "'s",
        "'",
        "12",
        "3456",
        ".",
        "!",
        "e",
        "\u{301}",
        "語",
        "🌍",
        "<|im_end|>",
        "<|im_",
        "<think>",
        "</think>",
    ];
    let (bench, mut rng) = (Bench::new(), StdRng::seed_from_u64(3));
    for change in changes {
        let mut file = fixture_tokenizer();
        change.iter().for_each(|(place, value)| *file.pointer_mut(place).unwrap() = value.clone());
        let (ours, theirs) =
            (load(&bench, &file), tokenizers::Tokenizer::from_bytes(file.to_string()).unwrap());
        for _ in 0..1000 {
            let text: String =
                (0..rng.random_range(0..12)).map(|_| *pieces.choose(&mut rng).unwrap()).collect();
            let expected = theirs.encode(text.as_str(), true).unwrap();
            assert_eq!(ours.encode(&text).unwrap(), expected.get_ids(), "{text:?} with {change:?}");
        }
    }
}

#[test]
fn the_tokenizer_s_class_overrules_its_file_as_in_transformers() {
    let bench = Bench::new();
    let expected = bench.tokenizer.encode("user").unwrap();
    let mut file = fixture_tokenizer();
    file["pre_tokenizer"] = split_by(".");
    file["truncation"] =
        json!({"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0});
    assert_eq!((expected.len(), load(&bench, &file).encode("user").unwrap().len()), (2, 5));
    bench.write("model/tokenizer_config.json", r#"{"tokenizer_class": "GPT2Tokenizer"}"#);
    assert_eq!(load(&bench, &file).encode("user").unwrap(), expected);
}

#[test]
fn a_long_text_without_spaces_keeps_its_ids_or_is_refused() {
    let (bench, mut rng) = (Bench::new(), StdRng::seed_from_u64(5));
    let pieces = ["語", "。", "，", "\n", "\n", "user", "1", "'s", "\u{301}", "!", "<think>"];
    let text: String = (0..12_000).map(|_| *pieces.choose(&mut rng).unwrap()).collect();
    let mut file = fixture_tokenizer();
    for words in [file["pre_tokenizer"].clone(), split_by(QWEN2_WORDS)] {
        file["pre_tokenizer"] = words;
        let theirs = tokenizers::Tokenizer::from_bytes(file.to_string()).unwrap();
        assert_eq!(
            load(&bench, &file).encode(&text).unwrap(),
            theirs.encode(text.as_str(), true).unwrap().get_ids()
        );
    }
    let refusal = bench.tokenizer.encode(&"x".repeat(5 << 20)).unwrap_err().to_string();
    assert!(refusal.contains("more than 4 MiB"), "{refusal}");
}

#[test]
fn tokens_that_only_the_config_lists_follow_the_vocabulary() {
    let (bench, file) = (Bench::new(), fixture_tokenizer());
    let next = tokenizers::Tokenizer::from_bytes(file.to_string()).unwrap().get_vocab_size(true) as u32;
    for key in ["additional_special_tokens", "extra_special_tokens"] {
        bench.write(
            "model/tokenizer_config.json",
            json!({key: ["<z>", "<|im_end|>", {"content": "<a>"}]}).to_string(),
        );
        assert_eq!(load(&bench, &file).encode("<a><z>").unwrap()[1..], [next + 1, next]);
    }
}

#[test]
fn a_mistral_model_keeps_its_tokenizer_s_file_also_once_saved() {
    let (bench, mut file) = (Bench::new(), fixture_tokenizer());
    file["pre_tokenizer"] = split_by(".");
    let expected = load(&bench, &file).encode("user").unwrap();
    bench.write("model/tokenizer_config.json", r#"{"tokenizer_class": "GPT2Tokenizer"}"#);
    bench.write("model/config.json", r#"{"model_type": "mistral"}"#);
    let (tokenizer, adapter) = (load(&bench, &file), bench.folder.path().join("adapter"));
    tokenizer.save(&adapter).unwrap();
    for tokenizer in [tokenizer, ChatTokenizer::load(adapter, &TemplateOptions::default()).unwrap()] {
        assert_eq!(tokenizer.encode("user").unwrap(), expected);
    }
}
