//! Which tokens are supervised.

use std::fs;

use chat_data::{LossOn, Task, WarningKind};
use rand::prelude::*;
use serde_json::{Value, json};

use crate::support::{Bench, assert_says, chat, fixture, untagged, warnings};

#[test]
fn loss_on_chooses_the_turns_and_weight_0_mutes_one() {
    let mut bench = Bench::new();
    let mut row = chat(&["1", "a", "2", "b", "3", "c"]);
    row["messages"][3]["weight"] = 0.into();
    let cases = [
        (LossOn::Assistant, "(user\n1)(assistant\n«a)»(user\n2)(assistant\nb)(user\n3)(assistant\n«c)»"),
        (LossOn::LastAssistant, "(user\n1)(assistant\na)(user\n2)(assistant\nb)(user\n3)(assistant\n«c)»"),
        (LossOn::All, "«(user\n1)(assistant\na)(user\n2)(assistant\n»b)«(user\n3)(assistant\nc)»"),
    ];
    for (loss_on, expected) in cases {
        bench.options.loss_on = loss_on;
        let dataset = bench.load(std::slice::from_ref(&row)).unwrap();
        assert_eq!(bench.show_all(&dataset), [expected]);
        assert_eq!(warnings(&dataset), [(WarningKind::MutedTurn, vec![1])]);
    }
    assert_eq!(bench.shown(json!({"prompt": "Q:", "completion": " A"})), ["«<s>Q: A</s>»"]);

    bench.options.loss_on = LossOn::LastAssistant;
    row["messages"][5]["weight"] = 0.into();
    assert_says(&bench.refusal(&[row]), &["the dataset is empty", "`weight: 0`"]);
}

#[test]
fn a_prompt_s_own_assistant_turns_are_not_supervised() {
    let source = fs::read_to_string(fixture("templates/moving_system.jinja")).unwrap();
    let row = json!({"system": "S", "prompt": chat(&["1", "a", "2"])["messages"], "completion": "b"});
    assert_eq!(
        Bench::with_template(&source).shown(row),
        ["<s>[ASK] 1 [/ASK] a</s>[ASK] S\n\n2 [/ASK]« b</s>»"]
    );
}

#[test]
fn a_prompt_that_the_template_rewrites_is_still_masked() {
    let source = "{% for m in messages if m.role != 'system' %}{% if loop.last and m.role == 'user' %}\
                  {{ messages[0].content }} {% endif %}{{ m.content }}{{ '=' if m.role == 'user' else eos_token }}{% endfor %}";
    let bench = Bench::with_template(source);
    let dataset = bench.load(&[json!({"system": "S", "question": "Q", "answer": "A"})]).unwrap();
    assert_eq!(bench.show_all(&dataset), ["Q=«A</s>»"]);
    assert_eq!(warnings(&dataset), [(WarningKind::ContextDiscarded, vec![1])]);
}

#[test]
fn a_token_that_merges_across_the_prompt_s_edge_is_supervised() {
    // The fixture tokenizer has " a" and "user" as single tokens.
    let mut bench = Bench::new();
    assert_eq!(bench.shown(json!({"prompt": "Q: ", "completion": "a"})), ["<s>Q:« a</s>»"]);
    assert_eq!(bench.shown(json!({"prompt": "us", "completion": "er"})), ["<s>«user</s>»"]);
    bench.task = Task::Preference;
    let pair = json!({"prompt": "Q: ", "chosen": "a", "rejected": "Z"});
    assert_eq!(bench.shown(pair), ["<s>Q:« a</s>»", "<s>Q:« Z</s>»"]);
}

