//! The keys and the parts of a turn.

use chat_data::{Task, WarningKind};
use serde_json::{Value, json};

use crate::support::{Bench, assert_says, chat, untagged, warnings};

fn flagged(turn: usize, key: &str, value: Value) -> Value {
    let mut row = chat(&["Q", "X", "q", "A"]);
    row["messages"][turn][key] = value;
    row
}

#[test]
fn every_tool_s_flag_masks_a_turn() {
    let bench = Bench::new();
    let shown = |first| [format!("(user\nQ)(assistant\n{first}(user\nq)(assistant\n«A)»")];
    for (key, off, on) in [
        ("loss", json!(false), json!(true)),
        ("train", json!("False"), json!(1)),
        ("loss_weight", json!(0.0), json!(1.0)),
        ("loss_mask", json!(0), json!(1)),
        ("masked", json!(true), json!(false)),
    ] {
        assert_eq!(bench.shown(flagged(1, key, off.clone())), shown("X)"), "{key}");
        assert_eq!(bench.shown(flagged(1, key, on)), shown("«X)»"), "{key}");
        assert_eq!(bench.shown(flagged(0, key, off)), shown("«X)»"), "{key}");
    }
}

#[test]
fn a_key_that_cannot_be_followed_stops_the_run_until_it_is_ignored() {
    for (turn, key, value) in [
        (1, "train_detail", json!([{"begin_offset": 0}])),
        (0, "loss", json!(true)),
        (1, "loss_weight", json!(0.5)),
        (1, "analysis", json!("First I look at the whole question.")),
        (0, "images", json!(["a.png"])),
    ] {
        let (mut bench, rows) = (Bench::new(), [flagged(turn, key, value)]);
        assert_says(&bench.refusal(&rows), &[&format!("--ignore-columns {key}")]);
        bench.options.ignore_columns = vec![key.into()];
        assert_eq!(bench.shown(rows[0].clone()), bench.shown(chat(&["Q", "X", "q", "A"])));
    }
}

#[test]
fn a_part_of_an_answer_is_masked_alone() {
    let part = |text, train| json!({"type": "text", "text": text, "train": train});
    let answer =
        json!([{"role": "assistant", "content": [part("JK", false), part("XZ", true), part("J", false)]}]);
    let question = json!([{"role": "user", "content": "JK"}]);
    let (bench, mut prompts) = (Bench::new(), Bench::new());
    prompts.task = Task::Prompts;
    for row in
        [json!({"messages": [question[0], answer[0]]}), json!({"prompt": question, "completion": answer})]
    {
        // A score expects only what the model learns to write.
        assert_eq!(prompts.load(std::slice::from_ref(&row)).unwrap().example(0).columns["answer"], "XZ");
        let dataset = bench.load(&[row]).unwrap();
        assert_eq!(bench.show_all(&dataset), ["(user\nJK)(assistant\nJK«XZ»J«)»"]);
        assert_eq!(warnings(&dataset), [(WarningKind::MutedTurn, vec![1])]);
    }
}

#[test]
fn calls_and_tools_mean_the_same_in_every_form() {
    let bench = Bench::with_template(&untagged("thinking"));
    let function = json!({"name": "f", "parameters": {"properties": {"a": {"type": "string"}}}});
    let tools = json!([{"type": "function", "function": function}]);
    let (question, result) =
        (json!({"role": "user", "content": "Q"}), json!({"role": "tool", "content": "T"}));
    let call = |arguments: Value| json!({"name": "f", "arguments": arguments});
    let answer = |arguments| json!({"role": "assistant", "reasoning_content": "R", "tool_calls": [{"function": call(arguments)}]});
    let parts = |role, parts: Value| json!({"role": role, "content": parts});
    let arguments = json!({"a": "x"});
    let expected =
        bench.shown(json!({"tools": tools, "messages": [question, answer(arguments.clone()), result]}));

    let mut padded = tools.clone();
    padded[0]["function"]["parameters"]["properties"]["b"] = Value::Null;
    let older =
        json!({"role": "assistant", "thinking": "R", "function_call": call(arguments.to_string().into())});
    let twice = json!(arguments.to_string()).to_string();
    let valued = json!([{"type": "reasoning", "value": "R"}, {"type": "tool_call", "value": call(arguments.clone()).to_string()}]);
    let blocks = json!([{"type": "thinking", "thinking": "R"}, {"type": "tool_use", "id": "1", "name": "f", "input": arguments}]);
    let block = parts("user", json!([{"type": "tool_result", "tool_use_id": "1", "content": "T"}]));
    for row in [
        json!({"functions": [function], "messages": [question, older, result]}),
        json!({"tools": tools, "messages": [question, answer(twice.into()), result]}),
        json!({"tools": padded, "messages": [question, answer(json!({"a": "x", "b": null})), result]}),
        json!({"tools": tools, "messages": [question, parts("assistant", valued), result]}),
        json!({"tools": tools, "messages": [question, parts("assistant", blocks), block]}),
    ] {
        assert_eq!(bench.shown(row.clone()), expected, "{row}");
    }
    let apart = [
        question.clone(),
        parts("assistant", "<think>R</think>".into()),
        parts("tool_call", call(arguments)),
    ];
    assert_eq!(
        bench.shown(json!({"tools": tools, "messages": [apart[0], apart[1], apart[2], result]})),
        expected
    );
    let meant = json!({"tools": padded, "messages": [question, answer(json!({"a": null}))]});
    assert_says(&bench.shown(meant)[0], &[r#"{"a": null}"#]);
}
