//! `doctor`, `bench` and the choice of device, as far as they need no GPU. `cargo xtask gpu-check` has the rest.

mod common;

use common::{Scratch, assert_near};
use serde_json::Value;

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap()
}

#[test]
fn doctor_checks_every_kernel() {
    let found = Scratch::new().json("doctor --device cpu --quick --json");
    let kernels = found["kernels"].as_array().unwrap();
    for name in ["project", "attend_backward", "adamw", "nf4_decode"] {
        assert!(kernels.iter().any(|kernel| kernel["name"] == name), "{name}");
    }
    assert!(kernels.iter().all(|kernel| number(&kernel["error"]) <= number(&kernel["tolerance"])), "{found}");
}

#[test]
fn a_card_that_is_not_there_is_an_error() {
    let scratch = Scratch::new();
    scratch.fail("doctor --device cuda:99", 1, "--device cuda:99: ");
    scratch.fail("eval --device cuda:99 --model qwen3 --dataset chats.jsonl", 1, "--device cpu needs no GPU");
}

#[test]
fn a_bare_config_is_benchmarked_as_its_model_is() {
    let (scratch, options) =
        (Scratch::new(), "--device cpu --max-length 24 --batch-size 2 --max-steps 2 --json");
    let [real, random] =
        ["qwen2", "qwen2/config.json"].map(|model| scratch.json(&format!("bench --model {model} {options}")));
    assert_eq!((&real["random_weights"], &random["random_weights"]), (&false.into(), &true.into()));
    assert_eq!((&real["parameters"], &random["tokens_per_step"]), (&random["parameters"], &48.into()));
    // Small random weights find each token about as likely as any other.
    let config: Value =
        serde_json::from_str(include_str!("../../test-support/fixtures/qwen2/config.json")).unwrap();
    let steps = random["steps"].as_array().unwrap();
    assert_eq!(steps.len(), 3);
    assert_near(&steps[0]["loss"], &number(&config["vocab_size"]).ln().into(), 2e-2);
    let kernels = random["kernels"].as_array().unwrap();
    // One call for each of the fixture's two layers.
    assert!(
        kernels.iter().any(|kernel| kernel["name"] == "attend_backward" && kernel["calls"] == 2),
        "{random}"
    );

    let (_, messages) = scratch.succeed(&format!("bench --model qwen2 --dataset chats.jsonl {options}"));
    assert!(
        messages.contains("--dataset has no effect") && messages.matches("no effect").count() == 1,
        "{messages}"
    );
}

#[test]
fn each_method_is_benchmarked_with_its_own_passes() {
    let grpo = "grpo --num-generations 2 --max-prompt-length 5 --max-completion-length 3 --optim adamw_8bit";
    // For two layers: DPO's reference and policy; GRPO's three tokens and its policy.
    for (method, tokens, attention_calls) in [("dpo --max-length 24", 96, 4), (grpo, 16, 8)] {
        let found = Scratch::new().json(&format!("bench --device cpu --model qwen2 --batch-size 2 --max-steps 1 --gradient-checkpointing false --json --method {method}"));
        let attend =
            found["kernels"].as_array().unwrap().iter().find(|kernel| kernel["name"] == "attend").unwrap();
        assert!(found["tokens_per_step"] == tokens && attend["calls"] == attention_calls, "{found}");
        assert_eq!(found["generated_per_s"].is_number(), method == grpo);
    }
}

#[test]
fn generation_is_benchmarked_for_each_number_of_sequences() {
    let options = "--device cpu --model qwen2/config.json --max-steps 2 --max-completion-length 3 --json";
    let found = Scratch::new().json(&format!("bench {options} --generate 1 5"));
    let batches = found["batches"].as_array().unwrap();
    assert_eq!(batches.iter().map(|batch| batch["sequences"].as_u64().unwrap()).collect::<Vec<_>>(), [1, 5]);
    for rates in batches.iter().map(|batch| batch["tokens_per_s"].as_array().unwrap()) {
        assert!(rates.len() == 2 && rates.iter().all(|rate| rate.as_f64() > Some(0.0)), "{found}");
    }
}

#[test]
fn loss_scaling_leaves_no_trace_in_the_metrics() {
    let scratch = Scratch::new();
    let [half, single] = ["f16", "f32"].map(|dtype| {
        let options = "--device cpu --model qwen3 --dataset chats.jsonl --max-steps 4 --learning-rate 1e-3";
        scratch.succeed(&format!("train {options} --dtype {dtype} --output-dir @{dtype}"));
        scratch.lines(&format!("{dtype}/metrics.jsonl"))
    });
    assert_eq!(half.len(), 4);
    for (half, single) in half.iter().zip(&single) {
        assert_near(&half["loss"], &single["loss"], 5e-3);
        assert_near(&half["grad_norm"], &single["grad_norm"], 5e-3);
    }
}

#[test]
fn a_smoke_benchmark_takes_one_step_on_the_instruction_set_that_is_named() {
    let scratch = Scratch::new();
    let run = |name: &str| {
        let mut command = scratch.command("bench --device cpu --model qwen2 --max-length 16 --smoke --json");
        command.env("TEMPER_CPU", name).output().unwrap()
    };
    let found: serde_json::Value = serde_json::from_slice(&run("portable").stdout).unwrap();
    assert!(found["device"].as_str().unwrap().starts_with("cpu (portable,"), "{found}");
    assert_eq!(found["step_s"], serde_json::json!([found["first_step_s"]]));
    assert!(found["matmuls"] == serde_json::json!([]) && found["share_of_peak"].is_null(), "{found}");
    let refused = run("mmx");
    assert!(
        refused.status.code() == Some(2) && String::from_utf8_lossy(&refused.stderr).contains("portable")
    );
}
