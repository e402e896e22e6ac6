//! Every column is used, or accounted for.

use chat_data::{Columns, Task};
use serde_json::{Value, json};

use crate::support::{Bench, assert_says, chat, untagged};

const PROSE: &str = "The ferry leaves at nine each day.";

fn exchange(question: &str, answer: &str) -> [String; 1] {
    [format!("(user\n{question})(assistant\n«{answer})»")]
}

fn with_columns(columns: &str) -> Bench {
    let mut bench = Bench::new();
    bench.options.columns = Some(columns.parse().unwrap());
    bench
}

#[test]
fn a_column_with_a_plain_meaning_is_used() {
    let listed = "Q\n\nA. x\nB. y";
    for (row, question, answer) in [
        (json!({"instruction": "I", "question": "Q", "answer": "A"}), "I\n\nQ", "A"),
        (json!({"instruction": "I", "text": "T", "output": "A"}), "I\n\nT", "A"),
        (json!({"instruction": "I", "text": "### I ### A", "output": "A"}), "I", "A"),
        (json!({"question": "Q", "choices": ["x", "y"], "answer": 1}), listed, "B. y"),
        (json!({"question": "Q", "options": "['A) x', 'B) y']", "answer": "0"}), listed, "A. x"),
        (json!({"question": "Q", "options": {"A": "x", "B": "y"}, "answer": "y"}), listed, "y"),
        (
            json!({"question": "Q", "choices": {"text": ["x", "y"], "label": ["A", "B"]}, "answerKey": "B"}),
            listed,
            "B",
        ),
        (json!({"question": "Q (A) x (B) y", "choices": ["x", "y"], "answer": "B"}), "Q (A) x (B) y", "B"),
        (json!({"Question": "Q", "Complex_CoT": "R", "Response": "A"}), "Q", "<think>\nR\n</think>\n\nA"),
    ] {
        assert_eq!(Bench::new().shown(row.clone()), exchange(question, answer), "{row}");
    }
    let bench = Bench::with_template(&untagged("thinking"));
    let row = json!({"question": "Q", "reasoning": "R", "answer": "A"});
    assert_eq!(bench.shown(row), exchange("Q", "<think>\nR\n</think>\n\nA"));
    assert_eq!(bench.shown(json!({"prompt": "P:", "input": "I", "output": " A"})), ["<s>P:\n\nI« A</s>»"]);
    assert_says(
        &bench.refusal(&[json!({"question": "Q", "choices": ["x"], "answer": 1})]),
        &["count from 0"],
    );
}

#[test]
fn pairs_take_their_system_prompt_and_openai_s_form() {
    let bench = Bench { task: Task::Preference, ..Bench::new() };
    let sides = |start: &str| ["A", "R"].map(|answer| format!("{start}(user\nQ)(assistant\n«{answer})»"));
    let pair = |system| json!({"system": system, "prompt": "Q", "chosen": "A", "rejected": "R"});
    assert_eq!(bench.shown(pair("S")), sides("(system\nS)"));
    assert_eq!(bench.shown(pair("")), sides(""));
    let answer = |text| json!([{"role": "assistant", "content": text}]);
    let row =
        json!({"input": chat(&["Q"]), "preferred_output": answer("A"), "non_preferred_output": answer("R")});
    assert_eq!(bench.shown(row), sides(""));
    let [chosen, rejected] = ["A", "R"].map(|answer| chat(&["Q", answer])["messages"].take());
    assert_eq!(bench.shown(json!({"chosen_messages": chosen, "rejected_messages": rejected})), sides(""));
}

#[test]
fn unread_content_stops_the_run_with_a_line_that_works() {
    let mut bench = Bench::new();
    bench.options.skip_invalid = true;
    let rows = [
        json!({"Body": PROSE, "Question": "Q", "Answer": "A", "hint": ""}),
        json!({"Body": "", "Question": "q", "Answer": "a", "hint": "渡し船は毎朝九時に港を出発します"}),
    ];
    let refusal = bench.refusal(&rows);
    assert_says(&refusal, &["rows.jsonl:1: `Body` holds text", "`hint`", "--ignore-columns Body hint"]);
    let line = refusal.split("--columns '").nth(1).unwrap().split('\'').next().unwrap();
    assert_eq!(with_columns(line).shown(rows[0].clone()), exchange(&format!("{PROSE}\n\n\n\nQ"), "A"));
    for ignored in [vec!["body".into(), "hint".into()], vec!["*".into()]] {
        bench.options.ignore_columns = ignored;
        let dataset = bench.load(&rows).unwrap();
        assert_eq!(bench.show_all(&dataset)[..1], exchange("Q", "A"));
        assert_eq!(dataset.summary().notices, ["columns that are not read: `Body`, `hint`"]);
    }
}

#[test]
fn a_class_beside_text_has_two_readings() {
    let row = json!({"text": "T", "label": "billing"});
    let lines = ["--columns question=text,answer=label", "--columns text=text"];
    assert_says(&Bench::new().refusal(std::slice::from_ref(&row)), &lines);
    assert_eq!(with_columns("question=text,answer=label").shown(row.clone()), exchange("T", "billing"));
    assert_eq!(with_columns("text=text").shown(row), ["«<s>T</s>»"]);
    assert_says(
        &Bench::new().refusal(&[json!({"text": "T", "answer": 4})]),
        &["question=text,answer=answer"],
    );
}

#[test]
fn raw_text_beside_an_unknown_column_names_the_other_reading() {
    let notices = |row| Bench::new().load(&[row]).unwrap().summary().notices.join("\n");
    assert_says(
        &notices(json!({"text": "T", "team": "billing"})),
        &["`team`", "question=text,answer=COLUMN"],
    );
    assert_eq!(notices(json!({"text": "T"})), "");
}

