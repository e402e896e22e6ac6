//! Runs that are killed, damaged, changed and extended.

mod common;

use std::fs;
use std::process::{Child, Stdio};
use std::time::Duration;

use common::Scratch;
use serde_json::Value;

const BASE: &str = "train --device cpu --model qwen3 --lr 2e-3 --lora-dropout 0.1";
const SFT: &str = "--dataset chats.jsonl --batch-size 5";

/// The metrics that do not depend on the machine.
fn results(scratch: &Scratch, file: &str) -> Vec<Value> {
    let mut lines = scratch.lines(file);
    let is_result = |name: &String, _: &mut Value| {
        !["elapsed_s", "tokens_per_s", "memory_bytes"].contains(&name.as_str())
    };
    lines.iter_mut().for_each(|line| line.as_object_mut().unwrap().retain(is_result));
    lines
}

fn checkpoints(scratch: &Scratch, run: &str) -> Vec<u64> {
    let names = fs::read_dir(scratch.path(run)).into_iter().flatten().map(|entry| entry.unwrap().file_name());
    let mut steps: Vec<u64> =
        names.filter_map(|name| name.to_str()?.strip_prefix("checkpoint-")?.parse().ok()).collect();
    steps.sort_unstable();
    steps
}

/// Starts a run, and returns once it is training. Its standard error stays open.
fn start(scratch: &Scratch, args: &str) -> Child {
    use std::io::BufRead;
    let mut child = scratch.command(args).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    let mut lines = std::io::BufReader::new(child.stderr.as_mut().unwrap()).lines().map(Result::unwrap);
    assert!(
        lines.any(|line| line.starts_with("trainable parameters") || line.contains("already finished")),
        "{args}"
    );
    child
}

/// Kills runs at scattered moments until `kills` have hit, and compares each with one left alone.
fn assert_survives(options: &str, kills: usize) {
    let (scratch, args) = (Scratch::new(), format!("{BASE} {options} --save-steps 1 --logging-steps 2"));
    scratch.succeed(&format!("{args} --output-dir @calm"));
    let (mut hits, mut round) = (0, 0);
    while hits < kills {
        round += 1;
        let args = format!("{args} --output-dir @killed{round}");
        while hits < kills {
            let mut child = start(&scratch, &args);
            std::thread::sleep(Duration::from_micros((hits as u64 * 7919 + round * 1201) % 40_000));
            child.kill().unwrap();
            if child.wait().unwrap().success() {
                break;
            }
            hits += 1;
        }
        scratch.succeed(&args);
        assert!(scratch.adapter_bytes(&format!("killed{round}")) == scratch.adapter_bytes("calm"));
        for log in ["metrics.jsonl", "completions.jsonl", "samples.jsonl"]
            .iter()
            .filter(|log| scratch.path("calm").join(log).exists())
        {
            assert_eq!(
                results(&scratch, &format!("killed{round}/{log}")),
                results(&scratch, &format!("calm/{log}"))
            );
        }
    }
}

#[test]
fn sft_survives_fifty_kills() {
    assert_survives(
        &format!(
            "{SFT} --optim adamw_8bit --max-steps 24 --eval-split 4 --eval-steps 5 --sample-answers 0 --load-best-model-at-end"
        ),
        50,
    );
}

#[test]
fn dpo_survives_kills() {
    assert_survives(
        "--method dpo --dataset pairs.jsonl --adapter qwen3/adapter --max-steps 10 --sample-answers 1",
        12,
    );
}

#[test]
fn kto_and_orpo_survive_kills() {
    assert_survives(
        "--method kto --dataset pairs.jsonl --max-steps 14 --eval-split 3 --eval-steps 4 --sample-answers 0",
        8,
    );
    assert_survives("--method orpo --dataset pairs.jsonl --adapter qwen3/adapter --max-steps 10", 8);
}

#[test]
fn distillation_survives_kills_on_answers_and_on_samples() {
    let options = format!("--method distill {SFT} --beta 0.5 --lmbda 0.5 --max-new-tokens 4 --max-steps 10");
    assert_survives(&format!("{options} --teacher-model llama"), 6);
    assert_survives(&format!("{options} --teacher-adapter qwen3/adapter"), 6);
}

#[test]
fn grpo_survives_kills_between_the_updates_of_one_rollout() {
    let options = "--method grpo --dataset prompts.jsonl --reward regex:^[a-m] --max-completion-length 6 --num-generations 4";
    assert_survives(&format!("{options} --beta 0.1 --num-iterations 3 --max-steps 12"), 12);
}

