//! Choosing layers, variants of LoRA, and quantisation, from the command line.

mod common;

use common::{Scratch, assert_near, fixtures};
use serde_json::Value;

const DATA: &str = "--dataset chats.jsonl --device cpu --dtype f32";

fn loss(scratch: &Scratch, args: &str) -> Value {
    scratch.json(&format!("eval {DATA} --json {args}"))["loss"].clone()
}

/// Trains for a step into `@out`, and returns what was said.
fn train(scratch: &Scratch, args: &str) -> String {
    scratch.succeed(&format!("train {DATA} --max-steps 1 --lora-r 2 --output-dir @out {args}")).1
}

/// The names and the shapes in a safetensors file, sorted.
fn tensors(bytes: &[u8]) -> Vec<(String, Value)> {
    let length = u64::from_le_bytes(bytes[..8].try_into().unwrap()) as usize;
    let header: serde_json::Map<_, _> = serde_json::from_slice(&bytes[8..8 + length]).unwrap();
    let mut all: Vec<_> = header.into_iter().map(|(name, entry)| (name, entry["shape"].clone())).collect();
    all.retain(|(_, shape)| shape.is_array());
    all.sort_by(|a, b| a.0.cmp(&b.0));
    all
}

#[test]
fn a_new_adapter_has_the_tensors_that_peft_makes_and_changes_nothing() {
    let patterns = r"--lora-target-modules .*\.(0\.mlp\.\w+_proj|[qv]_proj) --use-rslora
        --lora-rank-pattern q_proj=2 layers\.0\.mlp\.up_proj=7";
    for (model, theirs, options) in [
        ("qwen3_5", "qwen3_5/adapter", "--adapter-keys text"),
        ("qwen3_moe", "qwen3_moe/adapter", ""),
        ("qwen3_5_moe", "qwen3_5_moe/adapter", ""),
        (
            "qwen3_5_moe",
            "variants/experts",
            "--lora-target-modules gate_proj --lora-target-parameters experts.down_proj",
        ),
        ("qwen2", "variants/patterns", patterns),
        ("qwen2", "variants/dora", "--use-dora --lora-target-modules q_proj v_proj down_proj"),
        ("qwen2", "variants/tied-tokens", "--lora-target-modules v_proj --trainable-tokens <|im_end|> 1"),
        ("llama", "variants/tokens", "--lora-target-modules v_proj --trainable-tokens 2 1"),
    ] {
        let scratch = Scratch::new();
        train(&scratch, &format!("--model {model} --learning-rate 0 {options}"));
        let plan = scratch.json(&format!("plan {DATA} --lora-r 2 --model {model} {options} --json"));
        let resolved = &common::read_json(&scratch.path("out/training_config.json"))["resolved"];
        assert_eq!(plan["trainable_parameters"], resolved["trainable_parameters"], "{theirs}");
        let expected = std::fs::read(fixtures().join(theirs).join("adapter_model.safetensors")).unwrap();
        assert_eq!(tensors(&scratch.adapter_bytes("out")), tensors(&expected), "{theirs}");
        let base = format!("--model {model}");
        assert_near(&loss(&scratch, &format!("{base} --adapter @out/adapter")), &loss(&scratch, &base), 1e-6);
    }
}

#[test]
fn either_spelling_of_the_keys_is_written_and_read() {
    let losses = [("text", false), ("multimodal", true)].map(|(keys, is_wrapped)| {
        let scratch = Scratch::new();
        train(&scratch, &format!("--model qwen3_5 --learning-rate 0.01 --adapter-keys {keys}"));
        let names = tensors(&scratch.adapter_bytes("out"));
        assert!(names.iter().all(|(name, _)| name.contains(".model.language_model.layers.") == is_wrapped));
        loss(&scratch, "--model qwen3_5 --adapter @out/adapter")
    });
    assert!(losses[0] == losses[1] && losses[0] != loss(&Scratch::new(), "--model qwen3_5"));
}

#[test]
fn int8_on_loading_gives_what_bitsandbytes_stored() {
    let scratch = Scratch::new();
    let [ours, theirs, dense] =
        ["mistral --quantization int8", "mistral-int8", "mistral --quantization none"]
            .map(|model| loss(&scratch, &format!("--model {model}")));
    assert!(ours == theirs && ours != dense, "{ours} {theirs} {dense}");
}

#[test]
fn pickled_weights_and_adapters_load() {
    let [found, expected] = ["mistral-bin", "mistral"]
        .map(|model| loss(&Scratch::new(), &format!("--model {model} --adapter {model}/adapter")));
    assert_eq!(found, expected);
}

#[test]
fn packing_changes_no_loss() {
    for model in ["mistral", "qwen3_5", "qwen3_moe", "qwen3_5_moe"] {
        let scratch = Scratch::new();
        let [packed, plain] = [true, false]
            .map(|packing| loss(&scratch, &format!("--model {model} --max-length 256 --packing {packing}")));
        assert_near(&packed, &plain, 1e-6);
    }
}

#[test]
fn what_cannot_be_done_is_refused_with_its_cause() {
    for (args, code, cause) in [
        ("qwen3_5 --lora-target-modules qkv", 1, "in_proj_qkv, in_proj_z"),
        ("qwen3_moe --lora-target-modules up_proj", 1, "target all of them or none"),
        ("qwen3_moe --lora-dropout 0.1", 1, "with dropout"),
        ("qwen3_5_moe --lora-target-parameters w1", 1, "experts.gate_up_proj"),
        ("qwen3 --lora-target-parameters gate.weight", 1, "only a mixture of experts"),
        ("qwen3 --router-aux-loss-coef 0.1", 2, "not a mixture"),
        ("qwen3 --adapter-keys multimodal", 2, "no multimodal class"),
        ("qwen3 --lora-rank-pattern q_proj", 2, "as in q_proj=8"),
        ("qwen3 --trainable-tokens 300", 2, "below 300"),
        ("qwen3 --trainable-tokens zzzz", 2, "4 tokens, not one"),
        ("qwen3-nf4 --init-lora-weights loftq", 1, "a checkpoint that is not quantised"),
        ("qwen3 --init-lora-weights loftq --quantization none", 1, "loaded as nf4 or int8"),
        ("qwen3 --init-lora-weights loftq --use-dora", 2, "choose one"),
        ("qwen3_5 --adapter qwen3_5_moe/adapter", 1, "made for another model"),
    ] {
        Scratch::new().fail(&format!("train {DATA} --output-dir @out --model {args}"), code, cause);
    }
}
