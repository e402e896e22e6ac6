//! The pipeline, with teachers that are scripts.

use std::fs;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};
use synth::{Dropped, Error, Failure, Kind, Options, Outcome, Reply, Report, Request, Stage};

fn says(text: impl ToString) -> Outcome {
    Ok(Reply::new("script", text.to_string()))
}

/// Its judge gives 3 to what was written first, 4 to a revision and 1 to a worse answer.
fn sound(request: &Request) -> Outcome {
    let seed = request.seed;
    let score = [("mended", 4), ("botched", 1)].into_iter().find(|(word, _)| request.prompt.contains(word));
    match request.stage {
        Stage::Plan => {
            says(json!({"topics": (0..8).map(|n| format!("topic {seed} {n}")).collect::<Vec<_>>()}))
        }
        Stage::Instruct => says(json!({"instruction": format!("Explain {seed}.")})),
        Stage::Answer if request.schema.is_none() => says("first"),
        Stage::Judge => {
            says(json!({"reason": "It lacks a unit.", "score": score.map_or(3, |found| found.1)}))
        }
        Stage::Revise => says(json!({"reasoning": "because", "answer": "mended"})),
        Stage::Worsen => says(json!({"reasoning": "because", "answer": "botched"})),
        _ => says(json!({"reasoning": "because", "answer": "first"})),
    }
}

struct Desk {
    options: Options,
    file: PathBuf,
    /// Every request so far.
    asked: Vec<Request>,
    _folder: tempfile::TempDir,
}

impl Desk {
    fn new(records: usize) -> Self {
        let (folder, mut options) = (tempfile::tempdir().unwrap(), Options::new("Explain numbers", records));
        options.first_pause = Duration::ZERO;
        Self { options, file: folder.path().join("new/data.jsonl"), asked: Vec::new(), _folder: folder }
    }

    fn run(&mut self, mut answer: impl FnMut(&Request) -> Outcome) -> synth::Result<Report> {
        let mut teacher = synth::from_fn("script", |request| {
            self.asked.push(request.clone());
            answer(request)
        });
        synth::generate(&self.options, &self.file, &mut teacher, None, |_| {})
    }

    /// With `outcome` at one stage.
    fn run_with(&mut self, stage: Stage, outcome: Outcome) -> synth::Result<Report> {
        self.run(|request| if request.stage == stage { outcome.clone() } else { sound(request) })
    }

    fn text(&self) -> String {
        fs::read_to_string(&self.file).unwrap()
    }