#[cfg(unix)]
#[test]
fn a_signal_saves_and_a_second_run_is_kept_out() {
    for signal in ["-INT", "-TERM"] {
        let (scratch, args) = (
            Scratch::new(),
            format!("{BASE} {SFT} --max-steps 1000000 --save-strategy no --output-dir @out"),
        );
        let mut child = start(&scratch, &args);
        scratch.fail(&args, 1, "another run is using it");
        assert!(
            std::process::Command::new("sh")
                .args(["-c", &format!("kill {signal} {}", child.id())])
                .status()
                .unwrap()
                .success()
        );
        assert_eq!(child.wait().unwrap().code(), Some(130));
        assert_eq!(checkpoints(&scratch, "out"), [scratch.lines("out/metrics.jsonl").len() as u64]);
        assert!(
            fs::read_to_string(scratch.path("out/status.json")).unwrap().contains("\"phase\": \"stopped\"")
        );
    }
}

#[test]
fn more_steps_extend_a_run_past_any_damaged_file() {
    let (scratch, args) = (
        Scratch::new(),
        format!("{BASE} {SFT} --lr-scheduler-type constant --save-steps 2 --save-total-limit 2"),
    );
    scratch.succeed(&format!("{args} --max-steps 8 --output-dir @whole"));
    for file in ["adapter_model.safetensors", "optimizer.safetensors", "progress.json", "checksums.json"] {
        scratch.succeed(&format!("{args} --max-steps 6 --output-dir @{file}"));
        assert_eq!(checkpoints(&scratch, file), [4, 6]);
        let path = scratch.path(file).join("checkpoint-6").join(file);
        let mut bytes = fs::read(&path).unwrap();
        let place = bytes.len() - 12;
        bytes[place] ^= 1;
        fs::write(path, bytes).unwrap();

        let (_, err) = scratch.succeed(&format!("{args} --max-steps 8 --output-dir @{file}"));
        assert!(
            err.contains("passing over a damaged checkpoint") && err.contains("resuming after step 4"),
            "{err}"
        );
        assert!(scratch.adapter_bytes(file) == scratch.adapter_bytes("whole"));
        assert_eq!(
            results(&scratch, &format!("{file}/metrics.jsonl")),
            results(&scratch, "whole/metrics.jsonl")
        );
    }
}

#[test]
fn an_option_with_no_effect_does_not_make_another_run() {
    let scratch = Scratch::new();
    let args = format!("{BASE} {SFT} --adapter qwen3/adapter --lr-scheduler-type constant --output-dir @out");
    scratch.succeed(&format!("{args} --max-steps 1 --beta 0.3"));
    scratch.fail(&format!("{args} --max-steps 2 --lora-dropout 0.2"), 1, "--lora-dropout was 0.1");
    let (_, said) = scratch.succeed(&format!("{args} --max-steps 2 --top-k 3 --lora-r 3 --warmup-steps 5"));
    assert!(said.contains("resuming after step 1"), "{said}");
}

#[test]
fn a_finished_run_is_left_alone_and_a_changed_one_is_refused() {
    let (scratch, args) = (Scratch::new(), format!("{BASE} {SFT} --max-steps 3 --output-dir @out"));
    scratch.succeed(&args);
    let defaults =
        "--model ../fixtures/qwen3/ --lora-r 16 --dtype bf16 --data-seed 42 --lora-target-modules all-linear";
    let (adapter, events) = (scratch.adapter_bytes("out"), scratch.lines("out/events.jsonl"));
    fs::write(scratch.path("out/notes.txt"), "mine").unwrap();
    assert!(scratch.succeed(&format!("{args} --logging-steps 2 {defaults}")).1.contains("already finished"));
    scratch.fail(&format!("{args} --lr 0.5"), 1, "--learning-rate was 0.002, and is now 0.5");
    scratch.fail(&format!("{args} --train-limit 9"), 1, "the training data has changed");
    scratch.fail(&format!("{args} --max-steps 2"), 1, "it had 3 steps");
    scratch.fail(&format!("{args} --adapter @out/adapter --overwrite"), 2, "would replace its own input");
    assert!(scratch.adapter_bytes("out") == adapter && scratch.lines("out/events.jsonl") == events);

    scratch.succeed(&format!("{args} --seed 1 --overwrite"));
    assert!(scratch.adapter_bytes("out/previous-1") == adapter && scratch.adapter_bytes("out") != adapter);
    assert!(scratch.path("out/notes.txt").exists());
}

