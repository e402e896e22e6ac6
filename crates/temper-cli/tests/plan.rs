//! Planning, and what training makes of the plan.

mod common;

use common::{Scratch, assert_near};
use serde_json::{Value, json};

/// A plan is printed whether or not it fits, and the exit code tells which.
fn planned(scratch: &Scratch, args: &str) -> Value {
    let output = scratch.run(args);
    let plan: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(output.status.code(), Some(i32::from(!plan["refusal"].is_null())), "{plan}");
    plan
}

/// Qwen2.5-7B's shape.
fn seven_billion(scratch: &Scratch) {
    let config = json!({
        "model_type": "qwen2", "hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28,
        "num_attention_heads": 28, "num_key_value_heads": 4, "vocab_size": 152064,
        "max_position_embeddings": 32768,
    });
    std::fs::write(scratch.path("config.json"), config.to_string()).unwrap();
}

#[test]
fn a_bare_config_is_planned_for_a_card_that_is_not_there() {
    let scratch = Scratch::new();
    seven_billion(&scratch);
    let plan = |more: &str| planned(&scratch, &format!("plan --model @config.json --json {more}"));
    let (large, small) = (plan("--memory 80GiB"), plan("--memory 8GiB --optim paged_adamw_8bit"));
    // PEFT's count for rank 16; and 6.525 billion weights at 4.127 bits, with two bf16 tables.
    assert_eq!(large["trainable_parameters"], 40_370_176);
    assert_near(
        &large["memory"]["weights"],
        &json!(6.525e9 * 4.127 / 8.0 + 2.0 * 2.0 * 152_064.0 * 3584.0),
        1e-3,
    );
    assert!(
        large["gradient_checkpointing"] == false
            && small["gradient_checkpointing"] == true
            && small["refusal"].is_null()
    );

    let longest = small["longest_context"].as_u64().unwrap();
    let at = |length| plan(&format!("--memory 8GiB --optim paged_adamw_8bit --max-length {length}"));
    assert!(at(longest)["refusal"].is_null() && at(longest)["memory"]["optimizer"] == 0);
    assert!(at(longest + 1)["refusal"].as_str().unwrap().contains(&format!("--max-length {longest}")));
    scratch.fail("plan --model @config.json --memory 8", 2, "such as 8GiB");
}

#[test]
fn training_follows_the_plan_and_refuses_what_cannot_fit() {
    let (scratch, options) = (
        Scratch::new(),
        "--device cpu --model qwen3 --dataset chats.jsonl --batch-size 24 --epochs 2 --dtype f32",
    );
    let roomy = scratch.json(&format!("plan {options} --memory 1GiB --json"));
    let short =
        roomy["peak_bytes"].as_u64().unwrap() - roomy["memory"]["activations"].as_u64().unwrap() * 3 / 4;
    let short = short * 32 / 31;
    let tight = scratch.json(&format!("plan {options} --memory {short} --json"));
    assert!(
        roomy["steps"] == 2
            && roomy["gradient_checkpointing"] == false
            && tight["gradient_checkpointing"] == true
    );

    scratch.succeed(&format!("train {options} --memory 1GiB --output-dir @roomy"));
    let (_, err) = scratch.succeed(&format!("train {options} --memory {short} --output-dir @tight"));
    assert!(
        err.contains("recomputation on")
            && err.contains("trainable parameters: 38,912 ")
            && tight["trainable_parameters"] == 38_912,
        "{err}"
    );
    assert_near(
        &scratch.lines("tight/metrics.jsonl")[1]["loss"],
        &scratch.lines("roomy/metrics.jsonl")[1]["loss"],
        1e-5,
    );
    scratch.fail(&format!("train {options} --memory 2MiB --output-dir @none"), 1, "this run needs");
}

#[test]
fn a_long_context_is_refused_with_the_options_that_make_it_fit() {
    let scratch = Scratch::new();
    seven_billion(&scratch);
    let long = "plan --model @config.json --json --memory 8GiB --optim adamw_8bit --max-length 16384";
    let refusal = planned(&scratch, long)["refusal"].as_str().unwrap().to_owned();
    let advice = refusal.split_once("try ").unwrap().1.split_once(" (with which it fits)").unwrap().0;
    assert_eq!(advice, "--offload-embeddings --mlp-chunk-tokens 2048 --offload-activations");
    assert!(scratch.json(&format!("{long} {advice}"))["refusal"].is_null());
    scratch.fail(&format!("{long} {advice} --gradient-checkpointing false"), 2, "needs recomputation");

    let longer = long.replace("16384", "30000");
    let refusal = planned(&scratch, &longer)["refusal"].as_str().unwrap().to_owned();
    let shorter = refusal.split_once("try ").unwrap().1.split_once(" (with which it fits)").unwrap().0;
    assert!(shorter.starts_with(&format!("{} --max-length ", advice.replace("2048", "512"))), "{shorter}");
    assert!(scratch.json(&format!("{longer} {shorter}"))["refusal"].is_null());
}