#[test]
fn masks_found_without_tags_equal_the_tags_on_random_chats() {
    let pieces = [
        "a",
        "Hi",
        " ",
        "\n",
        "é語",
        "<",
        ">",
        "<b>",
        "<|",
        "<|im_end|>",
        "<|im_end|>\n",
        "<|im_start|>assistant\n",
        "<|im_start|>user\n",
        "</s>",
        "[/ASK]",
        "[ASK] ",
        "<think>\nhm\n</think>\n\n",
        "<tool_response>",
    ];
    let mut rng = StdRng::seed_from_u64(4);
    let mut random_chat = |_| -> Value {
        let mut text = |_| -> String {
            (0..rng.random_range(0..4)).map(|_| *pieces.choose(&mut rng).unwrap()).collect()
        };
        let texts: Vec<_> = (0..8).map(&mut text).collect();
        chat(&texts.iter().map(String::as_str).take(rng.random_range(2..=8)).collect::<Vec<_>>())
    };
    let rows: Vec<_> = (0..1500).map(&mut random_chat).collect();
    for name in ["thinking", "moving_system", "last_turn_differs"] {
        let mut tagged =
            Bench::with_template(&fs::read_to_string(fixture(&format!("templates/{name}.jinja"))).unwrap());
        let mut bench = Bench::with_template(&untagged(name));
        // The rows of which a template discards a part are compared too.
        (tagged.options.legacy_rows, bench.options.legacy_rows) = (true, true);
        let (expected, found) = (tagged.load(&rows).unwrap(), bench.load(&rows).unwrap());
        assert_eq!((expected.len(), found.len()), (rows.len(), rows.len()));
        for ((expected, found), row) in expected.examples().zip(found.examples()).zip(&rows) {
            assert_eq!(bench.show(&found.sequence), bench.show(&expected.sequence), "{name}: {row}");
        }
    }
}

#[test]
fn a_chat_that_holds_an_anchor_s_text_is_masked_all_the_same() {
    let shown = Bench::new().shown(chat(&["Zq7Mark2x", "Zq7Mark0x", "2", "b"]));
    assert_eq!(shown, ["(user\nZq7Mark2x)(assistant\n«Zq7Mark0x)»(user\n2)(assistant\n«b)»"]);
}

#[test]
fn a_think_block_that_the_prompt_opens_or_closes_is_counted_as_trl_counts_it() {
    let turns = untagged("thinking");
    let (turns, _) = turns.split_once("{% if add_generation_prompt %}").unwrap();
    let prompt =
        r"'<|im_start|>assistant\n<think>\n' + ('\n</think>\n\n' if enable_thinking is false else '')";
    let bench = Bench::with_template(&format!("{turns}{{{{ {prompt} if add_generation_prompt }}}}"));
    assert_eq!(bench.shown(chat(&["Q", "A"])), ["(user\nQ)(assistant\n<think>\n\n«</think>\n\nA)»"]);

    let mut row = chat(&["Q", "<think>hm</think>A"]);
    assert_eq!(bench.shown(row.clone()), ["(user\nQ)(assistant\n<think>\n«hm\n</think>\n\nA)»"]);
    row["chat_template_kwargs"] = json!({"enable_thinking": false});
    let dataset = bench.load(&[row]).unwrap();
    assert_eq!(bench.show_all(&dataset), ["(user\nQ)(assistant\n<think>\nhm\n</think>\n\n«A)»"]);
    assert_eq!(warnings(&dataset), [(WarningKind::ReasoningMasked, vec![1])]);
}

#[test]
fn odd_ends_of_turns_are_found() {
    let turns = |each: &str, tail: &str| {
        format!("{{% for m in messages if m.role != 'tool' %}}{each}{{% endfor %}}{tail}")
    };
    let mut row = chat(&["1", "a", "2", "b"]);
    row["messages"].as_array_mut().unwrap().insert(2, json!({"role": "tool", "content": "never printed"}));
    let chatml = "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n";
    let cases = [
        // The generation prompt is printed even unasked.
        (
            turns(chatml, "<|im_start|>assistant\n\n"),
            "(user\n1)(assistant\n«a)»(user\n2)(assistant\n«b)»(assistant\n",
        ),
        // EOS follows the last turn.
        (
            turns(chatml, "{{ '<|im_start|>assistant\n' if add_generation_prompt else eos_token }}"),
            "(user\n1)(assistant\n«a)»(user\n2)(assistant\n«b)</s>»",
        ),
        // Nothing closes a turn, so the model stops with the next marker.
        (
            turns(
                "{{ '<s>' if m.role == 'user' else '<|im_start|>' }}{{ m.content }}",
                "{{ '<|im_start|>' * add_generation_prompt }}",
            ),
            "<s>1(«a<s>»2(«b</s>»",
        ),
    ];
    for (source, expected) in cases {
        assert_eq!(Bench::with_template(&source).shown(row.clone()), [expected]);
    }
}