#[cfg(unix)]
#[test]
fn a_save_that_runs_out_of_room_leaves_the_last_checkpoint_whole() {
    let (scratch, args) =
        (Scratch::new(), format!("{BASE} {SFT} --lr-scheduler-type constant --save-total-limit 1"));
    scratch.succeed(&format!("{args} --max-steps 4 --output-dir @calm"));
    scratch.succeed(&format!("{args} --max-steps 2 --output-dir @out"));
    // No file may pass 400 blocks of 512 bytes: the adapter fits, and the optimiser's state does not.
    let plain = scratch.command(&format!("{args} --max-steps 4 --output-dir @out"));
    let mut limited = std::process::Command::new("sh");
    limited
        .args(["-c", "trap '' XFSZ; ulimit -f 400; exec \"$0\" \"$@\""])
        .arg(plain.get_program())
        .args(plain.get_args());
    let output = limited
        .envs(plain.get_envs().map(|(name, value)| (name, value.unwrap())))
        .current_dir(common::fixtures())
        .output()
        .unwrap();
    assert!(
        output.status.code() == Some(1) && String::from_utf8_lossy(&output.stderr).contains("cannot write"),
        "{output:?}"
    );
    assert!(checkpoints(&scratch, "out") == [2] && !scratch.path("out/.partial").exists());
    scratch.succeed(&format!("{args} --max-steps 4 --output-dir @out"));
    assert!(scratch.adapter_bytes("out") == scratch.adapter_bytes("calm"));
}

#[test]
fn the_best_checkpoint_is_spared_and_stalling_stops_the_run() {
    // The loss falls, so calling a higher one better makes the first evaluation the best.
    let (scratch, watch) = (
        Scratch::new(),
        "--eval-dataset chats.jsonl --eval-steps 2 --greater-is-better --load-best-model-at-end",
    );
    scratch.succeed(&format!("{BASE} {SFT} {watch} --early-stopping-patience 3 --max-steps 50 --save-total-limit 1 --output-dir @out"));
    let report: Value =
        serde_json::from_slice(&fs::read(scratch.path("out/run_metrics.json")).unwrap()).unwrap();
    assert!(
        report["steps"] == 8 && report["adapter_step"] == 2 && checkpoints(&scratch, "out") == [2, 8],
        "{report}"
    );
    let again = scratch.json("eval --device cpu --adapter @out/adapter --dataset chats.jsonl --json");
    common::assert_near(&again["loss"], &report["evaluation"]["loss"], 1e-9);
    assert_eq!(scratch.lines("out/samples.jsonl").len(), 6);

    fs::remove_dir_all(scratch.path("out/checkpoint-2")).unwrap();
    let (_, err) = scratch.succeed(&format!(
        "{BASE} {SFT} {watch} --early-stopping-patience 4 --max-steps 50 --output-dir @out"
    ));
    assert!(err.contains("the best is lost") && checkpoints(&scratch, "out") == [8, 10], "{err}");

    scratch.fail(
        &format!("{BASE} {SFT} --load-best-model-at-end --output-dir @other"),
        2,
        "needs held-out data",
    );
    scratch.fail(
        &format!("{BASE} {SFT} {watch} --metric-for-best-model f1 --output-dir @other"),
        2,
        "there are loss, perplexity",
    );
}

#[test]
fn a_template_that_prints_the_date_resumes_on_another_day() {
    let scratch = Scratch::new();
    let template = fs::read_to_string(common::fixtures().join("qwen3/chat_template.jinja")).unwrap();
    fs::write(scratch.path("dated.jinja"), format!("{{{{ strftime_now('%d %b %Y') }}}}{template}")).unwrap();
    let args = format!("{BASE} {SFT} --chat-template @dated.jinja --output-dir @out");
    scratch.succeed(&format!("{args} --max-steps 1 --template-time 2001-02-03T04:05:06Z"));
    assert!(scratch.succeed(&format!("{args} --max-steps 2")).1.contains("resuming after step 1"));
    scratch.fail(
        &format!("{args} --max-steps 3 --template-time 2001-02-04T04:05:06Z"),
        1,
        "the training data has changed",
    );
}
