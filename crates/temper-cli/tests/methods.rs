//! The methods beyond SFT: against TRL's results for the same options, and under faults.

mod common;
#[path = "methods/distill.rs"]
mod distill;

use common::{Scratch, assert_near, fixtures};
use serde_json::Value;

const DPO: &str = "--method dpo --device cpu --model qwen3 --dataset pairs.jsonl";
const GRPO: &str = "--method grpo --device cpu --model qwen3 --dataset prompts.jsonl --num-generations 4 --max-completion-length 8";

/// Runs each of TRL's cases with `more` options, which must not change the result. Each limit is under
/// ten times the largest error that any instruction set gives.
fn assert_matches_trl(method: &str, more: &str) {
    let expected: Value =
        serde_json::from_slice(&std::fs::read(fixtures().join("methods.json")).unwrap()).unwrap();
    for case in expected[method].as_array().unwrap() {
        let scratch = Scratch::new();
        scratch.succeed(&format!("train {} {more} --output-dir @out", case["args"].as_str().unwrap()));
        let (found, steps) = (scratch.lines("out/metrics.jsonl"), case["steps"].as_array().unwrap());
        assert!(
            found.len() == steps.len() && steps.iter().all(|step| step["grad_norm"].as_f64().unwrap() > 0.0)
        );
        for (found, expected) in found.iter().zip(steps) {
            // TRL's rewards are differences of f32 sums of this size, and carry those sums' rounding.
            let summed = expected["logps/rejected"].as_f64().unwrap_or(0.0).abs();
            for (name, expected) in expected.as_object().unwrap() {
                let (found, expected) = (found[name].as_f64().unwrap(), expected.as_f64().unwrap());
                // GRPO's loss is a sum that nearly cancels.
                let size = expected.abs().max(0.1);
                let relative = if method.starts_with("grpo") { 5e-6 } else { 1e-5 };
                let limit = match name.as_str() {
                    "grad_norm" => relative * expected,
                    "loss" => relative * size,
                    "kl" if method == "kto" => 5e-7 * summed,
                    "kl" => 1e-4 * size,
                    "rewards/margins" | "rewards/chosen" | "log_odds_ratio" | "log_odds_chosen" => {
                        5e-7 * summed
                    }
                    _ => 5e-7 * size,
                };
                assert!(
                    (found - expected).abs() <= limit,
                    "{name}: {found}, expected {expected}; {}",
                    case["args"]
                );
            }
        }
    }
}

#[test]
fn an_evaluation_takes_the_method_s_settings_from_the_adapter_but_no_command() {
    for (method, settings, other) in [
        (DPO, "--beta 0.7 --loss-type ipo", "--beta 0.1"),
        (GRPO, "--reward regex:^[a-m]", "--reward length"),
    ] {
        let scratch = Scratch::new();
        scratch.succeed(&format!("train {method} {settings} --lr 5e-3 --max-steps 2 --output-dir @out"));
        std::fs::rename(scratch.path("out/adapter"), scratch.path("moved")).unwrap();
        let loss = |more: &str| {
            scratch.json(&format!("eval {method} --adapter @moved --json {more}"))["loss"].clone()
        };
        let inherited = loss("");
        assert_eq!(inherited, loss(&format!("{settings} --inherit false")));
        assert!(inherited != loss("--inherit false") && inherited != loss(other), "{method}");

        common::edit(&scratch, "moved/temper.json", |record| {
            for name in ["reward-command", "reward_command"] {
                record["objective"]["options"][name] = serde_json::json!(["false"]);
            }
        });
        assert_eq!(loss(""), inherited);
    }
}

#[test]
fn ten_dpo_steps_match_trl_however_they_are_split() {
    assert_matches_trl("dpo", "");
    assert_matches_trl("dpo", "--micro-batch-tokens 150");
}

#[test]
fn ten_steps_of_simpo_kto_and_orpo_match_trl_however_they_are_split() {
    for method in ["simpo", "kto", "orpo"] {
        assert_matches_trl(method, "");
        assert_matches_trl(method, "--micro-batch-tokens 150");
    }
}

#[test]
fn kto_and_orpo_learn_to_prefer_the_chosen_answers() {
    for (method, metric) in [("kto", "rewards/margins"), ("orpo --beta 3", "log_odds_chosen")] {
        let (scratch, options) = (Scratch::new(), format!("{DPO} --method {method}"));
        scratch.succeed(&format!("train {options} --lr 2e-3 --epochs 6 --output-dir @out"));
        let [before, after] =
            ["", "--adapter @out/adapter"].map(|it| scratch.json(&format!("eval {options} {it} --json")));
        assert!(
            after["loss"].as_f64() < before["loss"].as_f64()
                && after[metric].as_f64() > before[metric].as_f64()
        );
        let pairs = scratch.json(&format!("eval {DPO} --adapter @out/adapter --json"));
        assert!(pairs["rewards/accuracies"].as_f64().unwrap() > 0.7, "{method}: {pairs}");
    }
}