#[test]
fn media_stop_every_task_until_they_are_named() {
    let mut row = chat(&["<image>Q", "A"]);
    for task in [Task::Supervised, Task::Prompts] {
        let mut bench = Bench { task, ..Bench::new() };
        row["images"] = json!([]);
        bench.load(std::slice::from_ref(&row)).unwrap();
        (row["images"], bench.options.ignore_columns) = (json!(["a.png"]), vec!["*".into()]);
        assert_says(&bench.refusal(std::slice::from_ref(&row)), &["`images` holds images"]);
        bench.options.ignore_columns = vec!["images".into()];
        bench.load(std::slice::from_ref(&row)).unwrap();
    }
}

#[test]
fn metadata_and_repeats_are_listed_once_and_need_nothing() {
    let mut bench = Bench::new();
    bench.options.ignore_columns = vec!["typo".into()];
    let mut row = chat(&[PROSE, "A"]);
    for (name, value) in
        [("prompt", json!(PROSE)), ("score", json!(0.5)), ("license", json!("Anyone may use all of it"))]
    {
        row[name] = value;
    }
    let expected = [
        "columns that are not read: `license`, `prompt`, `score`",
        "columns that are in --ignore-columns, but in no row: `typo`",
    ];
    assert_eq!(bench.load(&[row.clone(), row]).unwrap().summary().notices, expected);
}

#[test]
fn a_row_that_is_an_example_and_a_pair_serves_as_either() {
    let answer = |which| format!("{which} {PROSE}");
    let rows = [json!({"instruction": "Q", "output": answer(1), "chosen": answer(2), "rejected": answer(3)})];
    for (task, unread) in [(Task::Supervised, "`chosen`, `rejected`"), (Task::Preference, "`output`")] {
        let dataset = Bench { task, ..Bench::new() }.load(&rows).unwrap();
        assert_eq!(dataset.summary().notices, [format!("columns that are not read: {unread}")]);
    }
}

#[test]
fn templates_and_paths_build_a_field_from_several_columns() {
    let row = |context| json!({"title": "T", "context": context, "answers": {"text": ["A", "B"]}});
    let columns = r"question={title}, {{see}}:\n{context}||{title}?,answer=answers.text.1";
    assert_eq!(with_columns(columns).shown(row("C")), exchange("T, {see}:\nC", "B"));
    assert_eq!(with_columns(columns).shown(row("")), exchange("T?", "B"));
    assert_eq!(with_columns("text={title}: {answers.text}").shown(row("")), ["«<s>T: A\nB</s>»"]);
    assert_says(&with_columns("text={body}").refusal(&[row("")]), &["--columns names `body`"]);

    let parsed: Columns = columns.parse().unwrap();
    assert_eq!(serde_json::from_value::<Columns>(json!(parsed)).unwrap(), parsed);
    assert!("question={title".parse::<Columns>().is_err());

    let (bench, mut rows) = (with_columns("system=persona"), [chat(&["Q", "A"]), chat(&["q", "a"])]);
    assert_says(&bench.refusal(&rows), &["`persona`, but no row has it"]);
    rows[1]["persona"] = "S".into();
    assert!(bench.show_all(&bench.load(&rows).unwrap())[1].starts_with("(system\nS)"));
}

#[test]
fn rows_of_tokens_are_taken_as_they_are() {
    let labels = |row: Value| -> Vec<i64> {
        Bench::new().load(&[row]).unwrap().example(0).sequence.labels().collect()
    };
    let padded =
        json!({"input_ids": [9, 8, 7, 0], "labels": [-100, 8, 7, 0], "attention_mask": [1, 1, 1, 0]});
    assert_eq!(labels(padded.clone()), [-100, 8, 7]);
    assert_eq!(labels(json!({"input_ids": [9, 8, 7], "completion_mask": [0, 0, 1]})), [-100, -100, 7]);
    assert_eq!(labels(json!({"input_ids": "[9, 8]"})), [9, 8]);
    assert_says(&Bench::new().refusal(&[json!({"input_ids": [9, 8], "labels": [8, -100]})]), &["unshifted"]);
    assert_says(&Bench::new().refusal(&[json!({"input_ids": [9, 8], "labels": [9]})]), &["has 1 items"]);
}

#[test]
fn numbers_keep_their_spelling() {
    let bench = Bench::with_template(&untagged("thinking"));
    let shown =
        |row: String| bench.show_all(&bench.splits(&bench.write("a.jsonl", row)).unwrap().train).concat();
    for number in
        ["1.10", "1e5", "100.0", "-0", "0.00001", "12345678901234567890123", "0.1234567890123456789012"]
    {
        assert_says(
            &shown(format!(r#"{{"question": "1.50", "answer": {number}}}"#)),
            &["\n1.50)", &format!("\n{number})")],
        );
        let object = format!(r#"{{"n": [{number}]}}"#);
        for arguments in [object.clone(), json!(object).to_string()] {
            let call = format!(
                r#"{{"role": "assistant", "tool_calls": [{{"function": {{"name": "f", "arguments": {arguments}}}}}]}}"#
            );
            assert_says(&shown(format!(r#"[{{"role": "user", "content": "Q"}}, {call}]"#)), &[&object]);
        }
    }
    let bench = Bench { task: Task::Prompts, ..Bench::new() };
    let path = bench.write("a.jsonl", r#"{"question": "Q", "answer": 1.10, "price": 2.50}"#);
    let columns = bench.splits(&path).unwrap().train.example(0).columns;
    assert_eq!(Value::from(columns), json!({"answer": "1.10", "price": 2.5}));
}