#[test]
fn every_option_that_a_refusal_suggests_is_enough() {
    let scratch = Scratch::new();
    seven_billion(&scratch);
    let suggestions = |options: &str| {
        let plan = format!("plan --model @config.json --json {options}");
        let refusal = planned(&scratch, &plan)["refusal"].as_str().unwrap().to_owned();
        let remedies = refusal.split_once("try ").unwrap().1.split(", or ");
        let flags = remedies.filter(|remedy| remedy.starts_with("--"));
        let flags: Vec<_> = flags.map(|flags| flags.replace(" (with which it fits)", "")).collect();
        for flags in &flags {
            assert!(scratch.json(&format!("{plan} {flags}"))["refusal"].is_null(), "{options}: {flags}");
        }
        flags.join("\n")
    };
    assert!(suggestions("--memory 8GiB --max-length 16384").contains("--optim paged_adamw_8bit --offload"));
    assert!(suggestions("--memory 12GiB --quantization none").starts_with("--quantization nf4"));
    assert!(suggestions("--memory 10GiB --micro-batch-tokens 16384").contains("--micro-batch-tokens"));
    for method in ["dpo", "grpo", "grpo --max-prompt-length 20000", "sft --micro-batch-tokens 40000"] {
        let flags = suggestions(&format!("--memory 10GiB --max-length 30000 --method {method}"));
        assert!(flags.lines().any(|flags| flags.starts_with("--max-")), "{method}: {flags}");
    }
    let whole = "--optim paged_adamw_8bit --offload-embeddings --mlp-chunk-tokens 512 --offload-activations";
    assert!(suggestions("--memory 6GiB --max-length 4096").lines().any(|flags| flags == whole));
    let sampled =
        |length| format!("--memory 8GiB --method grpo --max-completion-length 20000 --max-length {length}");
    let (short, long) = (suggestions(&sampled(256)), suggestions(&sampled(20000)));
    assert!(short.contains("--max-completion-length") && !short.contains("--max-length"), "{short}");
    assert!(long.contains("--max-completion-length") && long.contains("--max-length"), "{long}");
    // A set that only adds to another is left out.
    assert_eq!(suggestions("--memory 8GiB --max-length 4096").matches("--offload-embeddings").count(), 1);
    // The packed weights alone take 3.1 GiB, and the head 1.
    assert_eq!(suggestions("--memory 4GiB"), "");
}

#[test]
fn the_longest_context_is_at_most_the_models_own() {
    let scratch = Scratch::new();
    seven_billion(&scratch);
    let plan = |memory: &str| scratch.succeed(&format!("plan --model @config.json --memory {memory}")).0;
    assert!(plan("80GiB").contains("longest context that fits: all of the model's 32,768 tokens"));
    assert!(!plan("10GiB").contains("32,768"));
}

#[test]
fn a_thirty_second_of_the_memory_is_left_unused() {
    let scratch = Scratch::new();
    seven_billion(&scratch);
    for gibibytes in [8_u64, 12, 24] {
        let plan = scratch
            .json(&format!("plan --model @config.json --json --memory {gibibytes}GiB --batch-size 16"));
        let unused = (gibibytes << 30) - plan["peak_bytes"].as_u64().unwrap();
        assert!(plan["margin_bytes"] == gibibytes << 25 && unused >= gibibytes << 25, "{plan}");
    }
}

