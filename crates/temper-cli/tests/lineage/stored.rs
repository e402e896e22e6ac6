//! Runs that the release at a207238 stored.
//!
//! Each folder of `stored-runs` is a whole run of six steps, made by that program with the options below.
//! Its checkpoint of step 3 is kept, and its result is what a resumed run must arrive at.

use std::fs;

use serde_json::Value;

use crate::common::{Scratch, assert_near, fixtures};
use crate::{HUB_MODEL, tensors};

const COMMON: &str =
    "train --device cpu --dtype f32 --quantization none --max-steps 6 --save-steps 3 --lr 5e-3";
const NEW: &str = "--lora-r 1 --lora-target-modules v_proj";
const SFT: &str = "--dataset chats.jsonl --batch-size 4 --eval-split 5 --seed 7 --system-prompt Answer.";
const DPO: &str = "--method dpo --adapter stored-runs/sft/adapter --dataset stored-runs/pairs.jsonl \
                   --batch-size 4 --eval-split 0.25";
const GRPO: &str = "--method grpo --dataset prompts.jsonl --reward regex:^[a-m] --max-completion-length 6 \
                    --num-generations 4 --num-iterations 2 --beta 0.1";

/// The run as it was when it had saved step 3.
fn interrupted(run: &str) -> Scratch {
    let scratch = Scratch::new();
    scratch.publish(1);
    scratch.copy(&format!("stored-runs/{run}"), "run");
    scratch.copy(&format!("stored-runs/{run}"), "whole");
    fs::remove_dir_all(scratch.path("run/adapter")).unwrap();
    fs::remove_file(scratch.path("run/run_metrics.json")).unwrap();
    scratch
}

fn factors(file: &[u8]) -> Vec<f32> {
    let bytes = tensors(file).into_iter().flat_map(|(_, place)| file[place].as_chunks().0);
    bytes.map(|bytes| f32::from_le_bytes(*bytes)).collect()
}

fn assert_resumes(scratch: &Scratch, options: &str) {
    let command = format!("{COMMON} {options} --output-dir @run");
    let (_, err) = scratch.succeed(&command);
    assert!(err.contains("resuming after step 3"), "{err}");
    let [found, expected] = ["run", "whole"].map(|run| factors(&scratch.adapter_bytes(run)));
    assert_eq!(found.len(), expected.len());
    // A step moves a factor by about 2e-3.
    let furthest = found.iter().zip(&expected).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max);
    assert!(furthest < 1e-5, "{furthest}");

    let [found, expected] = ["run", "whole"].map(|run| scratch.read(&format!("{run}/run_metrics.json")));
    assert_eq!(found["num_tokens"], expected["num_tokens"]);
    assert_eq!(found["evaluation"]["num_tokens"], expected["evaluation"]["num_tokens"]);
    if !expected["evaluation"].is_null() {
        assert_near(&found["evaluation"]["loss"], &expected["evaluation"]["loss"], 1e-5);
    }
    let steps = |run: &str| -> Vec<Value> {
        scratch.lines(&format!("{run}/metrics.jsonl")).iter().map(|line| line["step"].clone()).collect()
    };
    assert_eq!(steps("run"), steps("whole"));

    // The files are now this release's, and the run is still the same one.
    assert!(scratch.succeed(&format!("{command} --max-steps 7")).1.contains("resuming after step 6"));
    assert!(
        scratch.succeed(&format!("{COMMON} {options} --output-dir @whole")).1.contains("already finished")
    );
}

#[test]
fn sft_resumes_at_its_commit_although_main_has_moved() {
    let scratch = interrupted("sft");
    scratch.tune(&scratch.publish(2));
    assert_resumes(&scratch, &format!("--model {HUB_MODEL} {NEW} {SFT}"));
}

#[test]
fn dpo_resumes_on_its_own_split_and_without_the_system_prompt_that_it_never_had() {
    assert_resumes(&interrupted("dpo"), DPO);
}

#[test]
fn grpo_resumes_between_the_updates_of_a_rollout() {
    assert_resumes(&interrupted("grpo"), &format!("--model {HUB_MODEL} {NEW} {GRPO}"));
}

#[test]
fn a_run_resumes_on_files_that_are_read_differently_now_unless_they_were_touched() {
    let (scratch, options) = (interrupted("sft"), format!("--model {HUB_MODEL} {NEW} {SFT}"));
    scratch.edit("run/training_config.json", |run| run["resolved"]["train_data_hash"] = "misread".into());
    let settings = fs::File::options().write(true).open(scratch.path("run/training_config.json")).unwrap();
    settings.set_modified(std::time::UNIX_EPOCH).unwrap();
    scratch.fail(&format!("{COMMON} {options} --output-dir @run"), 1, "the training data has changed");
    settings.set_modified(std::time::SystemTime::now()).unwrap();
    assert_resumes(&scratch, &options);
}

#[test]
fn a_base_that_has_no_fingerprint_is_known_by_its_name_or_on_the_users_word() {
    let (scratch, options) = (interrupted("sft"), format!("--model qwen3 {NEW} {SFT}"));
    scratch.fail(&format!("{COMMON} {options} --output-dir @run"), 1, "only moved, add --allow-other-base");
    assert_resumes(&scratch, &format!("{options} --allow-other-base"));

    let (scratch, folder) = (interrupted("sft"), fixtures().join("qwen3").canonicalize().unwrap());
    for run in ["run", "whole"] {
        scratch.edit(&format!("{run}/training_config.json"), |run| run["model"] = folder.to_str().into());
    }
    assert_resumes(&scratch, &options);
}

#[test]
fn an_adapter_is_evaluated_on_the_split_of_the_run_that_it_lies_in() {
    let scratch = interrupted("sft");
    let found = scratch.eval("--dtype f32 --adapter @whole/adapter --dataset chats.jsonl --eval-split 5");
    assert_near(&found["loss"], &scratch.read("whole/run_metrics.json")["evaluation"]["loss"], 1e-5);
}

#[test]
fn an_adapter_is_evaluated_on_its_own_split_of_rows_that_share_prompts() {
    let scratch = interrupted("dpo");
    scratch.copy("stored-runs/dpo/adapter", "moved");
    let expected = &scratch.read("whole/run_metrics.json")["evaluation"];
    let data = "--dtype f32 --method dpo --dataset stored-runs/pairs.jsonl --eval-split 0.25 --inherit false";
    for adapter in ["whole/adapter", "moved"] {
        let found = scratch.eval(&format!("--adapter @{adapter} {data}"));
        assert_eq!(found["num_tokens"], expected["num_tokens"]);
    }
    let lines = |more: &str| {
        let args = "data --json --show eval --model qwen3 --method dpo --dataset stored-runs/pairs.jsonl";
        scratch.succeed(&format!("{args} --eval-split 0.25 {more}")).0
    };
    assert_ne!(lines(""), lines("--legacy-rows"));
}
