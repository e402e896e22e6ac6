//! Folders, limits, held-out rows and the cache.

use std::fs::{self, File};
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use chat_data::{Dataset, LossOn, Task, TemplateOptions, Truncation, WarningKind};
use serde_json::{Value, json};

use crate::support::{Bench, assert_says, chat, untagged, warnings};

fn numbered(count: usize) -> Vec<Value> {
    (0..count).map(|number| chat(&[&number.to_string(), "a", "again", "b"])).collect()
}

fn lines(dataset: &Dataset) -> Vec<u64> {
    dataset.examples().map(|example| example.origin.line).collect()
}

/// The names of the training and the evaluation files that `path` gives in a folder of `files`.
fn found(files: &[&str], path: &str) -> Result<[Vec<String>; 2], String> {
    let bench = Bench::new();
    for (age, name) in files.iter().enumerate() {
        let file = File::open(bench.write_rows(&format!("set/{name}"), &numbered(1))).unwrap();
        file.set_modified(SystemTime::now() - Duration::from_secs(60 * age as u64)).unwrap();
    }
    let folder = bench.folder.path().join("set");
    let splits = bench.splits(&folder.join(path)).map_err(|error| error.to_string())?;
    let name = |file: &PathBuf| file.strip_prefix(&folder).unwrap().to_str().unwrap().to_owned();
    Ok([Some(splits.train), splits.eval]
        .map(|set| set.iter().flat_map(|set| &set.summary().files).map(name).collect()))
}

#[test]
fn files_are_found_by_name_or_by_glob() {
    let names =
        ["Train.jsonl", "my_val.jsonl", "test.jsonl", "interval.jsonl", "sft-1.jsonl", "train_config.json"];
    assert_eq!(found(&names, "").unwrap(), [["Train.jsonl"], ["my_val.jsonl"]]);
    assert_eq!(found(&names, "t*.jsonl").unwrap(), [vec!["test.jsonl"], vec![]]);
    let shards = ["data/train-1.jsonl", "data/train-0.jsonl", "validation/0.jsonl"];
    assert_eq!(found(&shards, "").unwrap(), [vec![shards[1], shards[0]], vec![shards[2]]]);
    let newest_first = ["notes.jsonl", "sft-b.jsonl", "sft-c.jsonl", "sft-a.jsonl"];
    assert_eq!(found(&newest_first, "").unwrap(), [vec!["sft-b.jsonl"], vec![]]);

    assert_says(&found(&["a.jsonl", "b.jsonl"], "").unwrap_err(), &["no `train` file", "a.jsonl, b.jsonl"]);
    assert_says(&found(&["train.jsonl", "train.json"], "").unwrap_err(), &["could be meant"]);
    assert_says(&found(&names, "*.csv").unwrap_err(), &["no file matches"]);
    assert_says(&found(&names, "absent.jsonl").unwrap_err(), &["absent.jsonl"]);
}

#[test]
fn limits_take_the_first_rows_across_files_and_read_no_further() {
    let mut bench = Bench::new();
    (bench.options.train_limit, bench.options.eval_limit) = (Some(3), Some(1));
    let files = [
        bench.write_rows("a.jsonl", &numbered(2)),
        bench.write_rows("b.jsonl", &[chat(&["Q", "A"]), json!(0)]),
    ];
    let splits = bench.loader().for_training(&files, &files).unwrap();
    assert_eq!((lines(&splits.train), lines(&splits.eval.unwrap())), (vec![1, 2, 1], vec![1]));
    assert_eq!(splits.train.example(2).origin.path, files[1]);
    assert_says(&bench.refusal(&numbered(1)), &["--eval-limit", "no evaluation data"]);
}

