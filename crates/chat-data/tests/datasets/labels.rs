//! Rows for KTO, and for distillation, whose rows may have no answer.

use chat_data::Task;
use serde_json::{Value, json};

use crate::support::{Bench, assert_says, chat};

fn bench(task: Task) -> Bench {
    Bench { task, ..Bench::new() }
}

fn with_label(mut row: Value, label: impl Into<Value>) -> Value {
    row["label"] = label.into();
    row
}

#[test]
fn each_shape_of_row_gives_labelled_answers() {
    let (bench, plain) = (bench(Task::Labelled), json!({"prompt": "2+2=", "completion": "5"}));
    let rows = [
        with_label(chat(&["a", "b", "c", "d"]), false),
        with_label(json!({"question": "q", "answer": "r"}), "True"),
        with_label(plain, 0),
        json!({"question": "q", "chosen": "good", "rejected": "bad"}),
    ];
    let dataset = bench.load(&rows).unwrap();
    let labels: Vec<_> = dataset.examples().map(|example| example.label().unwrap()).collect();
    assert_eq!((labels, dataset.summary().rows), (vec![false, true, false, true, false], 4));
    let shown = bench.show_all(&dataset);
    // Only a chat's last answer is judged.
    assert!(
        shown[0].ends_with("(assistant\nb)(user\nc)(assistant\n«d)»") && shown[0].matches('«').count() == 1
    );
    assert!(
        shown[2].ends_with("2+2=«5</s>»") && shown[3].ends_with("«good)»") && shown[4].ends_with("«bad)»")
    );
    assert!(dataset.summary().warnings.is_empty());
}

#[test]
fn a_label_is_part_of_the_data_and_must_be_plain() {
    let (bench, row) = (bench(Task::Labelled), chat(&["a", "b"]));
    let hash = |label| bench.load(&[with_label(row.clone(), label)]).unwrap().summary().fingerprint.clone();
    assert_ne!(hash(true), hash(false));

    assert_says(&bench.refusal(std::slice::from_ref(&row)), &["no `label`", "--columns label=COLUMN"]);
    assert_says(&bench.refusal(&[with_label(row, 4)]), &["`label` is \"4\"", "true or 1"]);
    let both = json!({"question": "q", "chosen": "a", "rejected": "b", "label": true});
    assert_says(&bench.refusal(&[both]), &["both a label and a rejected answer"]);
}

#[test]
fn both_sides_of_a_pair_are_held_out_together() {
    let mut bench = bench(Task::Labelled);
    bench.options.eval_split = Some(3.0);
    let rows = Vec::from_iter((0..9).map(|row| json!({"question": row, "chosen": "a", "rejected": "b"})));
    let splits = bench.splits(&bench.write_rows("pairs.jsonl", &rows)).unwrap();
    let lines: Vec<_> = splits.eval.unwrap().examples().map(|example| example.origin.line).collect();
    assert!(lines.len() == 6 && lines.chunks(2).all(|pair| pair[0] == pair[1]) && splits.train.len() == 12);
}

#[test]
fn distillation_reads_answers_as_sft_does_and_bare_prompts_as_grpo_does() {
    let answered =
        [chat(&["a", "b", "c", "d"]), json!({"question": "q", "answer": "r"}), json!({"text": "Raw."})];
    let bare = [chat(&["a", "b", "c"]), json!({"question": "q"}), json!({"prompt": "Once"})];
    for (rows, task) in [(answered, Task::Supervised), (bare, Task::Prompts)] {
        for row in rows {
            assert_eq!(bench(Task::AnswersOrPrompts).shown(row.clone()), bench(task).shown(row));
        }
    }
}