#[test]
fn what_a_quantised_checkpoint_has_left_as_floats_counts_as_floats() {
    let scratch = Scratch::new();
    let plan = |version: &str, skipped: &[&str]| {
        // Qwen3-30B-A3B's shape.
        let config = json!({
            "model_type": "qwen3_moe", "hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 48,
            "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128, "vocab_size": 151936,
            "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768,
            "transformers_version": version,
            "quantization_config": {
                "quant_method": "bitsandbytes", "load_in_4bit": true, "bnb_4bit_use_double_quant": true,
                "llm_int8_skip_modules": skipped,
            },
        });
        std::fs::write(scratch.path("config.json"), config.to_string()).unwrap();
        planned(
            &scratch,
            "plan --model @config.json --json --memory 24GiB --lora-target-modules q_proj v_proj",
        )
    };
    let packed = plan("4.51.0", &["lm_head"]);
    assert!(packed["refusal"].is_null(), "{packed}");
    let weights = |plan: &Value| plan["memory"]["weights"].as_f64().unwrap();
    let each_layer = 128.0 * 3.0 * 2048.0 * 768.0 * (16.0 - 4.127) / 8.0;
    for (version, skipped, layers) in
        [("4.51.0", &["mlp"][..], 48.0), ("5.2.0", &[], 48.0), ("4.51.0", &["model.layers.1.mlp"], 1.0)]
    {
        let found = plan(version, skipped);
        assert_near(&json!(weights(&found) - weights(&packed)), &json!(layers * each_layer), 1e-4);
        let refusal = found["refusal"].as_str().unwrap_or_default();
        assert_eq!(refusal.contains("the unquantised checkpoint"), layers == 48.0, "{found}");
    }
}

#[test]
fn the_delta_rule_takes_more_memory_on_a_card_without_its_chunked_kernels() {
    let scratch = Scratch::new();
    // Qwen3.5-2B's shape.
    let config = json!({
        "model_type": "qwen3_5_text", "hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 24,
        "num_attention_heads": 8, "num_key_value_heads": 2, "vocab_size": 248320, "linear_num_key_heads": 16,
        "linear_num_value_heads": 16, "linear_key_head_dim": 128, "linear_value_head_dim": 128,
    });
    std::fs::write(scratch.path("config.json"), config.to_string()).unwrap();
    let [cpu, chunked, looped] = ["--device cpu", "--dtype bf16", "--dtype f16"].map(|options| {
        let plan = format!("plan --model @config.json --json --memory 80GiB --batch-size 1 {options}");
        scratch.json(&plan)["memory"]["activations"].as_u64().unwrap()
    });
    assert!(cpu < chunked && chunked < looped, "{cpu}, {chunked}, {looped}");
}

#[test]
fn a_plan_refuses_the_options_that_training_would() {
    let (scratch, plan) = (Scratch::new(), "plan --model qwen3/config.json --memory 8GiB");
    scratch.fail(&format!("{plan} --metric-for-best-model reward"), 2, "there is no \"reward\"");
    scratch.succeed(&format!("{plan} --metric-for-best-model reward --method grpo"));
    scratch.fail(&format!("{plan} --lora-target-modules query"), 1, "query");
}

#[test]
fn only_as_many_layers_are_recomputed_as_memory_demands() {
    let scratch = Scratch::new();
    seven_billion(&scratch);
    let recomputed = |more: &str| {
        scratch.json(&format!("plan --model @config.json --json {more}"))["recomputed_layers"]
            .as_u64()
            .unwrap()
    };
    let counts = ["10GiB", "14GiB", "24GiB"].map(|memory| recomputed(&format!("--memory {memory}")));
    assert!(28 > counts[0] && counts[0] > counts[1] && counts[1] > 0 && counts[2] == 0, "{counts:?}");
    assert_eq!(recomputed("--memory 24GiB --gradient-checkpointing true"), 28);
}

#[test]
fn each_adapted_layer_keeps_a_value_for_each_rank_and_token() {
    let scratch = Scratch::new();
    seven_billion(&scratch);
    let activations = |rank| {
        let options = format!("--memory 200GiB --batch-size 1 --max-length 1000 --lora-r {rank}");
        scratch.json(&format!("plan --model @config.json --json {options}"))["memory"]["activations"]
            .as_u64()
            .unwrap()
    };
    assert_eq!(activations(520) - activations(8), 1000 * 28 * 7 * 512 * 2);
}

#[cfg(target_os = "linux")]
#[test]
fn the_plan_keeps_within_the_limit_on_address_space() {
    let scratch = Scratch::new();
    seven_billion(&scratch);
    let script = "ulimit -v 2097152; exec \"$0\" plan --model \"$1\" --device cpu --json";
    let mut shell = std::process::Command::new("sh");
    let output = shell
        .args(["-c", script, env!("CARGO_BIN_EXE_temper")])
        .arg(scratch.path("config.json"))
        .output()
        .unwrap();
    let plan: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert!(
        plan["available_bytes"].as_u64().unwrap() <= 2 << 30 && output.status.code() == Some(1),
        "{plan}"
    );
}
