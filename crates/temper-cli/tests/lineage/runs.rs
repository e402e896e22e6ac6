//! Runs that are overwritten, have their reward edited, or are ranked in a sweep.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;

use crate::TRAIN;
use crate::common::Scratch;

const GRPO: &str =
    "--method grpo --dataset prompts.jsonl --max-completion-length 2 --num-generations 2 --batch-size 2";
const SWEEP: &str = "sweep --device cpu --model qwen3 --max-steps 2 --lora-r 2 --lr 1e-2 --sample-answers 0";

fn contents(folder: PathBuf) -> BTreeMap<PathBuf, Vec<u8>> {
    match folder.read_dir() {
        Ok(entries) => entries.flat_map(|entry| contents(entry.unwrap().path())).collect(),
        Err(_) => [(folder.clone(), fs::read(folder).unwrap())].into(),
    }
}

/// Its standard error, if it fails.
#[cfg(unix)]
fn train_with_reward(scratch: &Scratch, options: &str) -> Result<(), String> {
    let reward =
        format!("sh '{}' '{}'", scratch.path("reward.sh").display(), scratch.path("log.txt").display());
    let mut command = scratch.command(&format!("{TRAIN} --model qwen3 {GRPO} --output-dir @run {options}"));
    let output = command.args(["--reward-command", &reward]).output().unwrap();
    output.status.success().then_some(()).ok_or(String::from_utf8(output.stderr).unwrap())
}

#[test]
fn overwriting_leaves_the_old_run_until_the_new_one_can_start() {
    let (scratch, train) =
        (Scratch::new(), format!("{TRAIN} --model qwen3 --dataset chats.jsonl --output-dir @run"));
    scratch.succeed(&train);
    let before = contents(scratch.path("run"));
    scratch.copy("qwen3", "cut");
    scratch.write("cut/model.safetensors", "cut short");
    for (options, cause) in [
        ("--memory 1MiB", "this run needs"),
        ("--model @cut", "not a sound safetensors file"),
        ("--lora-target-modules absent", "absent"),
        ("--adapter llama/adapter", "another model"),
    ] {
        scratch.fail(&format!("{train} --overwrite {options}"), 1, cause);
        assert!(contents(scratch.path("run")) == before, "{options}");
    }
    #[cfg(unix)]
    {
        scratch.write("reward.sh", "read batch; exit 3");
        assert!(train_with_reward(&scratch, "--overwrite").unwrap_err().contains("back in its place"));
        assert!(contents(scratch.path("run")) == before && !scratch.path("run/previous-1").exists());
    }

    scratch.succeed(&format!("{train} --overwrite --seed 1"));
    let events = |run: &str| fs::read_to_string(scratch.path(run).join("events.jsonl")).unwrap();
    assert_eq!(events("run/previous-1").as_bytes(), before[&scratch.path("run/events.jsonl")]);
    assert!(events("run").contains("device: ") && events("run").contains("moved the earlier run"));
}

#[cfg(unix)]
#[test]
fn an_edited_reward_script_is_a_changed_setting() {
    let scratch = Scratch::new();
    let script = |scores| format!("while read batch; do echo called >> \"$1\"; echo '{scores}'; done");
    scratch.write("reward.sh", script("[0, 1]"));
    train_with_reward(&scratch, "").unwrap();
    // The log that it writes is no part of it.
    train_with_reward(&scratch, "--max-steps 2").unwrap();
    scratch.write("reward.sh", script("[1, 0]"));
    let refusal = train_with_reward(&scratch, "--max-steps 3").unwrap_err();
    assert!(refusal.contains("a script of its rewards or tools has changed"), "{refusal}");
    train_with_reward(&scratch, "--max-steps 3 --allow-edited-reward").unwrap();
    train_with_reward(&scratch, "--max-steps 4").unwrap();
}

/// Each table's figure, and its trials' figures in order.
fn tables(scratch: &Scratch, options: &str) -> Vec<(String, Vec<f64>)> {
    let (out, _) = scratch.succeed(&format!("{SWEEP} {options}"));
    let table = |text: &str| {
        let mut words = text.lines().map(|line| line.split_whitespace().next().unwrap());
        (words.next().unwrap().to_owned(), words.map(|figure| figure.parse().unwrap()).collect())
    };
    out.split("\n\n").map(table).collect()
}

#[test]
fn seeds_are_ranked_on_one_split() {
    let (scratch, options) = (Scratch::new(), "--dataset chats.jsonl --eval-split 5 --output-dir @all");
    for _ in 0..2 {
        let found = tables(&scratch, &format!("{options} --grid seed=1,2,42"));
        assert!(
            matches!(&found[..], [(name, losses)] if name == "eval_loss" && losses.len() == 3 && losses.is_sorted())
        );
    }
    let rows = [1, 2, 42].map(|seed| {
        scratch.read(&format!("all/seed={seed}/training_config.json"))["resolved"]["eval_data_hash"].clone()
    });
    assert!(rows[0].is_string() && rows[0] == rows[1] && rows[0] == rows[2]);
    assert!(scratch.adapter_bytes("all/seed=1") != scratch.adapter_bytes("all/seed=2"));
    scratch.fail(&format!("{SWEEP} {options} --grid data-seed=1,2"), 2, "must be the same in every trial");
}

#[test]
fn a_trial_that_began_on_its_own_split_keeps_it_and_is_ranked_apart() {
    let (scratch, options) = (Scratch::new(), "--model qwen3 --dataset chats.jsonl --eval-split 5");
    scratch.succeed(&format!("{TRAIN} {options} --seed 1 --output-dir @all/seed=1"));
    let found = tables(&scratch, &format!("{options} --grid seed=1,2,3 --output-dir @all"));
    assert_eq!(found.iter().map(|(_, losses)| losses.len()).collect::<Vec<_>>(), [1, 2]);
}

#[test]
fn only_figures_that_measure_the_same_are_ranked_together() {
    let (scratch, dpo) = (Scratch::new(), "--method dpo --dataset pairs.jsonl --grid loss-type=sigmoid,ipo");
    let sft = "--dataset chats.jsonl --eval-split 5";
    for (run, (options, metric, sizes)) in [
        (format!("{dpo} --eval-split 8"), "eval_rewards/accuracies", &[2][..]),
        (format!("{dpo} --eval-split 8 --metric-for-best-model loss"), "eval_loss", &[1, 1]),
        (format!("{dpo} --grid lr=1e-2,0"), "train_loss", &[2, 2]),
        (format!("{sft} --grid loss-on=assistant,all"), "eval_loss", &[1, 1]),
        (format!("{sft} --grid system-prompt=A,B"), "eval_loss", &[2]),
        (format!("{GRPO} --eval-split 2 --grid reward=length,f1"), "eval_loss", &[1, 1]),
    ]
    .into_iter()
    .enumerate()
    {
        let found = tables(&scratch, &format!("{options} --output-dir @{run}"));
        let shape: Vec<_> = found.iter().map(|(name, figures)| (name.as_str(), figures.len())).collect();
        assert_eq!(shape, sizes.iter().map(|size| (metric, *size)).collect::<Vec<_>>(), "{options}");
        assert!(found.iter().all(|(name, figures)| {
            figures.is_sorted_by(|a, b| a == b || (a > b) == name.ends_with("accuracies"))
        }));
    }
}