#[test]
fn held_out_rows_follow_the_seed_and_stay_whole() {
    let mut bench = Bench::new();
    (bench.options.eval_split, bench.options.split_turns) = (Some(0.07), true);
    let path = bench.write_rows("rows.jsonl", &numbered(100));
    let split = |seed| {
        let splits = bench.loader().with_seed(seed).for_training(&[&path], &[]).unwrap();
        (lines(&splits.train), lines(&splits.eval.unwrap()))
    };
    let (train, eval) = split(1);
    assert_eq!((train.len(), eval.len()), (186, 14));
    assert!(eval.iter().all(|line| !train.contains(line)));
    assert!(split(1).1 == eval && split(2).1 != eval);
    assert_eq!(lines(&bench.loader().with_seed(1).for_evaluation(&[&path]).unwrap()), eval);

    assert_says(
        &bench.loader().for_training(&[&path], &[&path]).unwrap_err().to_string(),
        &["one of the two"],
    );
    bench.options.eval_split = Some(100.0);
    assert_says(&bench.refusal(&numbered(100)), &["leaves none to train on"]);
}

/// The lines that are held out of `rows`, with the seed 42.
fn held_out(bench: &Bench, rows: &[Value]) -> Vec<u64> {
    lines(&bench.loader().with_seed(42).for_evaluation(&[bench.write_rows("rows.jsonl", rows)]).unwrap())
}

fn pairs(prompts: usize, each: usize) -> Vec<Value> {
    let pair =
        |row| json!({"question": format!("Q{}", row / each), "chosen": "A", "rejected": format!("R{row}")});
    (0..prompts * each).map(pair).collect()
}

#[test]
fn rows_with_one_prompt_stay_on_one_side() {
    let mut bench = Bench { task: Task::Preference, ..Bench::new() };
    for (split, prompts) in [(0.2, 4), (9.0, 2), (1.0, 1)] {
        bench.options.eval_split = Some(split);
        let lines = held_out(&bench, &pairs(20, 4));
        assert_eq!(lines.len(), 4 * prompts);
        assert!(lines.chunks(4).all(|four| four[0] % 4 == 1 && four[3] == four[0] + 3), "{lines:?}");
    }
    assert_says(&bench.refusal(&pairs(1, 4)), &["the same prompt", "--eval-dataset"]);
}

#[test]
fn a_stored_run_and_a_file_of_distinct_prompts_keep_their_split() {
    // What the first release holds out of any 20 rows.
    let expected = [1, 6, 18, 20];
    let mut bench = Bench { task: Task::Preference, ..Bench::new() };
    bench.options.eval_split = Some(0.2);
    assert_eq!(held_out(&bench, &pairs(20, 1)), expected);
    bench.options.legacy_rows = true;
    assert_eq!(held_out(&bench, &pairs(5, 4)), expected);
}

#[test]
fn the_split_depends_on_neither_the_task_nor_the_length() {
    let mut bench = Bench::new();
    bench.options.eval_split = Some(0.3);
    let mut rows = pairs(20, 2);
    rows.iter_mut().step_by(3).for_each(|row| row["chosen"] = "A".repeat(99).into());
    let expected = held_out(&bench, &rows);
    for task in [Task::Preference, Task::Prompts] {
        bench.task = task;
        assert_eq!(held_out(&bench, &rows), expected);
    }
    (bench.task, bench.options.max_length, bench.options.truncation) =
        (Task::Supervised, 50, Truncation::Drop);
    let short: Vec<_> = expected.iter().copied().filter(|line| line % 3 != 1).collect();
    assert!(short.len() < expected.len());
    assert_eq!(held_out(&bench, &rows), short);
}

#[test]
fn options_that_make_no_sense_are_refused() {
    let refusal = |options: Value, task| {
        let bench = Bench { options: serde_json::from_value(options).unwrap(), task, ..Bench::new() };
        bench.refusal(&[])
    };
    assert_says(&refusal(json!({"max_length": 1}), Task::Supervised), &["--max-length"]);
    assert_says(&refusal(json!({"eval_split": 1.5}), Task::Supervised), &["--eval-split"]);
    assert_says(&refusal(json!({"train_limit": 0}), Task::Supervised), &["--train-limit"]);
    assert_says(&refusal(json!({"default_rejected": "No"}), Task::Supervised), &["--default-rejected"]);
    assert_says(&refusal(json!({"packing": true}), Task::Preference), &["--packing"]);
}

