//! Rows longer than the limit. In the fixture tokenizer each capital letter here is one token.

use chat_data::{Task, Truncation, WarningKind};
use serde_json::{Value, json};

use crate::support::{Bench, assert_says, warnings};

fn limited(task: Task, truncation: Truncation) -> Bench {
    let mut bench = Bench { task, ..Bench::new() };
    (bench.options.max_length, bench.options.truncation) = (6, truncation);
    bench
}

fn rows() -> [Value; 3] {
    [
        json!({"prompt": "JK", "completion": "XZ"}),
        json!({"prompt": "JKJ", "completion": "XZX"}),
        json!({"prompt": "JKJKJ", "completion": "X", "id": "long-one"}),
    ]
}

#[test]
fn right_cuts_the_end_and_names_a_row_that_loses_its_whole_answer() {
    let bench = limited(Task::Supervised, Truncation::Right);
    let dataset = bench.load(&rows()).unwrap();
    assert_eq!(bench.show_all(&dataset), ["<s>JK«XZ</s>»", "<s>JKJ«XZ»"]);
    assert_eq!(warnings(&dataset), [(WarningKind::AnswerCutOff, vec![3]), (WarningKind::Truncated, vec![2])]);
    assert_says(&dataset.summary().warnings[0].to_string(), &["rows.jsonl:3 (id long-one)"]);
    assert_says(
        &bench.refusal(&rows()[2..]),
        &["the dataset is empty", "rows.jsonl:1 (id long-one)", "--max-length"],
    );
}

#[test]
fn left_drop_and_error_do_as_they_say() {
    let bench = limited(Task::Supervised, Truncation::Left);
    assert_eq!(
        bench.show_all(&bench.load(&rows()).unwrap()),
        ["<s>JK«XZ</s>»", "KJ«XZX</s>»", "KJKJ«X</s>»"]
    );

    let dataset = limited(Task::Supervised, Truncation::Drop).load(&rows()).unwrap();
    assert_eq!((dataset.len(), warnings(&dataset)), (1, vec![(WarningKind::TooLong, vec![2, 3])]));

    let mut bench = limited(Task::Supervised, Truncation::Error);
    bench.options.skip_invalid = true;
    assert_says(&bench.refusal(&rows()), &["/rows.jsonl:2:", "takes 8 tokens and the limit is 6"]);
}

#[test]
fn raw_text_is_split_into_chunks_that_each_predict_something() {
    let bench = limited(Task::Supervised, Truncation::Error);
    let dataset = bench.load(&[json!({"text": "JKXZJKXZ"}), json!({"text": "JKXZK"})]).unwrap();
    assert_eq!(bench.show_all(&dataset), ["«<s>JKXZJ»", "«KXZ</s>»", "«<s>JKXZK»", "«K</s>»"]);
    assert_eq!(warnings(&dataset), [(WarningKind::Chunked, vec![1, 2])]);
}

#[test]
fn a_pair_keeps_one_prompt_and_two_different_answers() {
    let pair = |prompt, chosen, rejected| json!({"prompt": prompt, "chosen": chosen, "rejected": rejected});
    let rows = [pair("JKJ", "X", "ZZZ"), pair("JKJ", "XXZ", "XXK")];
    let bench = limited(Task::Preference, Truncation::Right);
    let dataset = bench.load(&rows).unwrap();
    assert_eq!(bench.show_all(&dataset), ["<s>JKJ«X</s>»", "<s>JKJ«ZZ»"]);
    assert_eq!(warnings(&dataset), [(WarningKind::AnswerCutOff, vec![2]), (WarningKind::Truncated, vec![1])]);
    assert_eq!((dataset.summary().tokens, dataset.summary().longest), (12, 6));

    let bench = limited(Task::Preference, Truncation::Left);
    assert_eq!(bench.shown(rows[0].clone()), ["KJ«X</s>»", "KJ«ZZZ</s>»"]);
    assert_eq!(bench.shown(pair("JKJ", "X", "ZZZZZZZ")), ["J«X</s>»", "J«ZZZZZ»"]);
}

#[test]
fn a_long_prompt_is_left_out_unless_its_start_may_go() {
    let rows = [json!({"prompt": "JKJKJKXZ"}), json!({"prompt": "JK"})];
    for truncation in [Truncation::default(), Truncation::Right] {
        let bench = limited(Task::Prompts, truncation);
        let dataset = bench.load(&rows).unwrap();
        assert_eq!(bench.show_all(&dataset), ["<s>JK"]);
        assert_eq!(warnings(&dataset), [(WarningKind::TooLong, vec![1])]);
    }
    let mut stored = limited(Task::Prompts, Truncation::default());
    stored.options.legacy_rows = true;
    for bench in [limited(Task::Prompts, Truncation::Left), stored] {
        let dataset = bench.load(&rows).unwrap();
        assert_eq!(bench.show_all(&dataset), ["JKJKXZ", "<s>JK"]);
        assert_eq!(warnings(&dataset), [(WarningKind::PromptTruncated, vec![1])]);
    }
}

#[test]
fn training_stops_where_most_rows_would_lose_their_end() {
    let mut bench = limited(Task::Supervised, Truncation::default());
    let mut rows = rows().to_vec();
    assert_eq!(bench.load(&rows[..2]).unwrap().len(), 2);
    // Raw text counts on neither side.
    rows.extend(["J", "K", "JKJKJKJKJKJK"].map(|text| json!({ "text": text })));
    assert_says(&bench.refusal(&rows), &["2 of 3 rows", "--max-length 8,", "--truncation right"]);
    bench.options.max_length = 8;
    assert_eq!(warnings(&bench.load(&rows).unwrap()), [(WarningKind::Chunked, vec![6])]);
}
