//! Runs that are told to end, and their rewards' processes.

#![cfg(unix)]

mod common;

use std::fs;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use common::Scratch;

const TRAIN: &str =
    "train --device cpu --model qwen3 --max-steps 1000000 --save-strategy no --output-dir @out";
const GRPO: &str =
    "--method grpo --dataset prompts.jsonl --num-generations 2 --batch-size 2 --max-completion-length 4";

#[track_caller]
fn wait_until(is_done: impl Fn() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(120);
    while !is_done() {
        assert!(Instant::now() < deadline, "it never happened");
        std::thread::sleep(Duration::from_millis(10));
    }
}

fn steps(scratch: &Scratch) -> usize {
    fs::read_to_string(scratch.path("out/metrics.jsonl")).map_or(0, |text| text.lines().count())
}

fn kill(signal: &str, processes: &str) {
    assert!(
        Command::new("sh").args(["-c", &format!("kill -s {signal} {processes}")]).status().unwrap().success()
    );
}

/// Returns after the first step.
fn start(scratch: &Scratch, command: &mut Command) -> Child {
    let child = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    wait_until(|| steps(scratch) > 0);
    child
}

#[track_caller]
fn assert_saved(scratch: &Scratch, mut child: Child) {
    assert_eq!(child.wait().unwrap().code(), Some(130));
    assert!(scratch.path(&format!("out/checkpoint-{}/checksums.json", steps(scratch))).exists());
}

/// A run whose reward writes its process id to `pid`, starts a worker that holds its pipes, and then answers
/// each request with `reply`.
fn with_reward(scratch: &Scratch, reply: &str) -> Command {
    let script = format!(
        "cd \"$(dirname \"$0\")\"; echo $$ > pid; sleep 600 &\nwhile read -r request; do {reply}; done"
    );
    fs::write(scratch.path("reward.sh"), script).unwrap();
    let mut command = scratch.command(&format!("{TRAIN} {GRPO}"));
    command.arg(format!("--reward-command=sh '{}'", scratch.path("reward.sh").display()));
    command
}

#[test]
fn a_hangup_saves_though_it_comes_twice_and_nobody_reads_the_messages() {
    let scratch = Scratch::new();
    // A handler here, unlike the nohup that the tests may run under, is not passed on to the program.
    signal_hook::flag::register(signal_hook::consts::SIGHUP, Default::default()).unwrap();
    let mut command = scratch.command(&format!("{TRAIN} --dataset chats.jsonl"));
    let mut child = start(&scratch, &mut command);
    drop(child.stderr.take());
    kill("HUP", &format!("{0} {0}", child.id()));
    assert_saved(&scratch, child);
}

#[test]
fn under_nohup_a_hangup_changes_nothing() {
    let scratch = Scratch::new();
    let plain = scratch.command(&format!("{TRAIN} --dataset chats.jsonl"));
    let mut command = Command::new("nohup");
    command.arg(plain.get_program()).args(plain.get_args()).current_dir(common::fixtures());
    let child =
        start(&scratch, command.envs(plain.get_envs().filter_map(|(name, value)| Some((name, value?)))));
    kill("HUP", &child.id().to_string());
    let before = steps(&scratch);
    wait_until(|| steps(&scratch) > before + 2);
    kill("TERM", &child.id().to_string());
    assert_saved(&scratch, child);
}

#[test]
fn a_signal_that_reaches_the_reward_too_still_saves() {
    let scratch = Scratch::new();
    let reply = "if [ -n \"$served\" ]; then : > waiting; sleep 600; fi; served=1; echo '[0, 1]'";
    let child = start(&scratch, &mut with_reward(&scratch, reply));
    wait_until(|| scratch.path("waiting").exists());
    kill("TERM", &format!("{} {}", child.id(), fs::read_to_string(scratch.path("pid")).unwrap()));
    assert_saved(&scratch, child);
}

/// The worker holds temper's standard error, so its end shows that the worker has gone.
#[test]
fn a_rewards_workers_end_with_the_run_however_it_ends() {
    for signal in ["TERM", "KILL"] {
        let scratch = Scratch::new();
        let child = start(&scratch, &mut with_reward(&scratch, "echo '[0, 1]'"));
        let began = Instant::now();
        kill(signal, &child.id().to_string());
        child.wait_with_output().unwrap();
        assert!(began.elapsed() < Duration::from_secs(100));
    }
}

#[test]
fn a_crash_is_reported_at_once_and_costs_no_step() {
    let scratch = Scratch::new();
    let output =
        with_reward(&scratch, "[ -n \"$served\" ] && exit 7; served=1; echo '[0, 1]'").output().unwrap();
    let said = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.code() == Some(1) && said.contains("exit status: 7"), "{said}");
    assert!(scratch.path("out/checkpoint-1").exists());
}