#[test]
fn duplicates_and_overlap_are_named() {
    let bench = Bench::new();
    let [a, b, c] = ["a", "b", "c"].map(|answer| chat(&["Q", answer]));
    let train = bench.write_rows("train.jsonl", &[a.clone(), b.clone(), a.clone(), a]);
    let splits = bench.loader().for_training(&[train], &[bench.write_rows("eval.jsonl", &[c, b])]).unwrap();
    assert_eq!(warnings(&splits.train), [(WarningKind::Duplicate, vec![3, 4])]);
    assert_eq!(warnings(&splits.eval.unwrap()), [(WarningKind::Overlap, vec![2])]);
}

#[test]
fn the_cache_goes_by_content_template_and_options() {
    let mut bench = Bench::new();
    let mut rows = numbered(3);
    rows.push(json!({"text": ""}));
    let cached = |bench: &Bench, rows: &[Value]| bench.load(rows).unwrap().summary().cached;
    let fresh = bench.load(&rows).unwrap();
    assert!(!fresh.summary().cached);

    let copy = bench.write_rows("copy.jsonl", &rows);
    let again = bench.splits(&copy).unwrap().train;
    assert!(again.summary().cached && again.summary().fingerprint == fresh.summary().fingerprint);
    assert_eq!((bench.show_all(&again), warnings(&again)), (bench.show_all(&fresh), warnings(&fresh)));
    assert_eq!(again.summary().warnings[0].rows[0].origin.path, copy);

    bench.options.packing = true;
    assert!(cached(&bench, &rows));
    rows.swap(0, 1);
    assert!(!cached(&bench, &rows));
    bench.options.loss_on = LossOn::All;
    assert!(!cached(&bench, &rows));
    let mut options = TemplateOptions::default();
    for enable_thinking in [None, Some(false)] {
        options.enable_thinking = enable_thinking;
        bench.set_template(&untagged("thinking"), options.clone()).unwrap();
        assert!(!cached(&bench, &rows));
    }
}

#[test]
fn a_damaged_cache_is_made_again_and_an_old_one_removed() {
    let bench = Bench::new();
    let expected = bench.show_all(&bench.load(&numbered(2)).unwrap());
    let stored = fs::read_dir(bench.folder.path().join("cache")).unwrap().next().unwrap().unwrap().path();
    let sound = fs::read(&stored).unwrap();
    let flipped = (0..sound.len()).step_by(5).map(|at| {
        let mut bytes = sound.clone();
        bytes[at] ^= 0x10;
        bytes
    });
    for damaged in flipped.chain([Vec::new(), sound[..sound.len() / 2].to_vec()]) {
        fs::write(&stored, damaged).unwrap();
        let dataset = bench.load(&numbered(2)).unwrap();
        assert_eq!((dataset.summary().cached, bench.show_all(&dataset)), (false, expected.clone()));
    }

    let unrelated = bench.write("cache/notes.tokens", "");
    for file in [&stored, &unrelated] {
        File::open(file).unwrap().set_modified(SystemTime::now() - Duration::from_secs(31 * 86_400)).unwrap();
    }
    bench.load(&numbered(3)).unwrap();
    assert!(!stored.exists() && unrelated.exists());
}

#[test]
fn progress_reaches_the_last_row_and_order_survives_the_threads() {
    let bench = Bench::new();
    let path = bench.write_rows("rows.jsonl", &numbered(5000));
    let mut seen = Vec::new();
    let dataset =
        bench.loader().with_progress(|progress| seen.push(progress)).for_evaluation(&[&path]).unwrap();
    let last = seen[seen.len() - 1];
    assert!(seen.len() > 1 && seen.is_sorted_by_key(|progress| progress.bytes));
    assert_eq!((last.rows, last.bytes), (5000, path.metadata().unwrap().len()));
    assert!(lines(&dataset).into_iter().eq(1..=5000));
    assert!(bench.show(&dataset.example(4321).sequence).starts_with("(user\n4321)"));
}
