//! What each task takes from each shape of row.

use chat_data::{Columns, Task, WarningKind};
use serde_json::{Value, json};

use crate::support::{Bench, assert_says, chat, untagged, warnings};

const ANSWERED: &str = "(user\nQ)(assistant\n«A)»";
const REJECTED: &str = "(user\nQ)(assistant\n«R)»";

fn turn(role: &str, content: &str) -> Value {
    json!({"role": role, "content": content})
}

fn bench(task: Task) -> Bench {
    Bench { task, ..Bench::new() }
}

#[test]
fn every_spelling_of_one_chat_gives_the_same_example() {
    let parts = json!([{"type": "text", "text": ""}, {"type": "text", "text": "Q"}]);
    let spellings = [
        chat(&["Q", "A"]),
        json!([turn("user", "Q"), turn("assistant", "A")]),
        json!({"messages": chat(&["Q", "A"])["messages"].to_string(), "prompt": "unused"}),
        json!({"messages": [{"role": "user", "content": parts}, {"role": "assistant", "content": "A", "tool_calls": null}]}),
        json!({"Messages ": [{"Role": "USER", "Content": "Q"}, {"Role": "Assistant", "Content": "A"}]}),
        json!({"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}], "tools": "[]"}),
        json!({"instruction": "Q", "input": "", "output": "A", "text": "unused"}),
        json!({"instruction": "Q", "input": null, "response": "A", "label": true}),
        json!({"input": "Q", "output": "A"}),
        json!({"Question": "Q", "Answer": "A", "messages": null}),
        json!({"prompt": [turn("user", "Q")], "completion": [turn("assistant", "A")]}),
        json!({"prompt": [turn("user", "Q")], "completion": "A"}),
    ];
    for row in spellings {
        assert_eq!(Bench::new().shown(row.clone()), [ANSWERED], "{row}");
    }
}

#[test]
fn instruction_rows_take_their_input_history_and_system_prompt() {
    let mut bench = Bench::new();
    bench.options.system_prompt = Some("S".into());
    let rows = [
        json!({"instruction": "Add", "input": 12, "output": 3.5}),
        json!({"instruction": "Q", "output": "A", "system": "Own", "history": [["q", "a"]]}),
    ];
    let dataset = bench.load(&rows).unwrap();
    let expected = [
        "(system\nS)(user\nAdd\n\n12)(assistant\n«3.5)»",
        "(system\nOwn)(user\nq)(assistant\n«a)»(user\nQ)(assistant\n«A)»",
    ];
    assert_eq!(bench.show_all(&dataset), expected);
    assert_eq!(warnings(&dataset), [(WarningKind::SystemPromptUnused, vec![2])]);
    assert_eq!(dataset.summary().shapes["instruction/output"], 2);
}

#[test]
fn plain_rows_get_no_template_one_bos_and_one_eos() {
    let bench = Bench::new();
    assert_eq!(bench.shown(json!({"prompt": "Q:", "completion": " A"})), ["<s>Q:« A</s>»"]);
    assert_eq!(bench.shown(json!({"prompt": "<s>Q:", "completion": " A</s>"})), ["<s>Q:« A</s>»"]);
    assert_eq!(bench.shown(json!({"text": "T", "url": "u"})), ["«<s>T</s>»"]);
    assert_eq!(bench.shown(json!({"text": "<s>T</s>"})), ["«<s>T</s>»"]);
}

#[test]
fn tool_calls_are_the_same_in_every_spelling() {
    let bench = Bench::with_template(&untagged("thinking"));
    let function = json!({"name": "f"});
    let openai = |arguments: Value| {
        let call = json!({"role": "assistant", "content": null, "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]});
        let tools = json!([{"type": "function", "function": function}]);
        json!({"tools": tools, "messages": [turn("user", "Q"), call, {"role": "tool", "content": {"r": [1]}}]})
    };
    let sharegpt = json!({"tools": json!([function]).to_string(), "conversations": [
        {"from": "human", "value": "Q"},
        {"from": "function_call", "value": r#"{"name": "f", "arguments": {"z": "é", "a": 1}}"#},
        {"from": "observation", "value": r#"{"r": [1]}"#},
    ]});
    let expected = "(system\nTools: [{\"type\": \"function\", \"function\": {\"name\": \"f\"}}])(user\nQ)(assistant\n\
                    «<think>\n\n</think>\n\n<call>f{\"z\": \"é\", \"a\": 1}</call>)»(tool\n{\"r\": [1]})";
    for row in [openai(json!({"z": "é", "a": 1})), openai(r#"{"z":"\u00e9","a":1}"#.into()), sharegpt] {
        assert_eq!(bench.shown(row.clone()), [expected], "{row}");
    }
    assert_says(&bench.refusal(&[openai("{z".into())]), &["turn 2", "`arguments`", "not valid JSON"]);
}

#[test]
fn every_spelling_of_one_pair_gives_the_same_two_sides() {
    let side = |answer| chat(&["Q", answer])["messages"].clone();
    let gpt = |answer| json!({"from": "gpt", "value": answer});
    let spellings = [
        json!({"instruction": "Q", "input": "", "output": "unused", "chosen": "A", "rejected": "R"}),
        json!({"question": "Q", "answer": "A", "rejected": "R"}),
        json!({"conversations": [{"from": "human", "value": "Q"}], "chosen": gpt("A"), "rejected": gpt("R")}),
        json!({"prompt": [turn("user", "Q")], "chosen": [turn("assistant", "A")], "rejected": "R"}),
        json!({"chosen": side("A"), "rejected": side("R")}),
        json!({"prompt": "Q", "messages": side("A"), "chosen": side("A"), "rejected": side("R")}),
        json!({"messages": side("A"), "rejected": "R"}),
    ];
    let bench = bench(Task::Preference);
    for row in spellings {
        assert_eq!(bench.shown(row.clone()), [ANSWERED, REJECTED], "{row}");
    }
    let plain = ["<s>Q:« A</s>»", "<s>Q:« R</s>»"];
    assert_eq!(bench.shown(json!({"prompt": "Q:", "chosen": " A", "rejected": " R"})), plain);
    assert_eq!(bench.shown(json!({"chosen": "Q: A", "rejected": "Q: R"})), plain);
    let different = json!({"chosen": side("A"), "rejected": chat(&["Other", "R"])["messages"]});
    assert_says(&bench.refusal(&[different]), &["no prompt"]);
}

#[test]
fn a_pair_needs_its_rejected_answer_or_a_default() {
    let mut bench = bench(Task::Preference);
    let rows =
        [json!({"question": "Q", "chosen": "A", "rejected": ""}), json!({"question": "q", "chosen": "R"})];
    assert_says(&bench.refusal(&rows), &["/rows.jsonl:1:", "no `rejected`", "--default-rejected"]);
    bench.options.default_rejected = Some("R".into());
    let dataset = bench.load(&rows).unwrap();
    assert_eq!(bench.show_all(&dataset)[..2], [ANSWERED, REJECTED]);
    assert_eq!(warnings(&dataset), [(WarningKind::IdenticalPair, vec![2])]);
}

#[test]
fn supervised_training_on_pairs_says_that_it_takes_the_chosen_answer() {
    let bench = Bench::new();
    let dataset = bench.load(&[json!({"question": "Q", "chosen": "A", "rejected": "R"})]).unwrap();
    assert_eq!(bench.show_all(&dataset), [ANSWERED]);
    assert_eq!(warnings(&dataset), [(WarningKind::ChosenOnly, vec![1])]);
}

#[test]
fn a_bare_prompt_keeps_its_other_columns() {
    let bench = bench(Task::Prompts);
    let rows = [
        json!({"Question": "Q", "Answer": 4, "Tags": ["x"]}),
        chat(&["Q", "A"]),
        json!({"prompt": "2 + 2 =", "answer": "4", "id": 7}),
    ];
    let dataset = bench.load(&rows).unwrap();
    assert_eq!(bench.show_all(&dataset), ["(user\nQ)(assistant\n", "(user\nQ)(assistant\n", "<s>2 + 2 ="]);
    let columns: Vec<_> = dataset.examples().map(|example| Value::from(example.columns)).collect();
    assert_eq!(
        columns,
        [json!({"answer": 4, "Tags": ["x"]}), json!({"answer": "A"}), json!({"answer": "4", "id": 7})]
    );
}

#[test]
fn every_shape_with_an_answer_gives_its_prompt_and_that_reference() {
    let side = |answer| chat(&["Q", answer])["messages"].clone();
    let (templated, plain) = ("(user\nQ)(assistant\n", "<s>Q");
    let rows = [
        (json!({"instruction": "Q", "response": "A"}), templated),
        (json!({"prompt": [turn("user", "Q")], "solution": "A"}), templated),
        (json!({"prompt": "Q", "completion": [turn("assistant", "A")]}), templated),
        (json!({"prompt": "Q", "completion": "A"}), plain),
        (json!({"question": "Q", "chosen": "A", "rejected": "R"}), templated),
        (json!({"prompt": "Q", "chosen": side("A"), "rejected": side("R")}), templated),
        (json!({"chosen": side("A"), "rejected": side("R")}), templated),
        (json!({"chosen": "QA", "rejected": "QR"}), plain),
    ];
    let bench = bench(Task::Prompts);
    for (row, prompt) in rows {
        let example = bench.load(std::slice::from_ref(&row)).unwrap().example(0);
        assert_eq!(
            (&*bench.show(&example.sequence), &example.columns["answer"]),
            (prompt, &json!("A")),
            "{row}"
        );
    }
}

#[test]
fn columns_override_detection() {
    let mut bench = Bench::new();
    let row = json!({"Title": "Q", "text": "A", "answer": "unused"});
    bench.options.columns = Some("question=title, answer=text".parse().unwrap());
    assert_eq!(bench.shown(row.clone()), [ANSWERED]);
    bench.options.columns = Some("text=title".parse().unwrap());
    assert_eq!(bench.shown(row.clone()), ["«<s>Q</s>»"]);
    bench.options.columns = Some("text=body".parse().unwrap());
    assert_says(&bench.refusal(&[row]), &["--columns names `body`", "`Title`"]);
    for bad in ["title", "title=question", "text=", "answer=a,output=b"] {
        assert!(bad.parse::<Columns>().is_err(), "{bad}");
    }
}

#[test]
fn a_bad_row_is_named_or_skipped_and_listed() {
    let image = json!([{"type": "image_url", "image_url": "u"}]);
    let cases = [
        (json!({"title": "Q", "body\u{1b}": "A"}), r"unknown shape; the columns are `title`, `body\u{1b}`"),
        (chat(&["Q"]), "no assistant turn"),
        (json!({"messages": []}), "no turns"),
        (json!({"messages": "hello"}), "list of turns"),
        (json!({"messages": [turn("narrator", "Q")]}), "turn 1: unknown role \"narrator\""),
        (
            json!({"messages": [turn("user", "Q"), {"role": "assistant", "content": null}]}),
            "turn 2: has no `content`",
        ),
        (json!({"messages": [{"role": "user", "content": image}]}), "only text"),
        (
            json!({"messages": [{"role": "assistant", "content": "A", "weight": 0.5}]}),
            "`weight` must be 0 or 1",
        ),
        (json!({"question": "Q", "answer": null}), "`answer` (null)"),
        (json!({"question": "Q", "answer": ["A"]}), "`answer` should be text"),
        (json!({"input_ids": [1, 99_999]}), "99999, which is no token"),
        (json!({"question": " ", "answer": "A"}), "question is empty"),
        (json!({"instruction": null, "input": "x", "output": "A"}), "`instruction` is null"),
        (json!(3), "must be a JSON object"),
    ];
    let mut bench = Bench::new();
    for (row, cause) in &cases {
        assert_says(&bench.refusal(&[chat(&["Q", "A"]), row.clone()]), &["/rows.jsonl:2: ", cause]);
    }

    bench.options.skip_invalid = true;
    let mut rows: Vec<_> = cases.iter().map(|case| case.0.clone()).collect();
    assert_says(&bench.refusal(&rows), &["the dataset is empty", "14 rows skipped as invalid", "and 4 more"]);
    rows.push(chat(&["Q", "A"]));
    let dataset = bench.load(&rows).unwrap();
    assert_eq!(bench.show_all(&dataset), [ANSWERED]);
    assert_eq!(warnings(&dataset), [(WarningKind::Invalid, (1..=14).collect())]);
    assert_says(&format!("{:#}", dataset.summary().warnings[0]), &cases.map(|case| case.1));
}

#[test]
fn rows_with_nothing_to_learn_are_counted() {
    let rows = [
        json!({"question": "Q", "answer": "A"}),
        json!({"question": "Q", "answer": "bad", "label": false}),
        json!({"question": "Q", "answer": "worse", "label": "FALSE"}),
        json!({"text": " \n"}),
        json!({"question": "Q", "answer": ""}),
    ];
    let dataset = Bench::new().load(&rows).unwrap();
    let expected = [
        (WarningKind::LabelFalse, vec![2, 3]),
        (WarningKind::Blank, vec![4]),
        (WarningKind::EmptyAnswer, vec![5]),
    ];
    assert_eq!((dataset.len(), warnings(&dataset)), (2, expected.to_vec()));
}