    fn rows(&self) -> Vec<Value> {
        self.text().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    fn count(&self, stage: Stage) -> usize {
        self.asked.iter().filter(|request| request.stage == stage).count()
    }
}

#[test]
fn a_record_costs_three_calls_and_topics_and_difficulties_vary() {
    let mut desk = Desk::new(20);
    assert_eq!(desk.run(sound).unwrap().calls, 3 + 3 * 20);
    let distinct = |column: &str| {
        desk.rows().iter().map(|row| row[column].to_string()).collect::<std::collections::HashSet<_>>().len()
    };
    assert_eq!([distinct("id"), distinct("topic"), distinct("difficulty")], [20, 20, 3]);
    let second_plan = desk.asked.iter().filter(|request| request.stage == Stage::Plan).nth(1).unwrap();
    assert!(second_plan.prompt.contains(desk.rows()[0]["topic"].as_str().unwrap()));
}

#[test]
fn what_falls_short_is_revised_once_with_the_judge_s_reason() {
    let mut desk = Desk::new(2);
    desk.options.min_quality_score = 4;
    assert_eq!(desk.run(sound).unwrap().revised, 2);
    let row = &desk.rows()[0];
    assert_eq!(
        json!([row["messages"][1]["content"], row["score"], row["revised"]]),
        json!(["mended", 4, true])
    );
    let revisions = desk.asked.iter().filter(|request| request.stage == Stage::Revise);
    assert_eq!(revisions.filter(|request| request.prompt.contains("It lacks a unit.")).count(), 2);
}

#[test]
fn a_pair_with_reasoning_has_both_answers_and_the_reference() {
    let mut desk = Desk::new(1);
    (desk.options.kind, desk.options.reasoning) = (Kind::Dpo, true);
    desk.run(sound).unwrap();
    let row = &desk.rows()[0];
    assert_eq!(row["chosen"][0]["content"], "<reasoning>because</reasoning><answer>first</answer>");
    assert_eq!(row["rejected"][0]["content"], "<reasoning>because</reasoning><answer>botched</answer>");
    assert_eq!(json!([row["answer"], row["score"], row["rejected_score"]]), json!(["first", 3, 1]));
}

#[test]
fn when_nothing_passes_it_says_why_and_what_to_try() {
    let mut cut_off = Reply::new("script", "It is");
    cut_off.is_cut_off = true;
    for (stage, outcome, cause, advice) in [
        (Stage::Judge, says("Wrong. Score: 1"), Dropped::LowScore, "--min-quality-score"),
        (Stage::Judge, says("Fine. Score: 3"), Dropped::NotWorse, "--judge-model"),
        (Stage::Judge, says("Lovely!"), Dropped::Malformed, "instruction-tuned"),
        (Stage::Plan, says("No."), Dropped::Malformed, "the reply \"No.\""),
        (Stage::Answer, Ok(cut_off), Dropped::CutOff, "--teacher-max-tokens"),
        (Stage::Answer, Err(Failure::Refused("too long".into())), Dropped::Refused, "too long"),
        (Stage::Plan, Err(Failure::Transient("silence".into())), Dropped::Unanswered, "the last of 7 tries"),
    ] {
        let mut desk = Desk::new(100);
        desk.options.kind = Kind::Dpo;
        let error = desk.run_with(stage, outcome).unwrap_err();
        let Error::Short { report, .. } = &error else { panic!("{error}") };
        assert_eq!(Vec::from_iter(report.dropped.keys()), [&cause]);
        assert!(error.to_string().contains(advice) && report.calls < 250 && !desk.file.exists(), "{error}");
    }
}

#[test]
fn a_duplicate_is_dropped_before_it_is_answered_in_a_later_run_too() {
    let mut desk = Desk::new(1);
    desk.run_with(Stage::Instruct, says("What is the capital of Peru?")).unwrap();
    desk.options.num_records = 2;
    let message =
        desk.run_with(Stage::Instruct, says("what is the capital of PERU")).unwrap_err().to_string();
    assert!(message.contains("--max-similarity") && message.contains("holds 1 of 2"), "{message}");
    assert_eq!(desk.count(Stage::Answer), 1);
}

#[test]
fn however_a_run_is_cut_up_no_request_is_made_twice() {
    let mut rng = rand::rngs::StdRng::seed_from_u64(0);
    let uneven = |request: &Request| match request.stage {
        Stage::Judge if request.seed.is_multiple_of(3) => says("Weak. Score: 0"),
        _ if request.seed.is_multiple_of(7) => says(""),
        _ => sound(request),
    };
    for seed in 0..6 {
        let mut desk = Desk::new(10);
        (desk.options.kind, desk.options.seed) = (Kind::Dpo, seed);
        loop {
            let (before, limit) = (desk.asked.len(), rng.random_range(1..15));
            (desk.options.max_calls, desk.options.concurrency) = (Some(limit), rng.random_range(1..6));
            match desk.run(uneven) {
                Ok(_) => break,
                Err(error) => assert_eq!(desk.asked.len() - before, limit, "{error}"),
            }
        }
        let seeds: std::collections::HashSet<_> = desk.asked.iter().map(|request| request.seed).collect();
        assert_eq!((seeds.len(), desk.rows().len()), (desk.asked.len(), 10));
    }
}

#[test]
fn following_the_advice_uses_the_replies_that_were_paid_for() {
    let mut desk = Desk::new(3);
    desk.run_with(Stage::Judge, says("Weak. Score: 1")).unwrap_err();
    desk.options.min_quality_score = 1;
    assert_eq!(desk.run(sound).unwrap().calls, 0);

    let (mut desk, mut cut_off) = (Desk::new(3), Reply::new("script", "It is"));
    cut_off.is_cut_off = true;
    desk.run_with(Stage::Answer, Ok(cut_off)).unwrap_err();
    desk.options.max_tokens *= 2;
    assert_eq!(desk.run(sound).unwrap().calls, 2 * 3);
}

#[test]
fn torn_lines_are_mended_and_a_removed_record_stays_out() {
    let mut desk = Desk::new(3);
    desk.run(sound).unwrap();
    let (whole, journal) = (desk.text(), desk.file.with_added_extension("journal"));
    // As after a crash in the middle of the last record, before the journal has heard of it.
    fs::write(&desk.file, &whole[..whole.len() - 30]).unwrap();
    let entries = fs::read_to_string(&journal).unwrap();
    fs::write(&journal, &entries[..entries.len() - 9]).unwrap();
    assert_eq!((desk.run(sound).unwrap().calls, desk.text()), (0, whole.clone()));

    fs::remove_file(&desk.file).unwrap();
    assert_eq!((desk.run(sound).unwrap().calls, desk.text()), (0, whole.clone()));

    let (removed, rest) = whole.split_once('\n').unwrap();
    fs::write(&desk.file, rest.trim_end()).unwrap();
    assert_eq!((desk.run(sound).unwrap().calls, desk.rows().len()), (3, 3));
    assert!(desk.text().starts_with(rest) && !desk.text().contains(removed));
}

#[test]
fn an_edit_made_during_a_run_is_kept() {
    let mut desk = Desk::new(1);
    desk.run(sound).unwrap();
    let (file, edited) = (desk.file.clone(), desk.text().replace("first", "corrected by the user"));
    desk.options.num_records = 2;
    desk.run(|request| fs::write(&file, &edited).map(|()| sound(request)).unwrap()).unwrap();
    assert!(desk.text().starts_with(&edited) && desk.rows().len() == 2);
}

#[test]
fn a_file_that_is_not_this_task_s_is_left_as_it_is() {
    let mut desk = Desk::new(1);
    desk.run(sound).unwrap();
    let own = desk.text();
    (desk.options.num_records, desk.asked) = (5, Vec::new());
    for (text, cause) in [
        ("{\"text\": \"mine\"}\n".into(), "line 1: it is not a record that synth wrote"),
        ("my notes".into(), "line 1: it is not JSON"),
        (format!("{own}{{\"id\":\"torn\n{own}"), "line 2: it is not JSON"),
        (own.replace("\"task_hash\":\"", "\"task_hash\":\"0"), "another --task"),
        (own.replace("\"format_version\":1", "\"format_version\":2"), "a newer temper"),
    ] {
        fs::write(&desk.file, &text).unwrap();
        let message = desk.run(sound).unwrap_err().to_string();
        assert!(message.contains(cause) && desk.text() == text && desk.asked.is_empty(), "{message}");
    }
}

#[test]
fn a_second_run_is_kept_out_and_a_stop_keeps_what_has_come() {
    let (mut desk, stop) = (Desk::new(1), AtomicBool::new(false));
    let (options, file) = (desk.options.clone(), desk.file.clone());
    let mut teacher = synth::from_fn("script", |request| {
        let second = synth::generate(&options, &file, &mut synth::from_fn("other", sound), None, |_| {});
        assert!(second.unwrap_err().to_string().contains("another run is writing it"));
        stop.store(request.stage == Stage::Answer, Ordering::SeqCst);
        sound(request)
    });
    let stopped = synth::generate(&options, &file, &mut teacher, Some(&stop), |_| {});
    assert!(stopped.unwrap_err().to_string().starts_with("stopped"));
    assert_eq!(desk.run(sound).unwrap().calls, 1);
}