#[test]
fn grpo_updates_match_trl_however_they_are_split() {
    assert_matches_trl("grpo", "");
    assert_matches_trl("grpo", "--micro-batch-tokens 120");
}

#[test]
fn grpo_trains_on_a_mixtures_router_loss_as_trl_does() {
    assert_matches_trl("grpo_mixture", "");

    // With no signal from the rewards, it is all of the loss, however many passes a step takes.
    let (scratch, options) = (Scratch::new(), "--model qwen3_moe --reward format --router-aux-loss-coef 0.5");
    scratch
        .succeed(&format!("train {GRPO} {options} --micro-batch-tokens 1 --max-steps 1 --output-dir @out"));
    let line = &scratch.lines("out/metrics.jsonl")[0];
    assert_near(&line["loss"], &(0.5 * line["aux_loss"].as_f64().unwrap()).into(), 1e-9);
    assert!(line["grad_norm"].as_f64().unwrap() > 0.0);
}

#[test]
fn dpos_cross_entropy_term_survives_a_split() {
    let scratch = Scratch::new();
    let first_step = |name: &str, more: &str| {
        scratch.succeed(&format!(
            "train {DPO} --dtype f32 --sft-weight 1 --max-steps 1 --output-dir @{name} {more}"
        ));
        scratch.lines(&format!("{name}/metrics.jsonl")).remove(0)
    };
    let (whole, split) = (first_step("whole", ""), first_step("split", "--micro-batch-tokens 1"));
    assert!(whole["loss"].as_f64().unwrap() > 5.0);
    ["loss", "grad_norm"].iter().for_each(|name| assert_near(&split[name], &whole[name], 1e-5));
}

#[test]
fn dpo_learns_its_pairs() {
    let scratch = Scratch::new();
    scratch.succeed(&format!("train {DPO} --lr 2e-3 --epochs 4 --lora-dropout 0.5 --output-dir @out"));
    // With dropout off, the policy starts exactly at its reference.
    assert_near(&scratch.lines("out/metrics.jsonl")[0]["loss"], &2f64.ln().into(), 1e-9);
    assert!(
        scratch.json(&format!("eval {DPO} --adapter @out/adapter --json"))["rewards/accuracies"]
            .as_f64()
            .unwrap()
            > 0.9
    );
}

#[test]
fn grpo_raises_its_reward() {
    let (scratch, options) =
        (Scratch::new(), format!("{GRPO} --reward regex:^[a-z] --max-completion-length 2"));
    scratch.succeed(&format!("train {options} --lr 5e-3 --max-steps 25 --batch-size 32 --output-dir @out"));
    let reward =
        |adapter| scratch.json(&format!("eval {options} {adapter} --json"))["reward"].as_f64().unwrap();
    assert!(reward("--adapter @out/adapter") > reward("") + 0.4);
    assert_eq!(scratch.lines("out/completions.jsonl").len(), 25 * 32);
}

#[test]
fn groups_without_signal_change_nothing_and_are_pointed_out() {
    let scratch = Scratch::new();
    let (_, err) = scratch
        .succeed(&format!("train {GRPO} --reward format --batch-size 6 --max-steps 3 --output-dir @out"));
    for said in
        ["batch size is 8, not 6", "all rewards are equal", "most completions are cut off", "--system-prompt"]
    {
        assert_eq!(err.matches(said).count(), 1, "{said}\n{err}");
    }
    assert!(
        scratch.lines("out/metrics.jsonl").iter().all(|line| line["loss"] == 0.0 && line["grad_norm"] == 0.0)
    );
}

#[test]
fn wrong_settings_are_refused_or_pointed_out() {
    let scratch = Scratch::new();
    for (options, code, cause) in [
        (format!("{DPO} --loss-type dapo"), 2, "dapo is not a loss of DPO"),
        (format!("{DPO} --beta 0"), 2, "--beta"),
        (format!("{DPO} --loss-type sigmoid sft --loss-weights 1"), 2, "1 for 2 loss(es)"),
        (format!("{DPO} --loss-type sft"), 2, "use --method sft"),
        (format!("{DPO} --simpo-gamma 1"), 2, "unless a loss is simpo"),
        (format!("{DPO} --method kto --loss-type sigmoid"), 2, "not a loss of KTO"),
        (format!("{DPO} --method kto --batch-size 1"), 2, "at least 2"),
        (format!("{GRPO} --loss-type grpo dapo"), 2, "give one"),
        (format!("{DPO} --loss-type ipo --label-smoothing 0.1"), 2, "--label-smoothing"),
        (format!("{GRPO} --num-generations 1"), 2, "--num-generations"),
        (format!("{GRPO} --temperature 0"), 2, "--temperature"),
        (format!("{GRPO} --reward numbers"), 2, "there are numeric"),
        (format!("{GRPO} --reward json,f1 --reward-weights 1"), 2, "1 for 2 reward(s)"),
        (format!("{GRPO} --reward-command ./absent"), 2, "cannot start"),
        (format!("{GRPO} --reward numeric"), 1, "prompts.jsonl:1: the numeric reward cannot score"),
    ] {
        scratch.fail(&format!("train {options} --output-dir @out"), code, cause);
    }
    let (_, err) =
        scratch.succeed(&format!("train {DPO} --num-generations 3 --max-steps 1 --output-dir @out"));
    assert!(err.contains("--num-generations has no effect with --method dpo"), "{err}");
    let (_, err) = scratch.succeed("train --model qwen3 --device cpu --method kto --dataset labelled.jsonl --max-steps 1 --output-dir @kto");
    assert!(err.contains("--undesirable-weight 2.00"), "{err}");
}

