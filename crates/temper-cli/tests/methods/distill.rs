//! Distillation's teachers, rows and refusals.

use serde_json::json;

use super::assert_matches_trl;
use crate::common::{Scratch, copy_fixture, edit, fixtures};

const DISTILL: &str = "--method distill --device cpu --model qwen3";
const CHATS: &str = "--dataset chats.jsonl";

#[test]
fn ten_steps_match_trl_however_they_are_split() {
    assert_matches_trl("distill", "");
    assert_matches_trl("distill", "--micro-batch-tokens 100");
}

#[test]
fn a_teacher_on_the_students_base_is_held_once_and_teaches_the_same() {
    let (scratch, options) = (Scratch::new(), format!("{DISTILL} {CHATS} --teacher-adapter qwen3/adapter"));
    copy_fixture(&scratch, "qwen3", "copy");
    let teachers = [("shared", ""), ("apart", "--teacher-model @copy")];
    let [shared, apart] = teachers.map(|(name, teacher)| {
        let (_, said) = scratch
            .succeed(&format!("train {options} {teacher} --lr 5e-3 --max-steps 20 --output-dir @{name}"));
        let plan = scratch.json(&format!("plan {options} {teacher} --json"));
        (said.contains("teacher model: "), plan["memory"]["weights"].as_f64().unwrap())
    });
    assert!(!shared.0 && apart.0 && apart.1 > 1.3 * shared.1, "{shared:?} {apart:?}");
    assert!(scratch.adapter_bytes("shared") == scratch.adapter_bytes("apart"));

    let kl = |adapter| {
        scratch.json(&format!("eval {options} {adapter} --beta 0.5 --json"))["kl"].as_f64().unwrap()
    };
    assert!(kl("--adapter @shared/adapter") < 0.7 * kl("") && kl("--adapter qwen3/adapter").abs() < 1e-6);
    for (_, teacher) in teachers {
        let found = scratch.json(&format!("bench {options} {teacher} --max-length 16 --smoke --json"));
        assert!(found["steps"][0]["loss"].as_f64().unwrap() > 0.0);
    }
}

#[test]
fn the_student_learns_from_its_own_answers_to_bare_prompts() {
    let scratch = Scratch::new();
    let rows: String =
        (0..8).map(|row| format!("{}\n", json!({"question": format!("Tea for {row}?")}))).collect();
    std::fs::write(scratch.path("bare.jsonl"), rows).unwrap();
    let options =
        format!("{DISTILL} --dataset @bare.jsonl --teacher-model llama --beta 1 --max-new-tokens 4");
    scratch.fail(
        &format!("train {options} --lmbda 0.5 --output-dir @out"),
        1,
        "bare.jsonl:1: the row has no answer",
    );
    scratch.succeed(&format!("train {options} --lmbda 1 --lr 5e-3 --max-steps 12 --output-dir @out"));
    assert_eq!(scratch.lines("out/completions.jsonl").len(), 12 * 8);
    let loss = |adapter| scratch.json(&format!("eval {options} --lmbda 1 {adapter} --json"))["loss"].as_f64();
    assert!(loss("--adapter @out/adapter") < loss(""));
}

#[test]
fn a_wrong_or_changed_teacher_is_refused() {
    let (scratch, train) = (Scratch::new(), format!("train {DISTILL} {CHATS} --output-dir @out"));
    copy_fixture(&scratch, "qwen2", "teacher");
    edit(&scratch, "teacher/tokenizer.json", |tokenizer| {
        let tokens = &mut tokenizer["model"]["vocab"];
        (tokens["a"], tokens["b"]) = (tokens["b"].clone(), tokens["a"].clone());
    });
    for (options, cause) in [
        ("", "is needed; give a folder"),
        ("--teacher-model qwen3", "nothing to learn from itself"),
        ("--teacher-model llama --beta 2", "--beta"),
        ("--teacher-model llama --lmbda -1", "--lmbda"),
        ("--teacher-model @teacher", "choose a teacher with the same tokenizer"),
    ] {
        scratch.fail(&format!("{train} {options}"), 2, cause);
    }
    scratch.fail(&format!("{train} --teacher-model llama --loss-on all --lmbda 0.1"), 1, "has no prompt");

    let replace = |file: &str, from: &str| {
        std::fs::copy(fixtures().join(from).join(file), scratch.path("teacher").join(file))
    };
    replace("tokenizer.json", "qwen2").unwrap();
    let train = format!("{train} --teacher-model @teacher --lr-scheduler-type constant");
    scratch.succeed(&format!("{train} --max-steps 1"));
    for file in ["config.json", "model.safetensors"] {
        replace(file, "qwen3").unwrap();
    }
    scratch.fail(&format!("{train} --max-steps 2"), 1, "the teacher's weights have changed");
}
