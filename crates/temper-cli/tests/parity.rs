//! The program against results that transformers, PEFT, bitsandbytes and TRL gave for the same options.
//!
//! Each tolerance is relative, and under ten times the largest error that any instruction set gives its cases.

mod common;

use common::{Scratch, assert_near, compact_families, fixtures, read_json};
use serde_json::Value;
use trainer::{DeviceChoice, Message, ModelOptions, Precision, Prompt, Quantization, Sampling, Trainer};

fn cases() -> Vec<Value> {
    let shared = ["expected.json", "families.json"].map(|file| fixtures().join(file));
    let files = shared
        .into_iter()
        .chain(compact_families().into_iter().map(|name| fixtures().join(name).join("cases.json")));
    files.flat_map(|file| read_json(&file)["cases"].as_array().unwrap().clone()).collect()
}

fn args(run: &Value) -> String {
    run["args"].as_array().unwrap().iter().map(|word| word.as_str().unwrap()).collect::<Vec<_>>().join(" ")
}

/// A random hybrid magnifies rounding, as much in the Python stack as here, so its steps are the peer's in f64.
fn is_hybrid(case: &Value) -> bool {
    case["model"].as_str().unwrap().starts_with("qwen3_5")
}

#[test]
fn ten_steps_match() {
    for case in cases() {
        let scratch = Scratch::new();
        println!("{}", args(&case["train"]));
        scratch.succeed(&format!("train {} --output-dir @out", args(&case["train"])));
        let (found, expected) =
            (scratch.lines("out/metrics.jsonl"), case["train"]["steps"].as_array().unwrap());
        assert_eq!((found.len(), expected.len()), (10, 10));
        let [loss, grad_norm] = match case["model"].as_str() {
            _ if is_hybrid(&case) => [5e-6, 1e-3],
            // Its twelve random branches are each as large as the stream, and magnify rounding too.
            Some("gemma4") => [5e-6, 1e-4],
            _ => [1e-6, 5e-6],
        };
        for (found, expected) in found.iter().zip(expected) {
            for (name, tolerance) in [
                ("loss", loss),
                ("grad_norm", grad_norm),
                ("learning_rate", 2e-15),
                ("num_tokens", 0.0),
                ("step", 0.0),
            ] {
                assert_near(&found[name], &expected[name], tolerance);
            }
        }
    }
}

#[test]
fn evaluation_matches() {
    for case in cases() {
        let (scratch, expected) = (Scratch::new(), &case["eval"]);
        let tolerances = if is_hybrid(&case) { [5e-7, 5e-3] } else { [2e-7, 2e-3] };
        for (dtype, tolerance) in ["f32", "bf16"].into_iter().zip(tolerances) {
            let found = scratch.json(&format!("eval {} --dtype {dtype} --json", args(expected)));
            println!("{} in {dtype}", args(expected));
            assert_near(&found["loss"], &expected["loss"], tolerance);
            assert_eq!(found["num_tokens"], expected["num_tokens"]);
        }
    }
}

#[test]
fn greedy_generation_matches() {
    let dense: Vec<_> = cases().into_iter().filter(|case| case["greedy"].is_object()).collect();
    assert!(dense.len() >= 3);
    for case in dense {
        let (folder, greedy) = (fixtures().join(case["model"].as_str().unwrap()), &case["greedy"]);
        let mut options = ModelOptions::new(folder.to_str().unwrap());
        (options.adapter, options.device) = (Some(folder.join("adapter")), DeviceChoice::Cpu);
        (options.quantization, options.dtype) = (Some(Quantization::None), Some(Precision::F32));
        let trainer = Trainer::load(&options, |_| {}).unwrap();
        let prompt =
            trainer.tokenizer().prompt(&[Message::user(greedy["prompt"].as_str().unwrap())]).unwrap();
        assert_eq!(Value::from(prompt.clone()), greedy["prompt_ids"]);

        let mut sampling = Sampling::default();
        sampling.max_completion_length = greedy["new_ids"].as_array().unwrap().len();
        let completions = trainer.sample(&[Prompt::new(prompt, 0)], &sampling).unwrap();
        assert_eq!(Value::from(completions[0][0].tokens.clone()), greedy["new_ids"]);
    }
}