#[cfg(unix)]
mod command {
    use super::*;

    const SCORES: &str = "echo '[0, 1, true, 0.5]'";

    /// Trains for three steps on a reward that runs `reply` for each request.
    fn train(scratch: &Scratch, reply: &str, more: &str) -> (Option<i32>, String) {
        let script = format!("cd \"$(dirname \"$0\")\"\nwhile read -r request; do\n{reply}\ndone\n");
        std::fs::write(scratch.path("my reward.sh"), script).unwrap();
        let mut command =
            scratch.command(&format!("train {GRPO} --batch-size 4 --max-steps 3 --save-steps 1 {more}"));
        let output = command
            .arg(format!("--reward-command=sh '{}'", scratch.path("my reward.sh").display()))
            .output()
            .unwrap();
        (output.status.code(), String::from_utf8(output.stderr).unwrap())
    }

    #[test]
    fn it_gets_each_completion_with_its_row() {
        let scratch = Scratch::new();
        assert_eq!(
            train(
                &scratch,
                &format!("printf '%s\\n' \"$request\" >> seen; {SCORES}"),
                "--shuffle false --output-dir @out"
            )
            .0,
            Some(0)
        );
        let (seen, logged) = (scratch.lines("seen"), scratch.lines("out/completions.jsonl"));
        assert!(
            seen.len() == 3
                && seen[0][2]["columns"]["answer"] == "Hello!"
                && seen[0][2]["completion"] == logged[2]["completion"]
        );
        assert_eq!(scratch.lines("out/metrics.jsonl")[0]["rewards/command/mean"], 0.625);
    }

    #[test]
    fn a_fault_in_an_evaluation_costs_no_step_and_another_command_is_another_run() {
        let (scratch, options) =
            (Scratch::new(), "--eval-split 1 --eval-on-start false --save-steps 9 --output-dir @out");
        let fourth_fails = format!("count=x$count; [ $count = xxxx ] && exit 1; {SCORES}");
        assert_eq!([(); 2].map(|()| train(&scratch, &fourth_fails, options).0), [Some(1), Some(0)]);
        let lines = scratch.lines("out/metrics.jsonl");
        assert!(lines.len() == 4 && lines[3]["eval_reward"] == 0.625);
        assert!(
            train(&scratch, SCORES, &format!("{options} --reward-command cat"))
                .1
                .contains("--reward-command was")
        );
    }

    #[test]
    fn each_fault_is_named() {
        for (reply, more, cause) in [
            ("exit 7", "", "exit status: 7"),
            (":", "--reward-timeout 0.2", "gave no answer"),
            ("echo '[0, NaN, 1, 1]'", "", "not a JSON array of finite numbers"),
            ("echo '[1e300, 0, 0, 0]'", "", "must be a finite number"),
            ("echo '[1]'", "", "1 scores for 4 completions"),
        ] {
            let (code, err) = train(&Scratch::new(), reply, &format!("--output-dir @out {more}"));
            assert!(code == Some(1) && err.contains(cause), "{reply}\n{err}");
        }
    }

    #[test]
    fn a_crash_loses_nothing_whether_the_run_is_retried_or_resumed() {
        let scratch = Scratch::new();
        let crash_once =
            |mark| format!("if [ -n \"$served\" ] && mkdir {mark}; then exit 1; fi; served=1; {SCORES}");
        assert_eq!(train(&scratch, SCORES, "--output-dir @calm").0, Some(0));
        let (code, err) = train(&scratch, &crash_once("first"), "--output-dir @retried --max-retries 1");
        assert!(
            code == Some(0) && err.contains("resuming after step 1") && err.matches("model: ").count() == 1,
            "{err}"
        );
        assert_eq!(
            [(); 2].map(|()| train(&scratch, &crash_once("second"), "--output-dir @resumed").0),
            [Some(1), Some(0)]
        );
        assert!(
            ["retried", "resumed"]
                .iter()
                .all(|run| scratch.adapter_bytes(run) == scratch.adapter_bytes("calm"))
        );
    }
}
